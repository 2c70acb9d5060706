use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use pin_project::pin_project;
use tower::Service;

use super::BreakerPermit;
use super::waiting::Waiting;
use crate::admission::Permits;
use crate::context::Link;
use crate::outcome::{BoxError, Error, Failure};
use crate::protocol::{Protocol, judge};
use crate::telemetry::CallTelemetry;

/// The future of [`CircuitBreaker`](super::CircuitBreaker).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<S, F, P, Req> {
    #[pin]
    pub(super) stage: Stage<S, F, Req>,
    pub(super) link: Link,
    pub(super) protocol: P,
}

#[pin_project(project = StageProjection)]
pub(super) enum Stage<S, F, Req> {
    Waiting {
        waiting: Box<Waiting<S, Req>>,
    },
    Sent {
        #[pin]
        future: F,
        sent: Sent,
    },
}

/// What an attempt holds until its result comes.
pub(super) struct Sent {
    pub(super) permit: Option<BreakerPermit>,
    /// How long it waited first, and whether it then went as a probe.
    pub(super) turn: Option<Box<(Duration, bool)>>,
}

impl<S, F, P, Req, Res> Future for ResponseFuture<S, F, P, Req>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res>,
{
    type Output = Result<Res, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let (link, protocol) = (this.link, &*this.protocol);
        let result = loop {
            match this.stage.as_mut().project() {
                StageProjection::Waiting { waiting } => {
                    match ready!(waiting.poll_send(protocol, cx)) {
                        Ok((future, sent)) => this.stage.set(Stage::Sent { future, sent }),
                        Err(refusal) => break Err(refusal),
                    }
                }
                StageProjection::Sent { future, sent } => {
                    let mut result = ready!(link.poll(future, cx));
                    let failure = match link.below.repeat {
                        None => judge(protocol, &mut result),
                        // A retry layer further in has put its report on the reply, which is no nested call's.
                        Some(_) => link.lend(|| judge(protocol, &mut result)),
                    };
                    match (failure, &mut result) {
                        (None, Ok(response)) => sent.succeed(protocol, response),
                        (failure, result) => sent.fail(failure, result.as_mut().err(), link),
                    }
                    break result;
                }
            }
        };
        Poll::Ready(link.finish(result))
    }
}

impl Sent {
    #[inline(always)]
    pub(super) fn at_once(permit: Option<BreakerPermit>) -> Self {
        Self { permit, turn: None }
    }

    /// Settles the permit now, or with the response's body.
    #[inline(always)]
    fn succeed<Req, Res>(&mut self, protocol: &impl Protocol<Req, Res>, response: &mut Res) {
        if protocol.is_streaming(response) {
            let mut permits = Permits {
                breaker: self.permit.take(),
                ..Permits::default()
            };
            permits.succeed(&mut CallTelemetry::default(), protocol, response);
        } else if let Some(permit) = &mut self.permit {
            permit.settle(None, None);
        }
    }

    #[cold]
    fn fail(&mut self, failure: Option<Failure>, error: Option<&mut Error>, link: &mut Link) {
        let (waited, was_probe) = self.turn.as_deref().copied().unwrap_or_default();
        link.below.is_paced |= was_probe;
        let Some(permit) = &mut self.permit else {
            return;
        };
        permit.settle(failure.as_ref(), error.as_deref());
        link.below.is_paced |= failure.is_some_and(|failure| permit.paces_retry(&failure));
        // A retry layer further in knows more of the call than this one.
        if let Some(error) = error.filter(|error| error.stop().is_none()) {
            let held = error.report().waited();
            error.report_mut().origin = permit.origin(waited, held);
        }
    }
}

crate::support::opaque_debug!(ResponseFuture<S, F, P, Req>);
