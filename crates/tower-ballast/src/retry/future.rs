use std::fmt;
use std::hint::cold_path;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::{pin_project, pinned_drop};
use tower::Service;

use super::course::{Course, Kit};
use super::run::Run;
use crate::context::Context;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};

type Boxed<S, F, P, Req, Saved> = Pin<Box<Course<S, F, P, Req, Saved>>>;

/// The future of [`Retry`](super::Retry).
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<S, F, P, Req, Saved> {
    /// The first attempt, while it is in flight and nothing is out of the ordinary.
    #[pin]
    first: Option<F>,
    /// Set along with `first`.
    kit: Option<Kit<S, P, Saved>>,
    /// Boxed, so that a call which succeeds at once carries none of it.
    course: Option<Boxed<S, F, P, Req, Saved>>,
    context: Context,
}

impl<S, F, P, Req, Saved> ResponseFuture<S, F, P, Req, Saved> {
    #[inline]
    pub(super) fn sent(first: F, kit: Kit<S, P, Saved>, context: Context) -> Self {
        Self {
            first: Some(first),
            kit: Some(kit),
            course: None,
            context,
        }
    }

    #[inline]
    pub(super) fn on(course: Boxed<S, F, P, Req, Saved>, context: Context) -> Self {
        Self {
            first: None,
            kit: None,
            course: Some(course),
            context,
        }
    }
}

impl<S, F, P, Req, Saved> Future for ResponseFuture<S, F, P, Req, Saved>
where
    S: Service<Req, Future = F> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    type Output = Result<S::Response, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        this.context.enter(|| {
            if let (Some(first), Some(kit)) = (this.first.as_mut().as_pin_mut(), &*this.kit) {
                let id = kit.start.call.id;
                let mut result = ready!(first.poll(cx)).map_err(|e| Error::from_inner(e, id));
                this.first.set(None);
                let Some(failure) = judge(&kit.protocol, &mut result) else {
                    return Poll::Ready(result);
                };
                let kit = this.kit.take().expect("matched above");
                match Course::after_first(kit, failure, result) {
                    Ok(course) => *this.course = Some(course),
                    Err(result) => return Poll::Ready(result),
                }
            }
            cold_path();
            let course = this.course.as_mut().expect("polled after completion");
            course.as_mut().poll(cx)
        })
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved> PinnedDrop for ResponseFuture<S, F, P, Req, Saved> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        if self.first.is_some() {
            self.abandon();
        }
    }
}

impl<S, F, P, Req, Saved> ResponseFuture<S, F, P, Req, Saved> {
    #[cold]
    fn abandon(self: Pin<&mut Self>) {
        let mut this = self.project();
        // First, so that this layer's account replaces that of any retry layer inside.
        this.first.set(None);
        if let Some(kit) = this.kit.take() {
            Run::new(kit.start, None).abandon(true);
        }
    }
}

impl<S, F, P, Req, Saved> fmt::Debug for ResponseFuture<S, F, P, Req, Saved> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
