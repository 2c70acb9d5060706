use std::fmt;
use std::time::Duration;

use super::{CallId, Effect, Failure, Origin, Repeat};

/// Why a failed call was not tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Stop {
    /// The failure is not transient.
    Permanent,
    /// The work may have happened, and is not safe to repeat.
    UnsafeToRepeat,
    /// Every allowed attempt was made.
    Attempts,
    /// The node's retry budget is spent.
    Budget,
    /// The deadline passed, or would have passed during the next sleep.
    Deadline,
    /// The backend asked for a longer wait than the policy allows.
    HintTooLong,
    /// The request cannot be sent again, as with a stream longer than the replay limit.
    NotReplayable,
    /// Something nearer the fault has already retried, or has forbidden it.
    Exhausted,
    /// A layer in this process refused the attempt.
    Refused,
    /// The backend was still starting when the time allowed for that ran out.
    Warmup,
    /// The caller dropped the call. Only events have this reason.
    Cancelled,
}

impl Stop {
    /// The name in lower case, as logs and metrics give it.
    pub fn as_str(self) -> &'static str {
        self.words().0
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Stop::Permanent => ("permanent", "the failure is not transient"),
            Stop::UnsafeToRepeat => ("unsafe-to-repeat", "the request is not safe to repeat"),
            Stop::Attempts => ("attempts", "no attempts are left"),
            Stop::Budget => ("budget", "the retry budget is spent"),
            Stop::Deadline => ("deadline", "no time is left for another attempt"),
            Stop::HintTooLong => ("hint-too-long", "the backend asked for too long a wait"),
            Stop::NotReplayable => ("not-replayable", "the request is not replayable"),
            Stop::Exhausted => ("exhausted", "retries ended nearer the fault"),
            Stop::Refused => ("refused", "a local refusal is not retried"),
            Stop::Warmup => ("warmup", "the backend did not finish starting"),
            Stop::Cancelled => ("cancelled", "the caller gave up waiting"),
        }
    }
}

impl fmt::Display for Stop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.words().1)
    }
}

/// The facts about a call that failed, or that succeeded after failing.
///
/// Every [`Error`](crate::Error) has one, and an HTTP response has one among its extensions. A call
/// that succeeded at once has none, which keeps that path free of allocation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Report {
    pub(crate) attempts: u32,
    pub(crate) effect: Effect,
    pub(crate) repeat: Repeat,
    pub(crate) stop: Option<Stop>,
    pub(crate) failure: Failure,
    pub(crate) author: ReportedBy,
    pub(crate) origin: Origin,
}

/// The call that put a report on a response. Reports of different calls may be equal.
#[derive(Clone, Copy, Debug, Eq)]
#[cfg_attr(not(feature = "http-core"), allow(dead_code))]
pub(crate) struct ReportedBy(pub(crate) CallId);

impl PartialEq for ReportedBy {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Report {
    /// The report of a call that ended with its first failure.
    pub(crate) fn of(failure: Failure) -> Self {
        Self {
            attempts: u32::from(!failure.is_refusal()),
            effect: failure.effect(),
            repeat: Repeat::Never,
            stop: None,
            failure,
            author: ReportedBy(CallId::NONE),
            origin: Origin::default(),
        }
    }

    pub(crate) fn by(self, call: CallId) -> Self {
        Self {
            author: ReportedBy(call),
            ..self
        }
    }

    /// The name of the policy, or the one that layers built by hand were [`named`](crate::named).
    pub fn service(&self) -> Option<&str> {
        self.origin.0.as_ref()?.service.as_deref()
    }

    /// The host and port that gave the call's result. For a call that sent nothing, it is the one that
    /// the call was waiting for.
    pub fn endpoint(&self) -> Option<&str> {
        self.origin.0.as_ref()?.endpoint.as_deref()
    }

    /// The time that the whole call took, up to the head of its response.
    pub fn elapsed(&self) -> Duration {
        self.origin
            .0
            .as_ref()
            .map_or(Duration::ZERO, |it| it.elapsed)
    }

    /// The part of that time in which no attempt was in flight: in queues, in pauses and between retries.
    pub fn waited(&self) -> Duration {
        self.origin
            .0
            .as_ref()
            .map_or(Duration::ZERO, |it| it.waited)
    }

    /// How many attempts were sent, counting the first.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// Whether any failed attempt may have done the work.
    pub fn effect(&self) -> Effect {
        self.effect
    }

    /// Why retrying stopped. `None` if the call succeeded in the end, or met no retry layer.
    pub fn stop(&self) -> Option<Stop> {
        self.stop
    }

    /// The last failure.
    pub fn failure(&self) -> &Failure {
        &self.failure
    }

    /// How long to wait before calling again, if the backend or a breaker said.
    pub fn retry_after(&self) -> Option<Duration> {
        self.failure.hint()
    }

    /// Whether work that must not be repeated may have happened. Find out before running it again.
    ///
    /// A backend's plain rejection of the request, such as HTTP 404, is an answer, not an unknown.
    pub fn is_outcome_unknown(&self) -> bool {
        self.effect == Effect::Unknown
            && self.repeat == Repeat::Never
            && !self.failure.is_rejection()
    }
}
