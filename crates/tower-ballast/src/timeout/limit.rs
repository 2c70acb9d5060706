//! One time limit: how it is set, how it is kept, and the error when it runs out.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;

use crate::context::{self, Context, Link, Offer, earliest, within_deadline};
use crate::event::EventKind;
use crate::outcome::{BoxError, Error, ErrorKind, Failure, Origin, Stop};
use crate::protocol::{StreamLimit, Uploaded};
use crate::telemetry::Events;

#[derive(Clone, Copy)]
pub(crate) struct TimeLimit {
    pub(crate) started: Instant,
    pub(crate) deadline: Option<Instant>,
    /// The deadline is this limit's own, not a caller's shorter one.
    is_own: bool,
    callers: Option<Instant>,
}

impl TimeLimit {
    /// The shortest of `own`, the time that the request `asked` for, and the ambient deadline.
    #[inline(always)]
    pub(crate) fn start(own: Option<Duration>, asked: Option<Duration>, offer: &mut Offer) -> Self {
        let asked = asked.and_then(|left| offer.now().checked_add(left));
        let limit = Self::within(earliest(context::deadline(), asked), own, offer.now());
        if limit.is_own {
            offer.limit = own;
        }
        offer.has_callers_deadline = !limit.is_own;
        limit
    }

    #[inline(always)]
    pub(crate) fn within(
        callers: Option<Instant>,
        own: Option<Duration>,
        started: Instant,
    ) -> Self {
        let end = own.and_then(|limit| started.checked_add(limit));
        let is_own = callers.is_none_or(|callers| end.is_some_and(|end| end <= callers));
        Self {
            started,
            deadline: if is_own { end } else { callers },
            is_own,
            callers,
        }
    }

    #[inline]
    pub(crate) fn is_own(&self) -> bool {
        self.is_own
    }

    /// The same limit, for a caller whose deadline has moved.
    pub(crate) fn under(self, callers: Option<Instant>) -> Self {
        Self { callers, ..self }
    }

    /// The limit without the time that an upload has taken. It does not run out before the next
    /// piece is overdue, and it never passes the caller's deadline.
    pub(crate) fn postponed(self, upload: Uploaded) -> Self {
        let end = self.deadline.and_then(|at| at.checked_add(upload.moving));
        let end = end.map(|end| upload.next_due.map_or(end, |due| due.max(end)));
        let deadline = earliest(end, self.callers);
        Self {
            deadline,
            is_own: self.is_own && deadline == end,
            ..self
        }
    }

    #[inline]
    pub(crate) fn is_over(&self) -> bool {
        self.deadline.is_some_and(|at| at <= self.started)
    }

    /// The time to write into a request.
    #[inline]
    pub(crate) fn time_left(&self, own: Option<Duration>) -> Option<Duration> {
        // Subtracting instants is slow, and mostly not needed.
        let own = own.filter(|_| self.is_own);
        self.deadline
            .map(|at| own.unwrap_or_else(|| at - self.started))
    }

    #[inline]
    pub(crate) fn of_stream(&self, idle: Option<Duration>) -> Option<StreamLimit> {
        let deadline = self.deadline.map(StreamLimit::Deadline);
        idle.map(StreamLimit::Idle).or(deadline)
    }

    /// Polls `inner`, which must be there, and drops it when the time has run out.
    #[inline(always)]
    pub(crate) fn poll<Res, E: Into<BoxError> + 'static>(
        &self,
        mut inner: Pin<&mut Option<impl Future<Output = Result<Res, E>>>>,
        link: &mut Link,
        mut timer: impl FnMut(Instant, &mut task::Context<'_>) -> Poll<()>,
        events: &Events,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        let mut is_late = false;
        within_deadline(self.deadline, || {
            loop {
                let future = inner
                    .as_mut()
                    .as_pin_mut()
                    .expect("polled after completion");
                if let Poll::Ready(result) = link.poll(future, cx) {
                    return Poll::Ready(result);
                }
                let Some(deadline) = self.deadline else {
                    return Poll::Pending;
                };
                if is_late {
                    link.lend(|| inner.set(None));
                    return Poll::Ready(Err(self.expire(deadline, link, events)));
                }
                // One more poll follows, in which whatever knows that it sent nothing can say so.
                ready!(timer(deadline, cx));
                is_late = true;
            }
        })
    }

    /// The error for a call whose inner future has just been dropped.
    #[cold]
    fn expire(&self, deadline: Instant, link: &mut Link, events: &Events) -> Error {
        let after = deadline - self.started;
        events.emit(EventKind::TimedOut { after });
        let whose = if self.is_own {
            "timed out"
        } else {
            "reached the caller's deadline"
        };
        let failure = Failure::from_code(Failure::TIMEOUT);
        let message = format!("the call {whose} after {after:.1?}");
        let mut error = Error::new(ErrorKind::Timeout, link.call, failure.clone(), message);
        let origin = Origin::new(events, None, after, Duration::ZERO);
        error.report_mut().origin = origin.clone();

        let below = &mut link.below;
        below.may_be_applied = true;
        if below.repeat.is_some() {
            if below.gave_up {
                Context::current().note_gave_up();
            }
            let mut report = below.report(failure, Some(Stop::Deadline));
            report.origin = origin;
            *error.report_mut() = report.clone();
            events.emit(EventKind::Failed { report });
        }
        let had_it_all = self.is_own && error.attempts() > 0;
        error.with_full_timeout(had_it_all)
    }
}
