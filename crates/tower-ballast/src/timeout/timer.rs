//! The timer that ends a wait.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::task::coop::{Unconstrained, unconstrained};
use tokio::time::{Instant, Sleep, sleep_until};
use tower::Service;

use super::tick::Place;
use crate::context::{self, has_expired};
use crate::outcome::{BoxError, CallId, Error};

/// Registers with tokio as late as it can, because that is most of a call's cost.
#[derive(Default)]
pub(crate) struct Timer(Option<(Instant, Alarm)>);

enum Alarm {
    /// Stands in for a sleep until the thread's next tick.
    Tick(Place),
    // Unconstrained, or an inner future that spends the task's budget would starve it. Boxed,
    // because it is large and few calls come to need it.
    Sleep(Pin<Box<Unconstrained<Sleep>>>),
}

impl Timer {
    #[inline(always)]
    pub(crate) fn poll_until(&mut self, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        if self.0.is_none()
            && let Some(place) = Place::take(at, cx.waker())
        {
            self.0.get_or_insert((at, Alarm::Tick(place)));
            return Poll::Pending;
        }
        self.poll_again(at, cx)
    }

    fn poll_again(&mut self, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        match &mut self.0 {
            Some((set_for, _)) if *set_for != at => {
                self.0 = None;
                self.poll_until(at, cx)
            }
            Some((_, Alarm::Sleep(sleep))) => sleep.as_mut().poll(cx),
            Some((_, Alarm::Tick(place))) => match place.is_waiting(cx.waker()) {
                true => Poll::Pending,
                false => self.arm(at, cx),
            },
            None => self.arm(at, cx),
        }
    }

    fn arm(&mut self, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        let mut sleep = Box::pin(unconstrained(sleep_until(at)));
        let polled = sleep.as_mut().poll(cx);
        self.0 = Some((at, Alarm::Sleep(sleep)));
        polled
    }

    /// The output of `future`, unless it is still pending at `end`.
    pub(crate) async fn limit<F: Future>(end: Instant, future: F) -> Option<F::Output> {
        let (mut future, mut timer) = (pin!(future), Self::default());
        poll_fn(|cx| match future.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => timer.poll_until(end, cx).map(|()| None),
        })
        .await
    }

    /// The same, with an end that is `time` from now.
    pub(crate) async fn after<F: Future>(time: Duration, future: F) -> Option<F::Output> {
        match Instant::now().checked_add(time) {
            Some(end) => Self::limit(end, future).await,
            None => Some(future.await),
        }
    }

    /// Waits for `service` to be ready for `call`, until `deadline`. There may be no timeout above to
    /// end that wait.
    pub(crate) fn poll_ready<S: Service<Req, Error: Into<BoxError> + 'static>, Req>(
        &mut self,
        service: &mut S,
        call: CallId,
        deadline: Option<Instant>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>> {
        if !has_expired(deadline) {
            if let Poll::Ready(readiness) = context::poll_ready(service, cx) {
                return Poll::Ready(readiness.map_err(|error| error.in_call(call)));
            }
            ready!(deadline.map_or(Poll::Pending, |at| self.poll_until(at, cx)));
        }
        Poll::Ready(Err(Error::expired(call)))
    }
}

crate::support::opaque_debug!(Timer);
