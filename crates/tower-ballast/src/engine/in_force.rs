//! How a service and its calls follow reloads, at the cost of one reference count for a call.

use std::ops::Deref;
use std::sync::Arc;

use super::{CurrentPlans, Plan, Plans};

/// One version of the plans, with the place where the next will appear.
#[derive(Debug)]
struct PlanVersion {
    plans: Arc<Plans>,
    current: CurrentPlans,
}

/// The plan of one call's operation.
#[derive(Clone)]
pub(super) struct PlanInForce {
    version: Arc<PlanVersion>,
    operation: usize,
}

/// A service's hold on the plans.
#[derive(Debug)]
pub(super) struct ServicePlans {
    version: Arc<PlanVersion>,
    /// Since it was made or cloned, up to [`BUSY`].
    calls: u8,
}

/// After this many calls a service takes a `PlanVersion` of its own, so that its calls do not contend
/// with those of its clones for one reference count.
const BUSY: u8 = 4;

impl PlanVersion {
    #[cold]
    fn now_in_force(current: &CurrentPlans) -> Arc<Self> {
        let (plans, current) = (current.get(), current.clone());
        Arc::new(Self { plans, current })
    }

    #[inline]
    fn into_plan_of(self: Arc<Self>, operation: &str) -> PlanInForce {
        PlanInForce {
            operation: self.plans.index_of(operation),
            version: self,
        }
    }
}

impl ServicePlans {
    pub(super) fn new(current: CurrentPlans) -> Self {
        let version = PlanVersion::now_in_force(&current);
        Self { version, calls: 0 }
    }

    /// The plan for a new call.
    #[inline]
    pub(super) fn plan_of(&mut self, operation: &str) -> PlanInForce {
        let becomes_busy = self.calls + 1 == BUSY;
        self.calls = BUSY.min(self.calls + 1);
        if becomes_busy || self.version.plans.is_outdated() {
            self.version = PlanVersion::now_in_force(&self.version.current);
        }
        self.version.clone().into_plan_of(operation)
    }
}

impl Clone for ServicePlans {
    fn clone(&self) -> Self {
        let version = self.version.clone();
        Self { version, calls: 0 }
    }
}

impl PlanInForce {
    #[inline]
    pub(super) fn is_outdated(&self) -> bool {
        self.version.plans.is_outdated()
    }

    /// Follows a reload, and says whether there was one. Without `operation`, the name stays.
    #[inline]
    pub(super) fn refresh(&mut self, operation: Option<&str>) -> bool {
        if !self.is_outdated() {
            return false;
        }
        std::hint::cold_path();
        let operation = operation.unwrap_or(self.version.plans.name_at(self.operation));
        *self = PlanVersion::now_in_force(&self.version.current).into_plan_of(operation);
        true
    }

    pub(super) fn shared(&self) -> Arc<Plan> {
        self.version.plans.at(self.operation).clone()
    }
}

impl Deref for PlanInForce {
    type Target = Plan;

    #[inline]
    fn deref(&self) -> &Plan {
        self.version.plans.at(self.operation)
    }
}
