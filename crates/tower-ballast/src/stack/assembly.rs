//! The order of the layers.

use std::sync::Arc;
use std::task::{self, Poll};

use arc_swap::ArcSwap;
use tower::{Layer, Service};

use super::ServicePolicy;
use super::plans::{Compiled, Plans, Side};
use crate::breaker::{self, CircuitBreaker};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::retry::{self, Retry};
use crate::timeout::{self, Timeout};
use crate::tuning::Tuning;

/// Each layer's view of a service's current settings.
#[derive(Clone)]
pub(super) struct Tunings {
    total: Tuning<timeout::Settings>,
    retry: Tuning<Arc<retry::Plan>>,
    breaker: Tuning<Option<Arc<breaker::Plan>>>,
    attempt: Tuning<timeout::Settings>,
}

impl Tunings {
    pub(super) fn new(compiled: &Arc<ArcSwap<Compiled>>, side: Side) -> Self {
        Self {
            total: live(compiled, side, |plans| &plans.total),
            retry: live(compiled, side, |plans| &plans.retry),
            breaker: live(compiled, side, |plans| &plans.breaker),
            attempt: live(compiled, side, |plans| &plans.attempt),
        }
    }
}

fn live<T: Clone>(
    compiled: &Arc<ArcSwap<Compiled>>,
    side: Side,
    pick: impl Fn(&Plans) -> &T + Send + Sync + 'static,
) -> Tuning<T> {
    let compiled = compiled.clone();
    Tuning::Live(Arc::new(move |name| {
        pick(compiled.load().operation(name).plans(side)).clone()
    }))
}

/// All the layers, set by one service's policy. Made by [`ServicePolicy::stack`].
#[derive(Clone, Debug)]
pub struct StackLayer<P> {
    service: ServicePolicy,
    side: Side,
    protocol: P,
}

impl<P> StackLayer<P> {
    pub(crate) fn new(service: ServicePolicy, side: Side, protocol: P) -> Self {
        Self {
            service,
            side,
            protocol,
        }
    }
}

impl<S, P: Clone> Layer<S> for StackLayer<P> {
    type Service = Stack<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        let tunings = self.service.tunings(self.side).clone();
        let protocol = || self.protocol.clone();
        let wait_for_ready = self.service.current().policy.base.timeout.wait_for_ready;

        let stack = Timeout::new(inner, protocol(), tunings.attempt);
        let stack = CircuitBreaker::new(stack, protocol(), tunings.breaker);
        let stack = Retry::new(stack, protocol(), tunings.retry, wait_for_ready);
        Stack(Timeout::new(stack, protocol(), tunings.total))
    }
}

type Layers<S, P> = Timeout<Retry<CircuitBreaker<Timeout<S, P>, P>, P>, P>;

/// The service that [`StackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Stack<S, P>(Layers<S, P>);

impl<S, P, Req> Service<Req> for Stack<S, P>
where
    S: Service<Req> + Clone,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = <Layers<S, P> as Service<Req>>::Future;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call(request)
    }
}
