//! Responses that are still streaming when their call returns.

use std::time::Duration;

use tokio::time::Instant;

use crate::outcome::Failure;

/// The bound on a response that is still streaming when its call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamLimit {
    /// The stream must end by this time.
    Deadline(Instant),
    /// The stream may go on while no gap is longer than this.
    Idle(Duration),
}

type Settle = dyn FnOnce(Option<&Failure>) + Send + Sync;

/// Holds an attempt's permits while its response streams.
///
/// Drop it when the stream has ended well, or when its reader gives up. The attempt then counts as
/// the success that its head was.
pub struct StreamEnd(Option<Box<Settle>>);

impl StreamEnd {
    pub(crate) fn new(settle: impl FnOnce(Option<&Failure>) + Send + Sync + 'static) -> Self {
        Self(Some(Box::new(settle)))
    }

    /// Counts the attempt as a failure. It is not retried.
    pub fn fail(mut self, failure: &Failure) {
        self.settle(Some(failure));
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn and(mut self, mut other: Self) -> Self {
        Self::new(move |failure| {
            [&mut self, &mut other]
                .into_iter()
                .for_each(|end| end.settle(failure))
        })
    }

    fn settle(&mut self, failure: Option<&Failure>) {
        if let Some(settle) = self.0.take() {
            settle(failure);
        }
    }
}

impl Drop for StreamEnd {
    fn drop(&mut self) {
        self.settle(None);
    }
}

crate::support::opaque_debug!(StreamEnd);
