//! The settings that a call runs under, and where it finds them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;

use super::HedgeDelay;
use crate::balance::EndpointSet;
use crate::breaker::Chain;
use crate::event::Side;
use crate::governance::GovernancePlan;
use crate::idempotency::KeyPlan;
use crate::limit::Limits;
use crate::node::Nodes;
use crate::policy::Settings;
use crate::telemetry::Events;
use crate::timeout::TimeLimit;

/// All of one operation's settings, joined to the state that outlives them.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// As they are [in effect](Settings::in_effect) at this end of the call.
    pub(crate) settings: Arc<Settings>,
    /// What each attempt passes.
    pub(crate) breakers: Option<Arc<Chain>>,
    /// What a failover passes once, around all of its transports.
    pub(crate) cascade: Option<Arc<Chain>>,
    pub(crate) limits: Limits,
    pub(crate) groups: Option<Groups>,
    pub(crate) hedge: Option<Arc<HedgeDelay>>,
    pub(crate) governance: Option<Arc<GovernancePlan>>,
    pub(crate) keys: Option<Arc<KeyPlan>>,
    pub(crate) nodes: Arc<Nodes>,
    pub(crate) events: Events,
}

impl Plan {
    /// A plan with no breakers, endpoints, hedges, governance or keys, which each need a state.
    pub(crate) fn new(settings: Settings, nodes: Arc<Nodes>, events: Events) -> Self {
        let settings = Arc::new(settings.in_effect());
        Self {
            limits: Limits::new(settings.clone(), events.side()),
            settings,
            breakers: None,
            cascade: None,
            groups: None,
            hedge: None,
            governance: None,
            keys: None,
            nodes,
            events,
        }
    }

    /// The limit on a whole call.
    #[inline]
    pub(crate) fn total(&self) -> Option<Duration> {
        let timeout = &self.settings.timeout;
        timeout.enabled.then_some(timeout.total)
    }

    /// The limit on one attempt.
    #[inline]
    pub(crate) fn attempt(&self) -> Option<Duration> {
        let timeout = &self.settings.timeout;
        timeout.enabled.then_some(timeout.attempt)
    }

    /// The longest gap in a streamed response.
    #[inline]
    pub(crate) fn idle(&self) -> Option<Duration> {
        let timeout = &self.settings.timeout;
        timeout.idle.filter(|_| timeout.enabled)
    }

    /// Whether the engine chooses where attempts go.
    #[inline]
    pub(crate) fn is_routed(&self) -> bool {
        self.groups.as_ref().is_some_and(|groups| {
            groups.stated.is_some() || !groups.fallbacks.is_empty() || groups.given.is_given()
        })
    }

    /// The time to write into a request. A stream under an idle limit has no end to tell of.
    #[inline(always)]
    pub(super) fn time_to_stamp(&self, limit: &TimeLimit) -> Option<Duration> {
        (self.idle().is_none() && self.events.side() != Side::Server)
            .then(|| limit.time_left(self.attempt()))?
    }
}

/// A client's endpoints, and the groups that stand in for them, in order.
#[derive(Clone, Debug)]
pub(crate) struct Groups {
    /// What the program has given, which comes before the policy's.
    pub(crate) given: Arc<EndpointSet>,
    pub(crate) stated: Option<Arc<EndpointSet>>,
    pub(crate) fallbacks: Vec<Arc<EndpointSet>>,
}

impl Groups {
    pub(super) fn at(&self, group: usize) -> Option<&Arc<EndpointSet>> {
        group
            .checked_sub(1)
            .map_or(self.first(), |at| self.fallbacks.get(at))
    }

    /// `None` where a request goes first to its own address.
    #[inline]
    pub(super) fn first(&self) -> Option<&Arc<EndpointSet>> {
        Some(&self.given)
            .filter(|set| set.is_given())
            .or(self.stated.as_ref())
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

    pub(super) fn len(&self) -> usize {
        self.operations.len() + 1
    }

    /// Where the plan of `operation` is. The service's own comes last.
    #[inline]
    pub(super) fn index_of(&self, operation: &str) -> usize {
        let own = self
            .operations
            .iter()
            .position(|(name, _)| **name == *operation);
        own.unwrap_or(self.operations.len())
    }

    pub(super) fn at(&self, index: usize) -> &Arc<Plan> {
        self.operations
            .get(index)
            .map_or(&self.base, |(_, plan)| plan)
    }

    /// Empty for the service's own plan.
    pub(super) fn name_at(&self, index: usize) -> &str {
        self.operations.get(index).map_or("", |(name, _)| name)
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
