//! The span and the metrics of one call.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::Span;

use super::meters::{CallSeries, Meters};
use super::spans;
use crate::context::Expiry;
use crate::event::{Events, Role};
use crate::outcome::{Category, Failure};
use crate::protocol::Names;

/// How a call or an attempt ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Ok,
    /// The request was at fault.
    Rejected,
    Failed,
    Timeout,
    /// A layer in this process did not send it.
    Refused,
    Cancelled,
}

impl Outcome {
    pub(super) const ALL: [Self; 6] = [
        Self::Ok,
        Self::Rejected,
        Self::Failed,
        Self::Timeout,
        Self::Refused,
        Self::Cancelled,
    ];

    pub(super) fn of(failure: Option<&Failure>) -> Self {
        match failure.map(Failure::category) {
            None => Self::Ok,
            Some(Category::Client) => Self::Rejected,
            Some(Category::Timeout) => Self::Timeout,
            Some(Category::Refused) => Self::Refused,
            Some(_) => Self::Failed,
        }
    }

    /// The end of a future that is being dropped before it has a result.
    pub(super) fn of_drop() -> (Self, Option<Failure>) {
        if Expiry::current().is_some() {
            (Self::Timeout, Some(Failure::from_code(Failure::TIMEOUT)))
        } else if std::thread::panicking() {
            (Self::Failed, Some(Failure::permanent("Panic")))
        } else {
            (Self::Cancelled, None)
        }
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
            Self::Timeout => "timeout",
            Self::Refused => "refused",
            Self::Cancelled => "cancelled",
        }
    }

    pub(super) fn write(self, span: &Span, failure: Option<&Failure>) {
        // An exported span ends when it was last left.
        let _entered = span.enter();
        span.record("ballast.outcome", self.as_str());
        if let Some(failure) = failure {
            spans::note_failure(span, failure);
        }
    }
}

/// Ends the call when it is dropped, if nothing did before.
pub(super) struct CallWatch {
    pub(super) span: Span,
    meters: Option<(Arc<Meters>, Arc<CallSeries>, Instant)>,
    ended: bool,
}

impl CallWatch {
    /// `None` if nobody listens.
    pub(super) fn begin(events: &Events, names: Names<'_>) -> Option<Self> {
        let role = events.role();
        // A server's span is made further out, where the request's headers are known.
        let has_span = role != Role::Server && spans::may_be_enabled();
        let span = if has_span {
            spans::call(events.service(), names)
        } else {
            Span::none()
        };
        let meters = events.meters().map(|meters| {
            let series = meters.begin_call(role, names.operation);
            (meters, series, Instant::now())
        });
        (meters.is_some() || !span.is_disabled()).then(|| Self {
            span,
            meters,
            ended: false,
        })
    }

    pub(super) fn end(mut self, failure: Option<&Failure>) {
        self.record(Outcome::of(failure), failure);
    }

    fn record(&mut self, outcome: Outcome, failure: Option<&Failure>) {
        self.ended = true;
        outcome.write(&self.span, failure);
        if let Some((meters, series, started)) = &self.meters {
            series.end(outcome, started.elapsed());
            if let (Outcome::Refused, Some(failure)) = (outcome, failure) {
                meters.count_refusal(failure.code());
            }
        }
    }
}

impl Drop for CallWatch {
    fn drop(&mut self) {
        if !self.ended {
            let (outcome, failure) = Outcome::of_drop();
            self.record(outcome, failure.as_ref());
        }
    }
}
