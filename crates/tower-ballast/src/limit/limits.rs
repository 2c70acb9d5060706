//! `[limit]`, as it applies to one operation at one end of a call.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use crate::context::Priority;
use crate::event::Side;
use crate::policy::{LimitSettings, Settings};
use crate::quota::{Shares, Stated};

/// It dereferences to the keys of `[limit]`.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    settings: Arc<Settings>,
    /// The operation that has these limits to itself, or else empty.
    pub(crate) operation: Arc<str>,
    pub(crate) is_server: bool,
    /// The stated limits, where they have tokens, a burst or a fleet. A [`Limiter`](crate::quota::Limiter)
    /// then keeps them, and the gate has only those that are learned.
    pub(crate) quota: Option<Stated>,
    pub(crate) shares: Option<Arc<dyn Shares>>,
}

impl Limits {
    pub(crate) fn new(settings: Arc<Settings>, side: Side) -> Self {
        let mut limits = Self {
            quota: quota_of(&settings.limit),
            shares: None,
            settings,
            operation: Arc::default(),
            is_server: side == Side::Server,
        };
        if limits.quota.is_some() {
            (limits.max_rate, limits.max_concurrency) = (None, None);
        }
        limits
    }

    /// How long an attempt may take, or else a usual time.
    pub(crate) fn attempt(&self) -> Duration {
        self.settings.timeout.attempt
    }

    /// Whether calls are paced by what replies say is left of a quota.
    #[inline]
    pub(crate) fn paces(&self) -> bool {
        self.learn && !self.is_server
    }

    /// The longest that a backend may ask a call to wait.
    pub(crate) fn max_hint(&self) -> Duration {
        self.settings.retry.max_hint
    }

    /// How long a whole call may take, or else a usual time.
    pub(crate) fn total(&self) -> Duration {
        self.settings.timeout.total
    }

    /// That of a call which states none.
    pub(crate) fn priority(&self) -> Priority {
        self.settings.priority
    }

    /// Whether calls under these limits and under `other` can be counted together.
    pub(crate) fn are_same_as(&self, other: &Limits) -> bool {
        let stated = |limit: &LimitSettings| (limit.max_concurrency, limit.max_rate, limit.learn);
        stated(self) == stated(other) && self.quota == other.quota
    }

    /// A server has no breaker to rest it, so it must learn its best time while it is well.
    #[inline]
    pub(crate) fn is_always_on(&self) -> bool {
        self.max_concurrency.is_some() || self.max_rate.is_some() || (self.learn && self.is_server)
    }
}

fn quota_of(limit: &LimitSettings) -> Option<Stated> {
    let (has_rate, has_slots) = (limit.max_rate.is_some(), limit.max_concurrency.is_some());
    let is_quota = limit.max_tokens.is_some()
        || (has_rate && limit.burst > 1)
        || (limit.shared && (has_rate || has_slots));
    is_quota.then_some(Stated {
        rate: limit.max_rate,
        tokens: limit.max_tokens,
        concurrency: limit.max_concurrency,
        burst: limit.burst,
        is_shared: limit.shared,
    })
}

impl Deref for Limits {
    type Target = LimitSettings;

    fn deref(&self) -> &LimitSettings {
        &self.settings.limit
    }
}

impl DerefMut for Limits {
    fn deref_mut(&mut self) -> &mut LimitSettings {
        &mut Arc::make_mut(&mut self.settings).limit
    }
}
