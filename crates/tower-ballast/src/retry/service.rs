use std::task::{self, Poll};

use tower::Service;

use crate::bounds::{ErrorOf, ResponseOf};
use crate::engine::{Engine, RetryFuture};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

/// The service that [`RetryLayer`](super::RetryLayer) makes.
#[derive(Clone, Debug)]
pub struct Retry<S, P>(pub(super) Engine<S, P>);

// No `get_mut`: retries use a copy of the inner service, which a change would not reach.
impl<S, P> Retry<S, P> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.0.inner
    }

    /// The inner service, without this layer.
    pub fn into_inner(self) -> S {
        self.0.inner
    }
}

impl<S, P, Req> Service<Req> for Retry<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = RetryFuture<S, S::Future, P, Req, P::Saved>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.0.poll_ready(cx)
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn call(&mut self, request: Req) -> Self::Future {
        self.0.retry::<Self, _>(request)
    }
}
