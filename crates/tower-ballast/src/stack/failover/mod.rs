//! One call over several transports, in order of preference.

mod call;

use std::pin::Pin;
use std::task::{self, Poll};

use tower::{Layer, Service};

pub(super) use call::FailoverCall;

use super::{ServicePolicy, Stack};
use crate::bounds::IsClone;
use crate::context::{self, Context, Link};
use crate::outcome::Error;
use crate::protocol::Protocol;

impl ServicePolicy {
    /// A service that tries named transports in order, each inside the whole stack.
    ///
    /// A call moves to the next transport when one has given up or has an open breaker, and only if
    /// the request is safe to repeat or nothing was applied. One `timeout.total` covers them all.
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
        }
    }
}

/// The service that [`ServicePolicy::failover`] makes.
///
/// It is always ready. A transport is readied when its turn comes, within the call's deadline.
#[derive(Clone, Debug)]
pub struct Failover<S, P> {
    service: ServicePolicy,
    stacks: Vec<Stack<S, P>>,
    protocol: P,
}

impl<S, P, Req, Res> Service<Req> for Failover<S, P>
where
    Stack<S, P>: Service<Req, Response = Res, Error = Error, Future: Send> + Clone + Send + 'static,
    P: Protocol<Req, Res, Saved: Send> + Send + 'static,
    Req: Send + 'static,
    Res: Send + 'static,
{
    type Response = Res;
    type Error = Error;
    // Boxed because it is one `async fn`, shared with the closure form.
    type Future = Pin<Box<dyn Future<Output = Result<Res, Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::withdraw_offer();
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Req) -> Self::Future {
        let protocol = self.protocol.clone();
        match FailoverCall::admit(
            &self.service,
            protocol,
            &mut request,
            Link::join::<Self>().0,
        ) {
            Ok(call) => Box::pin(Context::current().scope(call.run(request, self.stacks.clone()))),
            Err(refusal) => Box::pin(std::future::ready(Err(refusal))),
        }
    }
}
