//! The order of the layers.

use std::sync::Arc;
use std::task::{self, Poll};

use tower::{Layer, Service};

use super::ServicePolicy;
use super::plans::Side;
use crate::bounds::{ErrorOf, IsClone, ResponseOf};
use crate::breaker::CircuitBreaker;
use crate::governance::{Governance, Place};
use crate::idempotency::{Codec, Idempotency, Keyed, Unkeyed};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::retry::Retry;
use crate::telemetry::Observed;
use crate::timeout::Timeout;

/// All the layers, set by one service's policy. Made by [`ServicePolicy::stack`].
#[derive(Clone, Debug)]
pub struct StackLayer<P, K = Unkeyed> {
    service: ServicePolicy,
    side: Side,
    protocol: P,
    keys: K,
    /// Set within a failover.
    transport: Option<Arc<str>>,
}

impl<P> StackLayer<P> {
    pub(crate) fn new(service: ServicePolicy, side: Side, protocol: P) -> Self {
        Self {
            service,
            side,
            protocol,
            keys: Unkeyed,
            transport: None,
        }
    }

    pub(super) fn on_transport(mut self, transport: &str) -> Self {
        self.transport = Some(transport.into());
        self
    }

    /// Lets the stack claim keys under the policy's `[idempotency]`, through a
    /// [`Codec`](crate::idempotency::Codec). Its service must then be `Send`.
    #[must_use]
    pub fn codec<C>(self, codec: C) -> StackLayer<P, Keyed<C>> {
        StackLayer {
            service: self.service,
            side: self.side,
            protocol: self.protocol,
            keys: Keyed(codec),
            transport: self.transport,
        }
    }
}

impl<S: IsClone, P: Clone, K: Clone> Layer<S> for StackLayer<P, K> {
    type Service = Stack<S, P, K>;

    fn layer(&self, inner: S) -> Self::Service {
        let dials = self.service.dials(self.side);
        let protocol = || self.protocol.clone();
        let governance = || self.service.governance().tuning();
        let wait_for_ready = self.service.current().policy.base.timeout.wait_for_ready;

        let stack = Timeout::new(inner, protocol(), dials.attempt.tuning());
        let stack = CircuitBreaker::new(stack, protocol(), dials.breaker.tuning())
            .on_transport(self.transport.clone());
        let stack = Governance::new(stack, protocol(), governance(), Place::Attempt);
        let stack = Retry::new(stack, protocol(), dials.retry.tuning(), wait_for_ready);
        let stack = Idempotency::new(stack, protocol(), self.keys.clone(), dials.keys.tuning());
        let stack = Governance::new(stack, protocol(), governance(), Place::Admission);
        let stack = Timeout::new(stack, protocol(), dials.total.tuning());
        Stack(Observed::new(stack, protocol(), dials.events.clone()))
    }
}

type Attempt<S, P> = Governance<CircuitBreaker<Timeout<S, P>, P>, P>;
type Admitted<S, P, K> = Governance<Idempotency<Retry<Attempt<S, P>, P>, P, K>, P>;
type Layers<S, P, K> = Observed<Timeout<Admitted<S, P, K>, P>, P>;

/// The service that [`StackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Stack<S, P, K = Unkeyed>(Layers<S, P, K>);

// The bounds are spelled out, so that neither the API nor a compile error names the layers inside.
impl<S, P, Req> Service<Req> for Stack<S, P, Unkeyed>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = <Layers<S, P, Unkeyed> as Service<Req>>::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call(request)
    }
}

impl<S, P, C, Req> Service<Req> for Stack<S, P, Keyed<C>>
where
    S: Service<Req, Response: Send + 'static, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved: Send> + Send + 'static,
    C: Codec<Req, S::Response>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = <Layers<S, P, Keyed<C>> as Service<Req>>::Future;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call(request)
    }
}
