//! How a request's body is getting on, for the time limits that wait for it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::Instant;

use crate::support::lock;

/// Shared by a body that is being sent and the time limit of its attempt.
#[derive(Clone, Debug, Default)]
pub struct UploadProgress(Arc<Mutex<Uploaded>>);

/// What an upload has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Uploaded {
    /// The time between its pieces, with no gap counted beyond the idle limit.
    pub(crate) moving: Duration,
    /// When its next piece is overdue. `None` before the first and after the last.
    pub(crate) next_due: Option<Instant>,
}

impl UploadProgress {
    pub(crate) fn get(&self) -> Uploaded {
        *lock(&self.0)
    }

    /// Notes that a piece has been taken, or that the body has ended.
    #[cfg(feature = "http-core")]
    pub(crate) fn note(&self, idle: Duration, is_last: bool) {
        let (now, mut so_far) = (Instant::now(), lock(&self.0));
        if let Some(due) = so_far.next_due {
            so_far.moving += idle.saturating_sub(due.saturating_duration_since(now));
        }
        so_far.next_due = now.checked_add(idle).filter(|_| !is_last);
    }
}
