use std::time::Duration;

/// So many tokens in each period, as `limit.max_tokens` states it.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenQuota {
    /// The tokens of one period. A call that costs more is refused.
    pub tokens: f64,
    /// How long a period is.
    pub period: Duration,
}

impl TokenQuota {
    /// `tokens` in each `period`: at least one, in at least a millisecond.
    pub fn new(tokens: u64, period: Duration) -> Self {
        Self {
            tokens: tokens.max(1) as f64,
            period: period.max(Duration::from_millis(1)),
        }
    }

    pub(crate) fn per_second(self) -> f64 {
        self.tokens / self.period.as_secs_f64()
    }
}
