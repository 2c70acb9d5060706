use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::ResponseFuture;
use super::{Codec, KeyPlan, KeyedCall, check_may_begin};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Context, Link};
use crate::governance::RulesBelow;
use crate::outcome::{BoxError, Error, into_cause};
use crate::protocol::Protocol;
use crate::support::{release_readiness, take_readied};

/// The service that [`IdempotencyLayer`](super::IdempotencyLayer) makes.
#[derive(Clone, Debug)]
pub struct Idempotency<S, P, C> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) codec: C,
    pub(super) plan: Arc<KeyPlan>,
    pub(super) rules_below: RulesBelow,
}

impl<S, P, C> Idempotency<S, P, C> {
    crate::support::inner_accessors!();
}

impl<S, P, C, Req> Service<Req> for Idempotency<S, P, C>
where
    S: Service<Req> + Clone + Send + 'static,
    ResponseOf<S, Req>: Send + 'static,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    S::Future: Send,
    P: Protocol<Req, ResponseOf<S, Req>> + Send + 'static,
    C: Codec<Req, ResponseOf<S, Req>>,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        (self.rules_below).poll_ready::<Req>(|| context::poll_ready(&mut self.inner, cx))
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let (link, mut offer) = Link::join::<Self>();
        let call = match KeyedCall::of(&self.plan, &self.protocol, &self.codec, &request, false) {
            None => return ResponseFuture::passed(offer.call(&mut self.inner, request), link),
            Some(Ok(call)) => call.guarded_by(self.rules_below.of(&request)),
            Some(Err(refusal)) => {
                release_readiness(&mut self.inner);
                return ResponseFuture::refused(self.plan.refuse(refusal, link.call), link);
            }
        };
        let (mut inner, context) = (take_readied(&mut self.inner), Context::current());
        offer.begin_by = context::earliest(offer.begin_by, context.deadline());
        let work = move |request| async move {
            let mut offer = offer.resumed();
            check_may_begin(&mut offer, None)?;
            offer.call(&mut inner, request).await.map_err(into_cause)
        };
        ResponseFuture::keyed(call.run(request, link.call, context, work), link)
    }
}
