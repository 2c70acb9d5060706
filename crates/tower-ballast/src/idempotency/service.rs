use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::future::ResponseFuture;
use super::{Codec, KeyPlan, KeyedCall, Refusal};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::context::{self, Context, Link};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::support::{release_readiness, take_readied};

/// Marks a stack that can claim keys, through the [`Codec`] `C`.
#[derive(Clone, Debug)]
pub struct Keyed<C>(pub(crate) C);

/// Marks a stack with no [`Codec`]. Its service need not be `Send`, and it cannot claim keys.
#[derive(Clone, Copy, Debug)]
pub struct Unkeyed;

/// The service that [`IdempotencyLayer`](super::IdempotencyLayer) makes.
#[derive(Clone, Debug)]
pub struct Idempotency<S, P, K> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) keys: K,
    pub(super) plan: Arc<KeyPlan>,
}

impl<S, P, K> Idempotency<S, P, K> {
    crate::support::inner_accessors!();

    /// Passes on a call that claims no key, or refuses it.
    fn without_claim<Req>(
        &mut self,
        request: Req,
        refusal: Option<Refusal>,
    ) -> ResponseFuture<S::Future, S::Response>
    where
        S: Service<Req> + Clone,
    {
        let (link, offer) = Link::join::<Self>();
        let Some(refusal) = refusal else {
            return ResponseFuture::passed(offer.call(&mut self.inner, request), link);
        };
        release_readiness(&mut self.inner);
        ResponseFuture::refused(self.plan.refuse(refusal, link.call), link)
    }
}

impl<S, P, Req> Service<Req> for Idempotency<S, P, Unkeyed>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Future, S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let refusal = self.plan.refusal_without_codec(&self.protocol, &request);
        self.without_claim(request, refusal)
    }
}

impl<S, P, C, Req> Service<Req> for Idempotency<S, P, Keyed<C>>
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
        context::poll_ready(&mut self.inner, cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let call = match KeyedCall::of(&self.plan, &self.protocol, &self.keys.0, &request, false) {
            Some(Ok(call)) => call,
            unclaimed => return self.without_claim(request, unclaimed.and_then(Result::err)),
        };
        let (link, offer) = Link::join::<Self>();
        let mut inner = take_readied(&mut self.inner);
        let work = move |request| async move { offer.resumed().call(&mut inner, request).await };
        ResponseFuture::keyed(call.run(request, link.call, Context::current(), work), link)
    }
}
