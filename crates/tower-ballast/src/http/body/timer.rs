//! The time limits of a body that is still streaming.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::context::earliest;
use crate::outcome::{CallId, Error, ErrorKind, Failure};
use crate::protocol::StreamLimit;

#[derive(Default)]
pub(super) struct StreamTimer {
    pub(super) deadline: Option<Instant>,
    idle: Option<Duration>,
    /// Made at the first wait, and reused.
    timer: Option<Pin<Box<Sleep>>>,
    /// When the present gap began: when the reader found nothing, so that a slow reader is not taken
    /// for a silent sender.
    gap_since: Option<Instant>,
    /// When the head came, and how long the gaps that have ended were.
    waited: Option<(Instant, Duration)>,
    /// The time ran out, and mostly while the reader was elsewhere.
    pub(super) reader_was_slow: bool,
}

impl StreamTimer {
    pub(super) fn add(&mut self, limit: StreamLimit) {
        match limit {
            StreamLimit::Deadline(at) => self.deadline = earliest(self.deadline, Some(at)),
            StreamLimit::Idle(gap) => self.idle = earliest(self.idle, Some(gap)),
        }
        self.gap_since = None;
    }

    /// Starts weighing who is to blame, should the time run out.
    pub(super) fn start_weighing(&mut self) {
        self.waited
            .get_or_insert_with(|| (Instant::now(), Duration::ZERO));
    }

    /// Data has come, and more is to follow. A stream that is always ready must still end in time.
    pub(super) fn note_data(&mut self) -> Result<(), Error> {
        if let (Some(since), Some((_, waited))) = (self.gap_since.take(), &mut self.waited) {
            *waited += since.elapsed();
        }
        self.reader_was_slow = self.is_past_deadline();
        if self.reader_was_slow {
            Err(self.expired())
        } else {
            Ok(())
        }
    }

    /// No data has come. Ready when the wait has been too long.
    pub(super) fn poll_waiting(&mut self, cx: &mut task::Context<'_>) -> Poll<Error> {
        if self.gap_since.is_none() {
            let now = Instant::now();
            let idle_end = self.idle.and_then(|idle| now.checked_add(idle));
            let Some(end) = earliest(self.deadline, idle_end) else {
                return Poll::Pending;
            };
            match &mut self.timer {
                Some(timer) if timer.deadline() == end => {}
                Some(timer) => timer.as_mut().reset(end),
                None => self.timer = Some(Box::pin(sleep_until(end))),
            }
            self.gap_since = Some(now);
        }
        ready!(
            self.timer
                .as_mut()
                .expect("set with `gap_since`")
                .as_mut()
                .poll(cx)
        );
        if let (true, Some(deadline), Some(since), Some((first, waited))) = (
            self.is_past_deadline(),
            self.deadline,
            self.gap_since,
            self.waited,
        ) {
            self.reader_was_slow = (waited + (deadline - since)) * 2 <= deadline - first;
        }
        Poll::Ready(self.expired())
    }

    fn is_past_deadline(&self) -> bool {
        self.deadline
            .is_some_and(|deadline| deadline <= Instant::now())
    }

    fn expired(&self) -> Error {
        let message = match self.idle.filter(|_| !self.is_past_deadline()) {
            Some(idle) => format!("the body was silent for {idle:.1?}"),
            None => "the body did not end by the deadline".to_owned(),
        };
        Error::new(
            ErrorKind::Timeout,
            CallId::NONE,
            Failure::from_code(Failure::TIMEOUT),
            message,
        )
    }
}
