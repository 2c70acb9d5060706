//! Joins a policy's settings to the service's state, which makes the plans that calls run under.

use std::sync::Arc;

use super::breakers::Chains;
use super::governance::Rules;
use super::state::State;
use crate::breaker::Chain;
use crate::engine::{HedgeDelay, Plan, Plans};
use crate::event::Side;
use crate::policy::{Policy, Settings};

pub(super) const SIDES: [Side; 2] = [Side::Client, Side::Server];

/// One version of a service's policy, ready for use.
#[derive(Debug)]
pub(crate) struct PolicyVersion {
    pub(crate) policy: Arc<Policy>,
    base: Operation,
    /// In the order of the policy's operations.
    operations: Vec<Operation>,
}

/// The settings for one operation, or for calls that match none.
#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) name: Arc<str>,
    pub(crate) settings: Arc<Settings>,
    /// For each of [`SIDES`].
    sides: [(Arc<Plan>, Chains); 2],
}

impl PolicyVersion {
    pub(super) fn new(policy: &Policy, state: &State, rules: Rules) -> Self {
        let mut rules = rules.into_iter();
        let mut compile =
            |name: &str, settings: &Settings, asks_for_breaker, base: Option<&Operation>| {
                let governance = rules.next().flatten();
                let sides = SIDES.map(|side| {
                    let mut plan = plan(settings, side, state);
                    if base.is_some_and(|base| !plan.limits.are_same_as(&base.on(side).0.limits)) {
                        plan.limits.operation = name.into();
                    }
                    let chains = Chains::new(
                        settings,
                        side,
                        asks_for_breaker,
                        &state.breakers,
                        &plan.events,
                    );
                    plan.limits.shares = state.keys.shares();
                    plan.breakers = chains.attempt.clone();
                    plan.cascade = chains.cascade.clone();
                    plan.governance = governance.clone();
                    (Arc::new(plan), chains)
                });
                Operation {
                    name: name.into(),
                    settings: Arc::new(settings.clone()),
                    sides,
                }
            };
        let base = compile("", &policy.base, policy.asks_for_breaker, None);
        let operations = (policy.operations.iter())
            .map(|op| compile(&op.name, &op.settings, op.asks_for_breaker, Some(&base)))
            .collect();
        Self {
            policy: Arc::new(policy.clone()),
            base,
            operations,
        }
    }

    /// The operation of that name, or else the service's own settings.
    #[inline]
    pub(crate) fn operation(&self, name: &str) -> &Operation {
        self.operations
            .iter()
            .find(|operation| &*operation.name == name)
            .unwrap_or(&self.base)
    }

    pub(super) fn plans(&self, side: Side) -> Plans {
        let plan = |operation: &Operation| operation.on(side).0.clone();
        let operations = self.operations.iter().map(|op| (op.name.clone(), plan(op)));
        Plans::new(plan(&self.base), operations.collect())
    }

    /// Each breaker once, by name, with the service's own settings or else the first operation's.
    pub(super) fn breakers(&self) -> Vec<Arc<Chain>> {
        let mut chains: Vec<_> = self.all().flat_map(Operation::breakers).cloned().collect();
        chains.sort_by(|a, b| a.table.name().cmp(b.table.name()));
        chains.dedup_by(|a, b| Arc::ptr_eq(&a.table, &b.table));
        chains
    }

    /// The service's own settings, then each operation's.
    pub(super) fn all(&self) -> impl Iterator<Item = &Operation> {
        std::iter::once(&self.base).chain(&self.operations)
    }
}

impl Operation {
    pub(super) fn on(&self, side: Side) -> &(Arc<Plan>, Chains) {
        &self.sides[side as usize]
    }

    /// A client's plan, if it resumes downloads.
    #[cfg(feature = "http-core")]
    pub(crate) fn resuming(&self) -> Option<&Arc<Plan>> {
        Some(&self.on(Side::Client).0).filter(|plan| plan.settings.http.resume)
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn spans(&self) -> crate::policy::Spans {
        self.on(Side::Server).0.settings.telemetry.spans
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn governance(&self) -> Option<Arc<crate::governance::GovernancePlan>> {
        self.on(Side::Client).0.governance.clone()
    }

    pub(super) fn breakers(&self) -> impl Iterator<Item = &Arc<Chain>> {
        self.sides.iter().flat_map(|(_, chains)| &chains.each)
    }
}

/// All but the breakers and governance.
fn plan(settings: &Settings, side: Side, state: &State) -> Plan {
    let settings = match side {
        Side::Server => settings.clone().for_server(),
        _ => settings.clone(),
    };
    let hedge = settings.hedge.as_ref();
    Plan {
        groups: (side == Side::Client).then(|| state.sets.groups(&settings)),
        hedge: hedge.map(|hedge| Arc::new(HedgeDelay::new(hedge.after.fixed()))),
        keys: state.keys.plan(&settings, &state.events.on_side(side)),
        ..Plan::new(settings, state.nodes.clone(), state.events.on_side(side))
    }
}
