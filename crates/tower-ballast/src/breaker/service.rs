use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::ResponseFuture;
use super::{BreakerPass, BreakerPermit, Chain};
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
        let (protocol, deadline) = (self.protocol.clone(), context::deadline());
        let names = protocol.names(&request);
        let pass = BreakerPass::take(&self.chain, names);
        let asked = match pass {
            Some(_) => Ok(None),
            None => BreakerPermit::acquire_each(Some(&self.chain), names, offer, deadline),
        };
        let (chain, started) = (self.chain.clone(), offer.now());
        let (inner, permit, refusal) = match asked {
            Ok(permit) => (Some(offer.call(&mut self.inner, request)), permit, None),
            Err(refusal) => {
                release_readiness(&mut self.inner);
                (None, None, Some(refusal))
            }
        };
        let permit = match pass {
            Some(pass) => Some(pass.into_permit(chain, started, &offer, deadline)),
            None => permit.map(|permit| *permit),
        };
        ResponseFuture {
            inner,
            refusal,
            permit,
            link,
            protocol,
            request: PhantomData,
        }
    }
}
