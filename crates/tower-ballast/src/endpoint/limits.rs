//! `[limit]`, as it applies to one operation at one end of a call.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::Duration;

use crate::context::Priority;
use crate::event::Side;
use crate::policy::{LimitSettings, Settings};

/// It dereferences to the keys of `[limit]`.
#[derive(Clone, Debug)]
pub(crate) struct Limits {
    settings: Arc<Settings>,
    /// The operation that has these limits to itself, or else empty.
    pub(crate) operation: Arc<str>,
    pub(crate) is_server: bool,
}

impl Limits {
    pub(crate) fn new(settings: Arc<Settings>, side: Side) -> Self {
        Self {
            settings,
            operation: Arc::default(),
            is_server: side == Side::Server,
        }
    }

    /// How long an attempt may take, or else a usual time.
    pub(crate) fn attempt(&self) -> Duration {
        self.settings.timeout.attempt
    }

    /// That of a call which states none.
    pub(crate) fn priority(&self) -> Priority {
        self.settings.priority
    }

    /// Whether calls under these limits and under `other` can be counted together.
    pub(crate) fn are_same_as(&self, other: &Limits) -> bool {
        let stated = |limit: &LimitSettings| (limit.max_concurrency, limit.max_rate, limit.learn);
        stated(self) == stated(other)
    }

    /// A server has no breaker to rest it, so it must learn its best time while it is well.
    #[inline]
    pub(crate) fn is_always_on(&self) -> bool {
        self.max_concurrency.is_some() || self.max_rate.is_some() || (self.learn && self.is_server)
    }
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
