use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::pin_project;
use tower::Service;

use super::{Governed, OuterChecks};
use crate::context::{Context, Link, Offer};
use crate::idempotency::check_may_begin;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};

/// The future of [`Governance`](super::Governance).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<S, F, P, Req, Res> {
    /// The very service that was readied, and its request, until the check has passed.
    pub(super) unsent: Option<(S, Req, Offer)>,
    #[pin]
    pub(super) inner: Option<F>,
    /// Kept while the call's last entry is written.
    pub(super) result: Option<Result<Res, Error>>,
    pub(super) governed: Governed,
    pub(super) context: Context,
    pub(super) link: Link,
    pub(super) protocol: P,
}

impl<S, F, P, Req, Res, E> Future for ResponseFuture<S, F, P, Req, Res>
where
    S: Service<Req, Future = F>,
    F: Future<Output = Result<Res, E>>,
    E: Into<BoxError> + 'static,
    P: Protocol<Req, Res>,
{
    type Output = Result<Res, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let mut verdict = Ok(());
        if this.unsent.is_some() {
            verdict = ready!(this.context.enter(|| this.governed.poll_check(cx)));
            OuterChecks::add(this.governed, this.context);
        }
        let result = ready!(this.context.enter(|| {
            if let Some((mut service, request, offer)) = this.unsent.take() {
                verdict?;
                let mut offer = offer.resumed();
                check_may_begin(&mut offer, None)?;
                this.inner.set(Some(offer.call(&mut service, request)));
            }
            if let Some(inner) = this.inner.as_mut().as_pin_mut() {
                let mut result = ready!(this.link.poll(inner, cx));
                this.inner.set(None);
                let failure = judge(this.protocol, &mut result);
                this.governed.close(failure.as_ref(), result.as_ref().err());
                *this.result = Some(result);
            }
            ready!(this.governed.poll_wait(cx))?;
            Poll::Ready(this.result.take().expect("polled after completion"))
        }));
        Poll::Ready(this.link.finish(result))
    }
}

crate::support::opaque_debug!(ResponseFuture<S, F, P, Req, Res>);
