//! The two forms of the attempt loop. They differ in what their futures hold, and so in size and in
//! what they need to be `Send`.

use std::pin::Pin;
use std::task::{self, Poll};

use pin_project::pin_project;
use tokio::time::Instant;

use crate::timeout::Timer;

/// See the module.
pub trait Form<Res>: Default {
    /// Whether attempts have time limits and permits.
    const GUARDS_ATTEMPTS: bool;

    /// Polls the call's one timer, set to `at`.
    fn poll_timer(self: Pin<&mut Self>, at: Instant, cx: &mut task::Context<'_>) -> Poll<()>;

    /// Keeps a failed reply, for a call whose retry may wait in vain.
    fn keep_reply(self: Pin<&mut Self>, _: Res) {}

    /// Gives up the reply that was kept.
    fn take_reply(self: Pin<&mut Self>) -> Option<Res> {
        None
    }
}

/// For `RetryLayer`, which needs a timer only after a failure.
#[derive(Default)]
pub struct RetryOnly(Option<Pin<Box<Timer>>>);

impl<Res> Form<Res> for RetryOnly {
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
pub(crate) struct Whole<Res>(#[pin] Timer, Option<Box<Res>>);

impl<Res> Default for Whole<Res> {
    #[inline(always)]
    fn default() -> Self {
        Self(Timer::default(), None)
    }
}

impl<Res> Form<Res> for Whole<Res> {
    const GUARDS_ATTEMPTS: bool = true;

    #[inline(always)]
    fn poll_timer(self: Pin<&mut Self>, at: Instant, cx: &mut task::Context<'_>) -> Poll<()> {
        self.project().0.poll_until(at, cx)
    }

    fn keep_reply(self: Pin<&mut Self>, reply: Res) {
        *self.project().1 = Some(Box::new(reply));
    }

    fn take_reply(self: Pin<&mut Self>) -> Option<Res> {
        self.project().1.take().map(|reply| *reply)
    }
}

crate::support::opaque_debug!(RetryOnly);
