use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};

use futures_util::future::BoxFuture;
use pin_project::pin_project;

use crate::context::CallId;
use crate::outcome::{BoxError, Error};

/// The future of [`Idempotency`](super::Idempotency).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, Res>(#[pin] State<F, Res>);

#[pin_project(project = StateProjection)]
enum State<F, Res> {
    /// A call with no key.
    Passed(#[pin] F, CallId),
    // Boxed because the store and the codec are async. Only keyed calls pay for it.
    Keyed(BoxFuture<'static, Result<Res, Error>>),
    Refused(Option<Error>),
}

impl<F, Res> ResponseFuture<F, Res> {
    #[inline]
    pub(super) fn passed(inner: F, call: CallId) -> Self {
        Self(State::Passed(inner, call))
    }

    #[inline]
    pub(super) fn keyed(call: BoxFuture<'static, Result<Res, Error>>) -> Self {
        Self(State::Keyed(call))
    }

    #[inline]
    pub(super) fn refused(error: Error) -> Self {
        Self(State::Refused(Some(error)))
    }
}

impl<F, Res, E> Future for ResponseFuture<F, Res>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
{
    type Output = Result<Res, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        match self.project().0.project() {
            StateProjection::Passed(inner, call) => inner
                .poll(cx)
                .map_err(|error| Error::from_inner(error, *call)),
            StateProjection::Keyed(call) => call.as_mut().poll(cx),
            StateProjection::Refused(error) => {
                Poll::Ready(Err(error.take().expect("polled after completion")))
            }
        }
    }
}

impl<F, Res> fmt::Debug for ResponseFuture<F, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
