//! The time limits of a body that is still streaming.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep_until};

use crate::context::{CallId, earliest};
use crate::outcome::{Error, ErrorKind, Failure};
use crate::protocol::StreamLimit;

#[derive(Default)]
pub(super) struct Watch {
    deadline: Option<Instant>,
    idle: Option<Duration>,
    /// Made at the first wait, and reused.
    timer: Option<Pin<Box<Sleep>>>,
    /// The timer is set for the present gap. A gap starts when the reader finds nothing, so a slow
    /// reader is not taken for a silent sender.
    in_gap: bool,
}

impl Watch {
    pub(super) fn add(&mut self, limit: StreamLimit) {
        match limit {
            StreamLimit::Deadline(at) => self.deadline = earliest(self.deadline, Some(at)),
            StreamLimit::Idle(gap) => self.idle = earliest(self.idle, Some(gap)),
        }
        self.in_gap = false;
    }

    /// Data has come, and more is to follow. A stream that is always ready must still end in time.
    pub(super) fn note_data(&mut self) -> Result<(), Error> {
        self.in_gap = false;
        if self.is_past_deadline() {
            Err(self.expired())
        } else {
            Ok(())
        }
    }

    /// No data has come. Ready when the wait has been too long.
    pub(super) fn poll_waiting(&mut self, cx: &mut task::Context<'_>) -> Poll<Error> {
        if !self.in_gap {
            let idle_end = self.idle.and_then(|idle| Instant::now().checked_add(idle));
            let Some(end) = earliest(self.deadline, idle_end) else {
                return Poll::Pending;
            };
            match &mut self.timer {
                Some(timer) if timer.deadline() == end => {}
                Some(timer) => timer.as_mut().reset(end),
                None => self.timer = Some(Box::pin(sleep_until(end))),
            }
            self.in_gap = true;
        }
        ready!(
            self.timer
                .as_mut()
                .expect("set with `in_gap`")
                .as_mut()
                .poll(cx)
        );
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
