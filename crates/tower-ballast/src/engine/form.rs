//! The two forms of the attempt loop. They differ in what their futures hold, and so in size and in
//! what they need to be `Send`.

use std::pin::Pin;
use std::task::{self, Poll};

use pin_project::pin_project;
use tokio::time::Instant;

use crate::timeout::Timer;

/// See the module.
pub trait Form: Default {
    /// Whether attempts have time limits and permits.
    const GUARDS_ATTEMPTS: bool;

    /// Polls the call's one timer, set to `at`.
    fn poll_timer(self: Pin<&mut Self>, at: Instant, cx: &mut task::Context<'_>) -> Poll<()>;
}

/// For `RetryLayer`, which needs a timer only after a failure.
#[derive(Default)]
pub struct RetryOnly(Option<Pin<Box<Timer>>>);

impl Form for RetryOnly {
    const GUARDS_ATTEMPTS: bool = false;

    fn poll_timer(self: Pin<&mut Self>, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        let timer = self
            .get_mut()
            .0
            .get_or_insert_with(|| Box::pin(Timer::default()));
        timer.as_mut().poll_until(at, cx)
    }
}

/// For a stack.
#[pin_project]
#[derive(Default)]
pub(crate) struct Whole(#[pin] Timer);

impl Form for Whole {
    const GUARDS_ATTEMPTS: bool = true;

    #[inline(always)]
    fn poll_timer(self: Pin<&mut Self>, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        self.project().0.poll_until(at, cx)
    }
}

crate::support::opaque_debug!(RetryOnly);
crate::support::opaque_debug!(Whole);
