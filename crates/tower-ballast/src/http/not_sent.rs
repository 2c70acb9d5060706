//! How a transport says that it has sent nothing.

use std::fmt;
use std::time::Duration;

use crate::outcome::{BoxError, Category, Effect, Failure};

/// A transport's error for a request of which it has written nothing, so that even a POST can be retried.
#[derive(Debug)]
pub struct NotSent {
    /// `None` leaves the verdict to the cause.
    pub(super) failure: Option<Failure>,
    cause: BoxError,
}

impl NotSent {
    /// No connection could be made.
    pub fn new(cause: impl Into<BoxError>) -> Self {
        Self {
            failure: None,
            cause: cause.into(),
        }
    }

    /// The attempt's time ran out first.
    pub fn by_the_deadline() -> Self {
        Self {
            failure: Some(Failure::from_code(Failure::TIMEOUT).with_effect(Effect::NotApplied)),
            cause: "the time ran out while connecting".into(),
        }
    }

    /// This process has run out of something. That is not retried, and no breaker counts it.
    pub fn for_shortage(cause: impl Into<BoxError>) -> Self {
        let failure = Failure::permanent(Failure::LOCAL_SHORTAGE)
            .with_category(Category::Refused)
            .with_effect(Effect::NotApplied)
            .with_hint(Duration::from_secs(1));
        Self {
            failure: Some(failure),
            cause: cause.into(),
        }
    }
}

impl fmt::Display for NotSent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request was not sent")
    }
}

impl std::error::Error for NotSent {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.cause)
    }
}
