//! How a service and its calls follow reloads, at the cost of one reference count for a call.

use std::ops::Deref;
use std::sync::Arc;

use super::{CurrentPlans, Plan, Plans};

/// One operation's plan, with the version that it is part of and the place where the next will appear.
#[derive(Debug)]
struct Entry {
    /// A copy, since a call reads it at every step.
    plan: Plan,
    index: usize,
    plans: Arc<Plans>,
    current: CurrentPlans,
}

/// The plan of one call's operation.
#[derive(Clone, Debug)]
pub(super) struct PlanInForce(Arc<Entry>);

/// A service's hold on the plans.
#[derive(Debug)]
pub(super) struct ServicePlans {
    /// In the order of [`Plans`], so never empty.
    each: Arc<[PlanInForce]>,
    /// Since it was made or cloned.
    calls: u8,
}

/// After this many calls a service takes entries of its own, so that its calls do not contend with
/// those of its clones for one reference count.
const BUSY: u8 = 64;

impl ServicePlans {
    pub(super) fn new(current: &CurrentPlans) -> Self {
        let each = Self::now_in_force(current);
        Self { each, calls: 0 }
    }

    #[cold]
    fn now_in_force(current: &CurrentPlans) -> Arc<[PlanInForce]> {
        let plans = current.get();
        let entry = |index| PlanInForce::new(&plans, index, current);
        (0..plans.len()).map(entry).collect()
    }

    pub(super) fn current(&self) -> &CurrentPlans {
        &self.each[0].0.current
    }

    /// Whether the next call might claim a key.
    #[inline]
    pub(super) fn may_have_keys(&self) -> bool {
        self.each[0].is_outdated() || self.each.iter().any(|plan| plan.keys.is_some())
    }

    /// The plan for a new call.
    #[inline(always)]
    pub(super) fn plan_of(&mut self, operation: &str) -> PlanInForce {
        self.calls = self.calls.saturating_add(1);
        if self.calls == BUSY || self.each[0].is_outdated() {
            self.each = Self::now_in_force(self.current());
        }
        self.each[self.each[0].0.plans.index_of(operation)].clone()
    }
}

impl Clone for ServicePlans {
    fn clone(&self) -> Self {
        let each = self.each.clone();
        Self { each, calls: 0 }
    }
}

impl PlanInForce {
    fn new(plans: &Arc<Plans>, index: usize, current: &CurrentPlans) -> Self {
        let mut plan = Plan::clone(plans.at(index));
        // Each attempt's permit counts a reference to it.
        plan.breakers = plan.breakers.as_deref().cloned().map(Arc::new);
        Self(Arc::new(Entry {
            plan,
            index,
            plans: plans.clone(),
            current: current.clone(),
        }))
    }

    #[inline]
    pub(super) fn is_outdated(&self) -> bool {
        self.0.plans.is_outdated()
    }

    /// Follows a reload, and says whether there was one. Without `operation`, the name stays.
    #[inline]
    pub(super) fn refresh(&mut self, operation: Option<&str>) -> bool {
        if !self.is_outdated() {
            return false;
        }
        std::hint::cold_path();
        let operation = operation.unwrap_or(self.0.plans.name_at(self.0.index));
        let plans = self.0.current.get();
        *self = Self::new(&plans, plans.index_of(operation), &self.0.current);
        true
    }

    pub(super) fn shared(&self) -> Arc<Plan> {
        self.0.plans.at(self.0.index).clone()
    }
}

impl Deref for PlanInForce {
    type Target = Plan;

    #[inline(always)]
    fn deref(&self) -> &Plan {
        &self.0.plan
    }
}
