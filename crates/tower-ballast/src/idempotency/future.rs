use std::pin::Pin;
use std::task::{self, Poll, ready};

use futures_util::future::BoxFuture;
use pin_project::pin_project;

use crate::context::Link;
use crate::outcome::{BoxError, Error};

/// The future of [`Idempotency`](super::Idempotency).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, Res>(#[pin] State<F, Res>, Link);

#[pin_project(project = StateProjection)]
enum State<F, Res> {
    /// A call with no key.
    Passed(#[pin] F),
    // Boxed because the store and the codec are async. Only keyed calls pay for it.
    Keyed(BoxFuture<'static, Result<Res, Error>>),
    Refused(Option<Error>),
}

impl<F, Res> ResponseFuture<F, Res> {
    pub(super) fn passed(inner: F, link: Link) -> Self {
        Self(State::Passed(inner), link)
    }

    pub(super) fn keyed(call: BoxFuture<'static, Result<Res, Error>>, link: Link) -> Self {
        Self(State::Keyed(call), link)
    }

    pub(super) fn refused(error: Error, link: Link) -> Self {
        Self(State::Refused(Some(error)), link)
    }
}

impl<F, Res, E> Future for ResponseFuture<F, Res>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Res, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let result = match this.0.project() {
            StateProjection::Passed(inner) => ready!(this.1.poll(inner, cx)),
            StateProjection::Keyed(call) => ready!(this.1.poll(Pin::new(call), cx)),
            StateProjection::Refused(error) => Err(error.take().expect("polled after completion")),
        };
        Poll::Ready(this.1.finish(result))
    }
}

crate::support::opaque_debug!(ResponseFuture<F, Res>);
