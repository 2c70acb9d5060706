//! The settings that a call runs under, and where it finds them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::RetrySettings;
use crate::breaker::Chain;
use crate::endpoint::Endpoints;
use crate::governance::GovernanceSettings;
use crate::idempotency::KeyPlan;
use crate::telemetry::Events;

/// All of one operation's settings, joined to the state that outlives them.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) total: Option<Duration>,
    pub(crate) attempt: Option<Duration>,
    pub(crate) idle: Option<Duration>,
    pub(crate) retry: RetrySettings,
    pub(crate) breakers: Option<Arc<Chain>>,
    pub(crate) governance: Option<Arc<GovernanceSettings>>,
    pub(crate) keys: Option<Arc<KeyPlan>>,
    pub(crate) endpoints: Arc<Endpoints>,
    pub(crate) events: Events,
}

impl Plan {
    /// A plan that only retries.
    pub(crate) fn new(retry: RetrySettings, endpoints: Arc<Endpoints>, events: Events) -> Self {
        Self {
            total: None,
            attempt: None,
            idle: None,
            retry,
            breakers: None,
            governance: None,
            keys: None,
            endpoints,
            events,
        }
    }
}

/// One version of a service's plans. A service keeps the last that it saw, so that reading them
/// writes to no shared memory.
#[derive(Debug)]
pub(crate) struct Plans {
    base: Arc<Plan>,
    operations: Vec<(Arc<str>, Arc<Plan>)>,
    is_outdated: AtomicBool,
}

impl Plans {
    pub(crate) fn new(base: Arc<Plan>, operations: Vec<(Arc<str>, Arc<Plan>)>) -> Self {
        Self {
            base,
            operations,
            is_outdated: AtomicBool::new(false),
        }
    }

    #[inline]
    pub(super) fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Acquire)
    }

    #[inline]
    pub(super) fn of(&self, operation: &str) -> &Arc<Plan> {
        let own = self
            .operations
            .iter()
            .find(|(name, _)| **name == *operation);
        own.map_or(&self.base, |(_, plan)| plan)
    }
}

/// The version in force, which a reload replaces.
#[derive(Clone, Debug)]
pub(crate) struct CurrentPlans(Arc<ArcSwap<Plans>>);

impl CurrentPlans {
    pub(crate) fn new(plans: Plans) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(plans)))
    }

    pub(crate) fn fixed(plan: Plan) -> Self {
        Self::new(Plans::new(Arc::new(plan), Vec::new()))
    }

    pub(super) fn get(&self) -> Arc<Plans> {
        self.0.load_full()
    }

    pub(crate) fn set(&self, plans: Plans) {
        let outdated = self.0.swap(Arc::new(plans));
        outdated.is_outdated.store(true, Ordering::Release);
    }
}
