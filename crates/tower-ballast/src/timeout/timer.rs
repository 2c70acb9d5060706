//! The timer that ends a wait.

use std::pin::Pin;
use std::task::{self, Poll};

use pin_project::pin_project;
use tokio::task::coop::{Unconstrained, unconstrained};
use tokio::time::{Instant, Sleep, sleep_until};

use super::tick::Place;

/// Registers with tokio as late as it can, because that is most of a call's cost.
#[pin_project]
#[derive(Default)]
pub(crate) struct Timer {
    set_for: Option<Instant>,
    /// Stands in for `sleep` until the thread's next tick.
    place: Option<Place>,
    // Unconstrained, or an inner future that spends the task's budget would starve it.
    #[pin]
    sleep: Option<Unconstrained<Sleep>>,
}

impl Timer {
    #[inline]
    pub(crate) fn poll_until(
        self: Pin<&mut Self>,
        at: Instant,
        cx: &mut task::Context<'_>,
    ) -> Poll<()> {
        let mut this = self.project();
        let waits_for_tick = if this.set_for.replace(at) == Some(at) {
            (this.place.as_ref()).is_some_and(|place| place.is_waiting(cx.waker()))
        } else {
            this.sleep.set(None);
            *this.place = Place::take(at, cx.waker());
            this.place.is_some()
        };
        if waits_for_tick {
            return Poll::Pending;
        }
        if this.sleep.is_none() {
            *this.place = None;
            this.sleep.set(Some(unconstrained(sleep_until(at))));
        }
        this.sleep.as_pin_mut().expect("armed above").poll(cx)
    }
}

crate::support::opaque_debug!(Timer);
