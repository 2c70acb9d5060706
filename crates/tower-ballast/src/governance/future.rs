use std::fmt;
use std::hint::cold_path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use pin_project::pin_project;
use tower::Service;

use super::DigestFuture;
use super::case::Case;
use crate::context::{Call, CallId, Context, Progress};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};

/// Boxed because gates and ledgers are. It holds nothing of the caller's, so that the inner service
/// and its requests need not be `Send`.
type Wait<T> = Pin<Box<dyn Future<Output = T> + Send>>;

/// The future of [`Governance`](super::Governance).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<S, F, P, Req, Res> {
    #[pin]
    inner: Option<F>,
    call: CallId,
    /// `None` for a call that is not governed, which then allocates nothing.
    governed: Option<Box<Governed<S, P, Req, Res>>>,
}

pub(super) struct Governed<S, P, Req, Res> {
    case: Arc<Case>,
    context: Context,
    protocol: P,
    step: Step<S, Req, Res>,
}

enum Step<S, Req, Res> {
    Checking {
        check: Wait<Result<(), Error>>,
        /// The very service that was readied.
        service: S,
        request: Req,
        call: Call,
    },
    Sent,
    Recording {
        write: Wait<()>,
        result: Result<Res, Error>,
        /// Layers above read it in the poll that fails, which is now a later one.
        progress: Option<Progress>,
    },
    Done,
}

impl<S, F, P, Req, Res> ResponseFuture<S, F, P, Req, Res> {
    #[inline]
    pub(super) fn ungoverned(inner: F, call: CallId) -> Self {
        Self {
            inner: Some(inner),
            call,
            governed: None,
        }
    }

    #[inline]
    pub(super) fn governed(governed: Box<Governed<S, P, Req, Res>>, call: CallId) -> Self {
        Self {
            inner: None,
            call,
            governed: Some(governed),
        }
    }
}

impl<S, P, Req, Res> Governed<S, P, Req, Res> {
    pub(super) fn checking(
        case: Case,
        digest: Option<DigestFuture>,
        context: Context,
        protocol: P,
        service: S,
        request: Req,
        call: Call,
    ) -> Box<Self> {
        let case = Arc::new(case);
        let check = Box::pin(case.clone().check(digest));
        let step = Step::Checking {
            check,
            service,
            request,
            call,
        };
        Box::new(Self {
            case,
            context,
            protocol,
            step,
        })
    }
}

impl<S, F, P, Req, Res, E> Future for ResponseFuture<S, F, P, Req, Res>
where
    S: Service<Req, Future = F>,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    P: Protocol<Req, Res>,
{
    type Output = Result<Res, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.governed {
            None => poll_inner(this.inner, *this.call, cx),
            Some(governed) => {
                cold_path();
                governed.poll(this.inner, *this.call, cx)
            }
        }
    }
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn poll_inner<F: Future<Output = Result<Res, E>>, Res, E: Into<BoxError> + 'static>(
    inner: Pin<&mut Option<F>>,
    call: CallId,
    cx: &mut task::Context<'_>,
) -> Poll<Result<Res, Error>> {
    let inner = inner.as_pin_mut().expect("the request has been sent");
    inner
        .poll(cx)
        .map_err(|error| Error::from_inner(error, call))
}

impl<S: Service<Req>, P: Protocol<Req, Res>, Req, Res> Governed<S, P, Req, Res> {
    #[inline(never)]
    fn poll<E: Into<BoxError> + 'static>(
        &mut self,
        mut inner: Pin<&mut Option<S::Future>>,
        id: CallId,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Res, Error>>
    where
        S::Future: Future<Output = Result<Res, E>>,
    {
        loop {
            match &mut self.step {
                Step::Checking { check, .. } => {
                    let verdict = ready!(self.context.enter(|| check.as_mut().poll(cx)));
                    let checked = std::mem::replace(&mut self.step, Step::Done);
                    verdict?;
                    if let Step::Checking {
                        mut service,
                        request,
                        call,
                        ..
                    } = checked
                    {
                        self.case.note_sent();
                        let send = || call.resumed().hand_down(|| service.call(request));
                        inner.set(Some(self.context.enter(send)));
                        self.step = Step::Sent;
                    }
                }
                Step::Sent => {
                    let mut result =
                        ready!(self.context.enter(|| poll_inner(inner.as_mut(), id, cx)));
                    self.step = Step::Done;
                    let failure = judge(&self.protocol, &mut result);
                    let Some(write) = self.case.close(failure.as_ref(), result.as_ref().err())
                    else {
                        return Poll::Ready(result);
                    };
                    let case = self.case.clone();
                    let write = Box::pin(async move { drop(case.in_time(write).await) });
                    self.step = Step::Recording {
                        write,
                        result,
                        progress: Progress::of(id),
                    };
                }
                Step::Recording { write, .. } => {
                    ready!(write.as_mut().poll(cx));
                    if let Step::Recording {
                        result, progress, ..
                    } = std::mem::replace(&mut self.step, Step::Done)
                    {
                        if let Some(progress) = progress {
                            progress.leave(id);
                        }
                        return Poll::Ready(result);
                    }
                }
                Step::Done => panic!("polled after completion"),
            }
        }
    }
}

impl<S, P, Req, Res> Drop for Governed<S, P, Req, Res> {
    fn drop(&mut self) {
        if matches!(self.step, Step::Sent) {
            self.case.abandon();
        }
    }
}

impl<S, F, P, Req, Res> fmt::Debug for ResponseFuture<S, F, P, Req, Res> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
