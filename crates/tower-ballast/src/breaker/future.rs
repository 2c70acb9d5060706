use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::pin_project;

use super::Admission;
use crate::context::CallId;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};

/// The future of [`CircuitBreaker`](super::CircuitBreaker).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, P, Req> {
    #[pin]
    state: State<F, P>,
    request: PhantomData<fn(Req)>,
}

#[pin_project(project = StateProjection)]
enum State<F, P> {
    Admitted {
        #[pin]
        inner: F,
        protocol: P,
        call: CallId,
        permit: Option<Admission>,
    },
    Refused(Option<Error>),
}

impl<F, P, Req> ResponseFuture<F, P, Req> {
    #[inline]
    pub(super) fn new(inner: F, protocol: P, call: CallId, permit: Option<Admission>) -> Self {
        Self {
            state: State::Admitted {
                inner,
                protocol,
                call,
                permit,
            },
            request: PhantomData,
        }
    }

    #[inline]
    pub(super) fn refused(error: Error) -> Self {
        Self {
            state: State::Refused(Some(error)),
            request: PhantomData,
        }
    }
}

impl<F, P, Req, Res, E> Future for ResponseFuture<F, P, Req>
where
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    P: Protocol<Req, Res>,
{
    type Output = Result<Res, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match self.project().state.project() {
            StateProjection::Admitted {
                inner,
                protocol,
                call,
                permit,
            } => {
                let mut result = ready!(inner.poll(cx)).map_err(|e| Error::from_inner(e, *call));
                if let Some(permit) = permit {
                    match judge(protocol, &mut result) {
                        None => permit.settle(None, None),
                        Some(failure) => permit.settle(Some(&failure), result.as_ref().err()),
                    }
                }
                result
            }
            StateProjection::Refused(error) => Err(error.take().expect("polled after completion")),
        })
    }
}

impl<F, P, Req> fmt::Debug for ResponseFuture<F, P, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
