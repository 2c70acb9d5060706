//! One call over several transports, in order of preference.

mod call;
mod keyed;

use std::pin::Pin;
use std::task::{self, Poll};

use tower::{Layer, Service};

pub(super) use call::FailoverCall;

use keyed::KeyedFailover;

use super::{ServicePolicy, Stack};
use crate::bounds::IsClone;
use crate::context::{self, Context, Link};
use crate::event::Side;
use crate::idempotency::{Codec, Keyed, KeyedCall, Unkeyed};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::timeout::TimeLimit;

impl ServicePolicy {
    /// A service that tries named transports in order, each inside the whole stack.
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
        let layer = self.stack(protocol.clone());
        let stacks = transports
            .into_iter()
            .map(|(name, inner)| layer.clone().on_transport(name.as_ref()).layer(inner));
        Failover {
            service: self.clone(),
            stacks: stacks.collect(),
            protocol,
            keys: Unkeyed,
        }
    }
}

/// The service that [`ServicePolicy::failover`] makes.
///
/// It is always ready. A transport is readied when its turn comes, within the call's deadline.
#[derive(Clone, Debug)]
pub struct Failover<S, P, K = Unkeyed> {
    service: ServicePolicy,
    stacks: Vec<Stack<S, P>>,
    protocol: P,
    keys: K,
}

impl<S, P> Failover<S, P> {
    /// Lets the failover claim keys under the policy's `[idempotency]`, through a
    /// [`Codec`]. A key is claimed once, for all the transports.
    #[must_use]
    pub fn codec<C>(self, codec: C) -> Failover<S, P, Keyed<C>> {
        Failover {
            service: self.service,
            stacks: self.stacks,
            protocol: self.protocol,
            keys: Keyed(codec),
        }
    }
}

// Boxed because it is one `async fn`, shared with the closure form.
type Boxed<Res> = Pin<Box<dyn Future<Output = Result<Res, Error>> + Send>>;

impl<S, P, Req, Res> Service<Req> for Failover<S, P>
where
    Stack<S, P>: Service<Req, Response = Res, Error = Error, Future: Send> + Clone + Send + 'static,
    P: Protocol<Req, Res, Saved: Send> + Send + 'static,
    Req: Send + 'static,
    Res: Send + 'static,
{
    type Response = Res;
    type Error = Error;
    type Future = Boxed<Res>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::withdraw_offer();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.without_claim(Link::join::<Self>().0, request, self.stacks.clone())
    }
}

impl<S, P, C, Req> Service<Req> for Failover<S, P, Keyed<C>>
where
    S: Service<Req, Response: Send + 'static, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved: Send> + Send + 'static,
    C: Codec<Req, S::Response>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = Boxed<S::Response>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::withdraw_offer();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (link, mut offer) = Link::join::<Self>();
        let (current, protocol) = (self.service.current(), &self.protocol);
        let operation = current.operation(protocol.names(&request).operation);
        let plan = &operation.on(Side::Client).0;
        let claim = plan.keys.as_ref().and_then(|keys| {
            let claim = KeyedCall::of(keys, protocol, &self.keys.0, &request, plan.is_routed())?;
            Some(claim.map_err(|refusal| keys.refuse(refusal, link.call)))
        });
        let stacks = self.stacks.iter().cloned().map(Stack::claiming_nothing);
        match claim {
            None => self.without_claim(link, request, stacks.collect()),
            Some(Err(refusal)) => Box::pin(async move { link.finish(Err(refusal)) }),
            Some(Ok(claim)) => {
                let call = KeyedFailover {
                    service: self.service.clone(),
                    plan: plan.clone(),
                    protocol: protocol.clone(),
                    claim,
                    link,
                    limit: TimeLimit::start(plan.total(), protocol.time_left(&request), &mut offer),
                    offer,
                };
                Box::pin(Context::current().scope(call.run(request, stacks.collect())))
            }
        }
    }
}

impl<S, P, K> Failover<S, P, K> {
    fn without_claim<T, Req, Res>(&self, link: Link, mut request: Req, stacks: Vec<T>) -> Boxed<Res>
    where
        T: Service<Req, Response = Res, Error = Error, Future: Send> + Send + 'static,
        P: Protocol<Req, Res, Saved: Send> + Send + 'static,
        Req: Send + 'static,
        Res: Send + 'static,
    {
        match FailoverCall::admit(&self.service, self.protocol.clone(), &mut request, link) {
            Ok(call) => Box::pin(Context::current().scope(call.run(request, stacks))),
            Err(refusal) => Box::pin(std::future::ready(Err(refusal))),
        }
    }
}
