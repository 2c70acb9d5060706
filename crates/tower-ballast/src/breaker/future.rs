use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::pin_project;

use super::BreakerPermit;
use crate::context::Link;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, StreamEnd, judge};

/// The future of [`CircuitBreaker`](super::CircuitBreaker).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, P, Req> {
    /// Set unless `refusal` is.
    #[pin]
    pub(super) inner: Option<F>,
    pub(super) refusal: Option<Error>,
    pub(super) permit: Option<BreakerPermit>,
    pub(super) link: Link,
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
        let mut result = match this.inner.as_pin_mut() {
            Some(inner) => ready!(this.link.poll(inner, cx)),
            None => Err(this.refusal.take().expect("polled after completion")),
        };
        if let Some(permit) = this.permit {
            match (judge(this.protocol, &mut result), &mut result) {
                (None, Ok(response)) if this.protocol.is_streaming(response) => {
                    let mut permit = this.permit.take().expect("matched above");
                    permit.settle_probes();
                    let end = StreamEnd::new(move |failure| permit.settle(failure, None));
                    this.protocol.on_stream_end(response, end);
                }
                (failure, result) => permit.settle(failure.as_ref(), result.as_ref().err()),
            }
        }
        Poll::Ready(this.link.finish(result))
    }
}

crate::support::opaque_debug!(ResponseFuture<F, P, Req>);
