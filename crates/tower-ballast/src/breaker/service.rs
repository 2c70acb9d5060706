use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::{ResponseFuture, Sent, Stage};
use super::waiting::Waiting;
use super::{BreakerPermit, Chain};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Context, Link, Offer};
use crate::idempotency::check_may_begin;
use crate::outcome::{BoxError, Error, RepeatFacts};
use crate::protocol::{Protocol, traits_of};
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
    type Future = ResponseFuture<S, S::Future, P, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::poll_ready(&mut self.inner, cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        let (link, mut offer) = Link::join::<Self>();
        let protocol = self.protocol.clone();
        let stage = match admit(&self.chain, &protocol, &request, &mut offer) {
            Ok(permit) => Stage::Sent {
                sent: Sent::at_once(permit),
                future: offer.call(&mut self.inner, request),
            },
            Err(refusal) => {
                release_readiness(&mut self.inner);
                let service = self.inner.clone();
                let waiting = Waiting::new(service, request, offer, refusal, self.chain.clone());
                Stage::Waiting { waiting }
            }
        };
        ResponseFuture {
            stage,
            link,
            protocol,
        }
    }
}

pub(super) fn is_safe<Req, Res>(protocol: &impl Protocol<Req, Res>, request: &Req) -> bool {
    let facts = RepeatFacts {
        marked: protocol.marked(request),
        by_nature: protocol.repeat(request),
        has_key: false,
    };
    facts.is_safe(None)
}

/// The last step before the attempt is sent, whether or not it has waited.
#[inline(always)]
pub(super) fn admit<Req, Res>(
    chain: &Arc<Chain>,
    protocol: &impl Protocol<Req, Res>,
    request: &Req,
    offer: &mut Offer,
) -> Result<Option<BreakerPermit>, Error> {
    let deadline = context::deadline();
    check_may_begin(offer, deadline)?;
    Context::note_work(|| !is_safe(protocol, request));
    let traits = (chain.table.watch.is_on()).then(|| traits_of(protocol, request));
    let names = protocol.names(request).with_traits(traits.as_ref());
    BreakerPermit::acquire(Some(chain), names, offer, deadline)
}
