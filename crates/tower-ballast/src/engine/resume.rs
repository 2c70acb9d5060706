//! Whether a body that was cut may be asked for again.

use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::backoff::{self, Sleeps};
use crate::outcome::Failure;

/// What a body had done when it was cut.
#[derive(Clone, Copy)]
pub(crate) enum Headway {
    /// Enough to be worth its request, so the resume is free.
    Real,
    /// A few bytes, for so many cuts in a row.
    Trickle(u32),
    /// None. The resume is a retry that follows so many attempts.
    None(u32),
}

impl Plan {
    /// The sleep before a resume, or `None` to give up. Without real headway, the budget pays for it.
    pub(crate) fn allow_resume(
        &self,
        node: &str,
        cut: &Failure,
        headway: Headway,
        deadline: Option<Instant>,
        now: Instant,
    ) -> Option<Duration> {
        let (retry, nodes) = (&self.settings.retry, &self.nodes);
        if !retry.is_transient(cut) || deadline.is_some_and(|deadline| deadline <= now) {
            return None;
        }
        let tries = match headway {
            Headway::Real => return Some(Duration::ZERO),
            Headway::None(spent) if spent >= retry.max_attempts => return None,
            Headway::Trickle(tries) | Headway::None(tries) => tries,
        };
        let ceiling = backoff::ceiling(retry.base_delay, retry.max_delay, tries.saturating_sub(1));
        let delay = Sleeps::new(self, deadline, now).delay(None, ceiling).ok()?;
        let node = nodes.list(nodes.id(node), &retry.budget, now);
        node.bucket.withdraw(retry.budget, now).then_some(delay)
    }
}
