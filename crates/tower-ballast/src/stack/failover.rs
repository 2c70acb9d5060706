//! The stack over several transports, in order of preference.

use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::ServicePolicy;
use super::assembly::naming_by;
use crate::bounds::IsClone;
use crate::context;
use crate::engine::{Engine, ResponseFuture, in_callers_context};
use crate::event::Side;
use crate::governance::{self, RulesBelow};
use crate::idempotency::{Codec, NoCodec};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

impl ServicePolicy {
    /// A service that tries named transports in order, each with the policy's attempts.
    ///
    /// A call moves to the next transport when one has an open breaker, or has given up on an error or
    /// on a response that `protocol` calls a failure, and only if the request is safe to repeat or
    /// nothing was applied. One `timeout.total` covers them all.
    /// Breakers that are keyed by transport see each attempt, and the others see the call as a whole.
    ///
    /// Give transports of different types as `BoxCloneService`s, or use
    /// [`Call::failover`](super::Call::failover).
    pub fn failover<S: IsClone, P: Clone>(
        &self,
        protocol: P,
        transports: impl IntoIterator<Item = (impl AsRef<str>, S)>,
    ) -> Failover<S, P> {
        let named = |(name, service): (_, S)| (Arc::from(AsRef::<str>::as_ref(&name)), service);
        let (names, services): (Vec<_>, _) = transports.into_iter().map(named).unzip();
        Failover {
            names: names.into(),
            services,
            engine: self.engine(Side::Client, protocol),
            codec: None,
            rules_below: RulesBelow::default(),
        }
    }
}

/// The service that [`ServicePolicy::failover`] makes.
///
/// It is always ready. A transport is readied when its turn comes, within the call's deadline.
#[derive(Clone, Debug)]
pub struct Failover<S, P, C = NoCodec> {
    names: Arc<[Arc<str>]>,
    services: Vec<S>,
    engine: Engine<P>,
    codec: Option<C>,
    rules_below: RulesBelow,
}

impl<S, P> Failover<S, P> {
    /// Lets the failover claim keys under the policy's `[idempotency]`, through a
    /// [`Codec`]. A key is claimed once, for all the transports.
    #[must_use]
    pub fn codec<C>(self, codec: C) -> Failover<S, P, C> {
        Failover {
            names: self.names,
            services: self.services,
            engine: self.engine,
            codec: Some(codec),
            rules_below: self.rules_below,
        }
    }
}

impl<S, P, C, Req> Service<Req> for Failover<S, P, C>
where
    S: Service<Req, Response: Send, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved: Send> + Send + 'static,
    C: Codec<Req, S::Response>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Response>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::withdraw_offer();
        self.engine.announce_rules(naming_by::<P, Req, S::Response>);
        let mut poll_ready = || {
            for service in &self.services {
                governance::pass_search_on(service, cx);
            }
            Poll::Ready(Ok(()))
        };
        match self.engine.may_have_keys() {
            true => self.rules_below.poll_ready::<Req>(poll_ready),
            false => poll_ready(),
        }
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (names, services) = (self.names.clone(), self.services.clone());
        let call = self
            .engine
            .start_failover::<Self, _, _, _>(names, services, &request);
        in_callers_context(match call {
            Ok(call) => call.keyed(self.codec.as_ref(), Some(&self.rules_below), request),
            Err(refusal) => Box::pin(std::future::ready(Err(refusal))),
        })
    }
}
