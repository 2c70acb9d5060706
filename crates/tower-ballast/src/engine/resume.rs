//! Whether a body that was cut may be asked for again.

use std::time::Duration;

use tokio::time::Instant;

use super::{Plan, backoff};
use crate::outcome::Failure;

impl Plan {
    /// The sleep before a resume, or `None` to give up. After progress a resume is free, and `spent`
    /// is `None`. Otherwise it is a retry that follows so many attempts, and the budget pays for it.
    pub(crate) fn allow_resume(
        &self,
        node: &str,
        cut: &Failure,
        spent: Option<u32>,
        deadline: Option<Instant>,
        now: Instant,
    ) -> Option<Duration> {
        let (retry, nodes) = (&self.settings.retry, &self.nodes);
        let fits = |delay: Duration| deadline.is_none_or(|deadline| delay < deadline - now);
        if !retry.is_transient(cut) || !fits(Duration::ZERO) {
            return None;
        }
        let Some(spent) = spent else {
            return Some(Duration::ZERO);
        };
        let ceiling = backoff::ceiling(retry.base_delay, retry.max_delay, spent.saturating_sub(1));
        let delay = nodes.draw(|rng| backoff::jitter(rng, ceiling));
        let pay = || {
            let node = nodes.list(nodes.id(node), &retry.budget, now);
            node.bucket.withdraw(retry.budget, now)
        };
        (spent < retry.max_attempts && fits(delay) && pay()).then_some(delay)
    }
}
