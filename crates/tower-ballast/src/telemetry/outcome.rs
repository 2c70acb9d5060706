use tracing::Span;

use super::spans;
use crate::context;
use crate::outcome::{Category, Failure};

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
        if context::has_expired(context::deadline()) {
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
        // An exported span ends when it was last left, and only a success was sure to be polled just now.
        let _entered = (self != Self::Ok).then(|| span.enter());
        span.record("ballast.outcome", self.as_str());
        if let Some(failure) = failure {
            spans::note_failure(span, failure);
        }
    }
}
