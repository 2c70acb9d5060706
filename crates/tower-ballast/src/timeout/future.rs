use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use pin_project::pin_project;

use super::{TimeLimit, Timer};
use crate::context::Link;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, UploadProgress};
use crate::telemetry::Events;

/// The future of [`Timeout`](super::Timeout).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, P, Req> {
    /// `None` from the start if the deadline had already passed.
    #[pin]
    pub(super) inner: Option<F>,
    pub(super) timer: Timer,
    pub(super) limit: TimeLimit,
    pub(super) idle: Option<Duration>,
    pub(super) upload: Option<UploadProgress>,
    pub(super) link: Link,
    pub(super) events: Events,
    pub(super) protocol: P,
    pub(super) request: PhantomData<fn(Req)>,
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
        let this = self.project();
        let mut result = if this.inner.is_some() {
            let timer = |at, cx: &mut task::Context<'_>| this.timer.poll_until(at, cx);
            let limit = match this.upload {
                Some(upload) => &this.limit.postponed(upload.get()),
                None => &*this.limit,
            };
            ready!(limit.poll(this.inner, this.link, timer, this.events, cx))
        } else {
            Err(Error::expired(this.link.call))
        };
        if let (Ok(response), Some(limit)) = (&mut result, this.limit.of_stream(*this.idle)) {
            this.protocol.limit_stream(response, limit);
        }
        Poll::Ready(this.link.finish(result))
    }
}

crate::support::opaque_debug!(ResponseFuture<F, P, Req>);
