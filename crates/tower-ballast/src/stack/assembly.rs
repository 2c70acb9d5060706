//! The stack as a tower layer and service.

use std::sync::Arc;
use std::task::{self, Poll};

use tower::{Layer, Service};

use super::ServicePolicy;
use crate::bounds::{ErrorOf, IsClone, ResponseOf};
use crate::engine::{self, Engine, StackFuture};
use crate::event::Side;
use crate::idempotency::{Codec, Keyed, KeyedCall, Unkeyed};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

impl ServicePolicy {
    /// The whole stack, for any `Service` whose requests `protocol` describes.
    pub fn stack<P>(&self, protocol: P) -> StackLayer<P> {
        StackLayer::new(self.clone(), Side::Client, protocol)
    }
}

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
        let (protocol, plans) = (self.protocol.clone(), self.service.plans(self.side).clone());
        let waits = self.service.current().policy.base.timeout.wait_for_ready;
        let engine = Engine::new(inner, protocol, plans, self.transport.clone(), waits);
        Stack(engine, self.keys.clone())
    }
}

/// The service that [`StackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Stack<S, P, K = Unkeyed>(Engine<S, P>, K);

impl<S, P, Req> Service<Req> for Stack<S, P, Unkeyed>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = StackFuture<S, S::Future, P, Req, S::Response, P::Saved>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0
            .call::<Self, _>(request, |keys, _, protocol, request| {
                keys.refusal_without_codec(protocol, request).map(Err)
            })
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
    type Future = StackFuture<S, S::Future, P, Req, S::Response, P::Saved>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        let codec = &self.1.0;
        self.0
            .call::<Self, _>(request, |keys, plan, protocol, request| {
                Some(
                    KeyedCall::of(keys, protocol, codec, request, plan.is_routed())?
                        .map(engine::keyed),
                )
            })
    }
}

/// A transport's stack, in a failover that sees to the keys itself.
pub(super) struct Claimless<S, P>(Engine<S, P>);

impl<S, P> Stack<S, P> {
    pub(super) fn claiming_nothing(self) -> Claimless<S, P> {
        Claimless(self.0)
    }
}

impl<S, P, Req> Service<Req> for Claimless<S, P>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = StackFuture<S, S::Future, P, Req, S::Response, P::Saved>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.0.call::<Self, _>(request, |_, _, _, _| None)
    }
}
