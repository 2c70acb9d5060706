use std::task::{self, Poll};

use tower::Service;

use crate::bounds::{ErrorOf, FutureOf, ProtocolFor, ResponseOf};
use crate::engine::{Engine, ResponseFuture, in_callers_context};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;

/// The service that [`LimitLayer`](super::LimitLayer) makes.
#[derive(Clone, Debug)]
pub struct Limit<S, P> {
    pub(super) inner: S,
    pub(super) engine: Engine<P>,
}

impl<S, P> Limit<S, P> {
    crate::support::inner_accessors!();
}

impl<S, P, Req, Saved> Service<Req> for Limit<S, P>
where
    S: Service<Req> + Clone + Send + 'static,
    FutureOf<S, Req>: Send,
    ResponseOf<S, Req>: Send,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Send + 'static,
    ProtocolFor<P, S, Req>: Protocol<Req, ResponseOf<S, Req>, Saved = Saved>,
    Saved: Send + 'static,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S::Response>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        self.engine.poll_ready(&mut self.inner, cx)
    }

    #[inline]
    fn call(&mut self, request: Req) -> Self::Future {
        let call = self
            .engine
            .start::<Self, _, _, _>(&mut self.inner, &request);
        in_callers_context(call.held_back(request))
    }
}
