use std::cell::Cell;
use std::fmt;
use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use pin_project::pin_project;
use tokio::task::coop::{Unconstrained, unconstrained};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::context::{CallId, Context, Expiry, Progress, local, within_deadline};
use crate::event::{EventKind, Events};
use crate::outcome::{BoxError, Error, ErrorKind, Failure, Report, Stop};
use crate::protocol::{Protocol, StreamLimit};

thread_local! {
    /// The call whose timer was just polled. An inner deadline is never later than an outer one, so
    /// that timer wakes the task in time for the timeouts further out too.
    static ARMED: Cell<CallId> = const { Cell::new(CallId::NONE) };
}

/// The time limit of one call.
pub(super) struct Limit {
    pub(super) call: CallId,
    pub(super) started: Instant,
    pub(super) deadline: Option<Instant>,
    /// The deadline is the layer's own, not a caller's shorter one.
    pub(super) is_own: bool,
    pub(super) shares_timer: bool,
    pub(super) limits_stream: bool,
    pub(super) idle: Option<Duration>,
    pub(super) events: Events,
}

/// The future of [`Timeout`](super::Timeout).
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<F, P, Req> {
    /// `None` from the start if the deadline had already passed.
    #[pin]
    inner: Option<F>,
    // Armed only once the inner future is pending, because registering a timer is most of the
    // cost. Unconstrained, or an inner future that spends the task's budget would starve it.
    #[pin]
    timer: Option<Unconstrained<Sleep>>,
    limit: Limit,
    protocol: P,
    request: PhantomData<fn(Req)>,
}

impl<F, P, Req> ResponseFuture<F, P, Req> {
    #[inline]
    pub(super) fn new(inner: Option<F>, limit: Limit, protocol: P) -> Self {
        Self {
            inner,
            timer: None,
            limit,
            protocol,
            request: PhantomData,
        }
    }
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
        let mut this = self.project();
        let limit = &*this.limit;
        let Some(future) = this.inner.as_mut().as_pin_mut() else {
            return Poll::Ready(Err(Error::expired(limit.call)));
        };

        if limit.shares_timer {
            local::set(&ARMED, CallId::NONE);
        }
        if let Poll::Ready(result) = within_deadline(limit.deadline, || future.poll(cx)) {
            let mut response = result.map_err(|error| Error::from_inner(error, limit.call))?;
            if let Some(stream) = limit.of_stream() {
                this.protocol.limit_stream(&mut response, stream);
            }
            return Poll::Ready(Ok(response));
        }

        let Some(deadline) = limit.deadline else {
            return Poll::Pending;
        };
        let has_time =
            this.timer.is_none() && limit.shares_timer && local::get(&ARMED) == limit.call;
        if has_time || poll_timer(this.timer, deadline, limit.call, cx).is_pending() {
            return Poll::Pending;
        }

        let full_since = limit.is_own.then_some(limit.started);
        Expiry {
            call: limit.call,
            full_since,
        }
        .mark(|| this.inner.set(None));
        Poll::Ready(Err(limit.expire(deadline)))
    }
}

#[inline(always)]
fn poll_timer(
    mut timer: Pin<&mut Option<Unconstrained<Sleep>>>,
    deadline: Instant,
    call: CallId,
    cx: &mut task::Context<'_>,
) -> Poll<()> {
    if timer.is_none() {
        timer.set(Some(unconstrained(sleep_until(deadline))));
    }
    let poll = timer.as_pin_mut().expect("armed above").poll(cx);
    if poll.is_pending() {
        local::set(&ARMED, call);
    }
    poll
}

impl Limit {
    #[inline]
    fn of_stream(&self) -> Option<StreamLimit> {
        let idle = self.idle.map(StreamLimit::Idle);
        idle.or(self.deadline.map(StreamLimit::Deadline))
            .filter(|_| self.limits_stream)
    }

    /// The error for a call whose inner future has just been dropped.
    #[cold]
    fn expire(&self, deadline: Instant) -> Error {
        let after = deadline - self.started;
        self.events.emit(EventKind::TimedOut { after });

        let whose = if self.is_own {
            "timed out"
        } else {
            "reached the caller's deadline"
        };
        let failure = Failure::from_code(Failure::TIMEOUT);
        let message = format!("the call {whose} after {after:.1?}");
        let mut error = Error::new(ErrorKind::Timeout, self.call, failure.clone(), message);

        // Only a retry layer below knows whether anything was sent.
        let Some(Progress {
            attempts,
            effect,
            repeat,
            gave_up,
        }) = Progress::of(self.call)
        else {
            return error.with_full_timeout(self.is_own);
        };
        let mut failure = failure.with_effect(effect);
        if gave_up {
            Context::current().note_gave_up();
            failure = failure.exhausted();
        }
        let report = Report {
            attempts,
            effect,
            repeat,
            stop: Some(Stop::Deadline),
            failure,
        };
        self.events.emit(EventKind::Failed {
            report: report.clone(),
        });
        *error.report_mut() = report;
        error.with_full_timeout(self.is_own && attempts > 0)
    }
}

impl<F, P, Req> fmt::Debug for ResponseFuture<F, P, Req> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
