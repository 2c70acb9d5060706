//! How a service and its calls follow reloads, at the cost of one reference count for a call.

use std::ops::Deref;
use std::sync::Arc;

use super::{CurrentPlans, Plan, Plans};

/// One version of the plans, with the place where the next will appear.
#[derive(Debug)]
pub(super) struct PlanVersion {
    plans: Arc<Plans>,
    current: CurrentPlans,
}

/// The plan of one call's operation.
#[derive(Clone)]
pub(super) struct PlanInForce {
    version: Arc<PlanVersion>,
    operation: usize,
}

impl PlanVersion {
    #[cold]
    pub(super) fn now_in_force(current: CurrentPlans) -> Arc<Self> {
        let plans = current.get();
        Arc::new(Self { plans, current })
    }

    /// The plan for a new call. A service's `version` is brought up to date on the way.
    #[inline]
    pub(super) fn plan_of(version: &mut Arc<Self>, operation: &str) -> PlanInForce {
        if version.plans.is_outdated() {
            *version = Self::now_in_force(version.current.clone());
        }
        PlanInForce {
            operation: version.plans.index_of(operation),
            version: version.clone(),
        }
    }
}

impl PlanInForce {
    /// Follows a reload, and says whether there was one. Without `operation`, the name stays.
    #[inline]
    pub(super) fn refresh(&mut self, operation: Option<&str>) -> bool {
        if !self.version.plans.is_outdated() {
            return false;
        }
        std::hint::cold_path();
        let mut version = self.version.clone();
        let operation = operation.unwrap_or(self.version.plans.name_at(self.operation));
        *self = PlanVersion::plan_of(&mut version, operation);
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
