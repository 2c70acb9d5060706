//! Under `timeout.idle`, a call's time limits stand still while its request's body is moving.

use std::time::Duration;

use super::state::CallState;
use crate::protocol::UploadProgress;
use crate::timeout::TimeLimit;

/// An attempt's upload, with the limits as they were when it began.
pub(super) struct Upload {
    progress: UploadProgress,
    attempt: TimeLimit,
    total: Option<TimeLimit>,
    /// How much of its time the breakers have been told of.
    excused: Duration,
}

impl CallState {
    pub(super) fn begin_upload(&mut self, progress: UploadProgress, attempt: TimeLimit) {
        self.attempt.upload = Some(Box::new(Upload {
            progress,
            attempt,
            total: self.total.as_deref().copied().filter(TimeLimit::is_own),
            excused: Duration::ZERO,
        }));
    }

    /// Moves the deadlines. It comes before each poll of the attempt, so that the inner service sees
    /// the very deadline that [`TimeLimit::poll`] then keeps.
    #[inline(always)]
    pub(super) fn follow_upload(&mut self) {
        if self.attempt.upload.is_some() {
            self.postpone_limits();
        }
    }

    fn postpone_limits(&mut self) {
        let Some(upload) = &mut self.attempt.upload else {
            return;
        };
        let so_far = upload.progress.get();
        if let Some(total) = upload.total {
            let total = total.postponed(so_far);
            self.total.iter_mut().for_each(|kept| **kept = total);
            self.deadline = total.deadline;
            if let Some(decider) = &mut self.decider {
                decider.deadline = total.deadline;
            }
        }
        self.attempt.limit = Some(upload.attempt.under(self.deadline).postponed(so_far));

        // A caller that gives up on a long upload is no sign of a backend that hangs.
        let earlier = std::mem::replace(&mut upload.excused, so_far.moving);
        if let Some(breaker) = &mut self.attempt.permits.breaker {
            breaker.excuse(so_far.moving - earlier);
        }
    }
}
