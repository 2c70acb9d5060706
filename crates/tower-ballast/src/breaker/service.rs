use std::hint::cold_path;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::admission::Leave;
use super::{Plan, ResponseFuture};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::Call;
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::support::release_readiness;
use crate::telemetry;
use crate::tuning::Tuning;

/// The service that [`CircuitBreakerLayer`](super::CircuitBreakerLayer) makes.
#[derive(Clone, Debug)]
pub struct CircuitBreaker<S, P> {
    inner: S,
    protocol: P,
    /// `None` where a policy turns the breaker off.
    tuning: Tuning<Option<Arc<Plan>>>,
    /// Set within a failover.
    transport: Option<Arc<str>>,
}

impl<S, P> CircuitBreaker<S, P> {
    crate::support::inner_accessors!(with get_mut);

    pub(crate) fn new(inner: S, protocol: P, tuning: Tuning<Option<Arc<Plan>>>) -> Self {
        Self {
            inner,
            protocol,
            tuning,
            transport: None,
        }
    }

    pub(crate) fn on_transport(self, transport: Option<Arc<str>>) -> Self {
        Self { transport, ..self }
    }
}

impl<S, P, Req> Service<Req> for CircuitBreaker<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx).map_err(Error::from_readiness)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        let mut call = Call::join();
        let protocol = self.protocol.clone();
        let mut names = protocol.names(&request);
        let mut plan = self.tuning.get(|| names.operation).as_ref();
        if let Some(transport) = &self.transport {
            cold_path();
            if names.transport.is_empty() {
                telemetry::note_transport(transport);
            }
            names.transport = transport;
            plan = plan.and_then(|plan| plan.on_transport.as_ref());
        }
        let started = call.now();
        match Leave::ask(plan, names, call) {
            Ok(leave) => {
                let future = call.hand_down(|| self.inner.call(request));
                ResponseFuture::new(future, protocol, call.id, leave.used(&call, started))
            }
            Err(refusal) => {
                release_readiness(&mut self.inner);
                ResponseFuture::refused(refusal)
            }
        }
    }
}
