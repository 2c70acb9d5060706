//! Counts a closed breaker's failures.

use std::collections::VecDeque;

use super::BreakerSettings;

#[derive(Debug, Default)]
pub(super) struct FailureCounts {
    in_a_row: u32,
    calls: u64,
    /// The numbers of the calls that failed within the window, oldest first.
    failed: VecDeque<u64>,
}

impl FailureCounts {
    /// Whether a success would change nothing, and so need not be recorded.
    pub(super) fn is_clean(&self) -> bool {
        self.in_a_row == 0 && self.failed.is_empty()
    }

    pub(super) fn in_a_row(&self) -> u32 {
        self.in_a_row
    }

    pub(super) fn succeed(&mut self, settings: &BreakerSettings) {
        self.in_a_row = 0;
        self.advance(settings);
    }

    /// Records a failure, and says whether the breaker should open.
    pub(super) fn fail(&mut self, settings: &BreakerSettings, threshold: u32) -> bool {
        self.in_a_row = self.in_a_row.saturating_add(1);
        self.advance(settings);
        // The share is of a whole window even before one has been seen, so that the first few calls
        // cannot open the breaker.
        let too_frequent = settings.failure_rate.is_some_and(|rate| {
            self.failed.push_back(self.calls);
            self.failed.len() as f64 / f64::from(settings.window) >= rate
        });
        too_frequent || self.in_a_row >= threshold
    }

    fn advance(&mut self, settings: &BreakerSettings) {
        self.calls += 1;
        while self
            .failed
            .front()
            .is_some_and(|at| self.calls - at >= u64::from(settings.window))
        {
            self.failed.pop_front();
        }
    }
}
