use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::ResponseFuture;
use super::{BreakerPermit, Chain};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Link};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::support::release_readiness;

/// The service that [`CircuitBreakerLayer`](super::CircuitBreakerLayer) makes.
#[derive(Clone, Debug)]
pub struct CircuitBreaker<S, P> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) chain: Arc<Chain>,
}

impl<S, P> CircuitBreaker<S, P> {
    crate::support::inner_accessors!();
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
        context::poll_ready(&mut self.inner, cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        let (link, mut offer) = Link::join::<Self>();
        let (chain, names) = (Some(&self.chain), self.protocol.names(&request));
        let (inner, permit, refusal) =
            match BreakerPermit::acquire(chain, names, &mut offer, context::deadline()) {
                Ok(permit) => (Some(offer.call(&mut self.inner, request)), permit, None),
                Err(refusal) => {
                    release_readiness(&mut self.inner);
                    (None, None, Some(refusal))
                }
            };
        ResponseFuture {
            inner,
            refusal,
            permit,
            link,
            protocol: self.protocol.clone(),
            request: PhantomData,
        }
    }
}
