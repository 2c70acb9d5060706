//! The stack as a tower layer and service.

use std::sync::Mutex;
use std::task::{self, Poll};

use tower::{Layer, Service};

use super::ServicePolicy;
use crate::bounds::{ErrorOf, FutureOf, IsClone, ProtocolFor, ResponseOf};
use crate::engine::{Engine, ResponseFuture, Role, in_callers_context};
use crate::event::Side;
use crate::governance::RulesBelow;
use crate::idempotency::{Codec, NoCodec};
use crate::not_send::{HasEngine, LocalLayer};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::support::lock;

impl ServicePolicy {
    /// The whole stack, for any `Service` whose requests `protocol` describes.
    pub fn stack<P>(&self, protocol: P) -> StackLayer<P> {
        StackLayer::new(self.clone(), Side::Client, protocol)
    }

    pub(super) fn engine<P>(&self, side: Side, protocol: P) -> Engine<P> {
        let waits_for_ready = self.current().policy.base.timeout.wait_for_ready;
        Engine::new(
            Role::Stack,
            protocol,
            self.plans(side).clone(),
            waits_for_ready,
        )
    }
}

/// All the layers, set by one service's policy. Made by [`ServicePolicy::stack`].
#[derive(Clone, Debug)]
pub struct StackLayer<P, C = NoCodec> {
    service: ServicePolicy,
    side: Side,
    protocol: P,
    codec: Option<C>,
}

impl<P> StackLayer<P> {
    pub(crate) fn new(service: ServicePolicy, side: Side, protocol: P) -> Self {
        Self {
            service,
            side,
            protocol,
            codec: None,
        }
    }

    /// Lets the stack claim keys under the policy's `[idempotency]`, through a [`Codec`].
    #[must_use]
    pub fn codec<C>(self, codec: C) -> StackLayer<P, C> {
        StackLayer {
            service: self.service,
            side: self.side,
            protocol: self.protocol,
            codec: Some(codec),
        }
    }

    /// This stack, for a service that is not `Send`.
    pub fn local(self) -> LocalLayer<Self> {
        LocalLayer(self)
    }
}

impl<P: Clone, C> HasEngine for StackLayer<P, C> {
    type Protocol = P;

    fn engine(&self) -> Engine<P> {
        self.service.engine(self.side, self.protocol.clone())
    }
}

impl<S: IsClone, P: Clone, C: Clone> Layer<S> for StackLayer<P, C> {
    type Service = Stack<S, P, C>;

    fn layer(&self, inner: S) -> Self::Service {
        Stack {
            inner,
            engine: self.engine(),
            codec: self.codec.clone(),
            rules_below: self.codec.is_some().then(RulesBelow::default),
        }
    }
}

/// The service that [`StackLayer`] makes.
#[derive(Clone, Debug)]
pub struct Stack<S, P, C = NoCodec> {
    inner: S,
    engine: Engine<P>,
    codec: Option<C>,
    /// Set with a codec, since only then are results stored.
    rules_below: Option<RulesBelow>,
}

impl<S, P, C> Stack<S, P, C> {
    /// `poll_ready`, for a wrapper that names a request's operation in a way of its own.
    #[inline]
    pub(crate) fn poll_ready_naming<Req: 'static, N>(
        &mut self,
        cx: &mut task::Context<'_>,
        naming: impl FnOnce(&P) -> N,
    ) -> Poll<Result<(), Error>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
        N: Fn(&Req) -> String + Send + Sync + 'static,
    {
        let engine = &self.engine;
        engine.announce_rules(naming);
        let mut poll_ready = || engine.poll_ready(&mut self.inner, cx);
        match &self.rules_below {
            Some(rules) if engine.may_have_keys() => rules.poll_ready::<Req>(poll_ready),
            _ => poll_ready(),
        }
    }
}

impl<S, P, C, Req, Saved> Service<Req> for Stack<S, P, C>
where
    S: Service<Req> + Clone + Send + 'static,
    FutureOf<S, Req>: Send,
    ResponseOf<S, Req>: Send,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Send + 'static,
    ProtocolFor<P, S, Req>: Protocol<Req, ResponseOf<S, Req>, Saved = Saved>,
    Saved: Send + 'static,
    C: Codec<Req, ResponseOf<S, Req>>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.poll_ready_naming(cx, naming_by::<P, Req, S::Response>)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let call = self
            .engine
            .start::<Self, _, _, _>(&mut self.inner, &request);
        in_callers_context(call.keyed(self.codec.as_ref(), self.rules_below.as_ref(), request))
    }
}

/// Makes the function that gives the operation which `protocol` names.
pub(super) fn naming_by<P: Protocol<Req, Res>, Req, Res>(
    protocol: &P,
) -> impl Fn(&Req) -> String + use<P, Req, Res> {
    // A protocol need not be `Sync`.
    let protocol = Mutex::new(protocol.clone());
    move |request| lock(&protocol).names(request).operation.to_owned()
}
