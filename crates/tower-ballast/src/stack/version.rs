//! Turns a policy's settings into the plans that calls run under.

use std::sync::Arc;
use std::time::Duration;

use super::breakers::Chains;
use super::governance::Rules;
use super::keys;
use super::state::State;
use crate::breaker::Chain;
use crate::context::Priority;
use crate::endpoint::{Budget, LimitSettings, Warmup};
use crate::engine::{HedgeDelay, Injection, Plan, Plans, RetrySettings};
use crate::event::Side;
use crate::outcome::Repeat;
use crate::policy::{self, Policy, PrioritySetting, RepeatSetting, SpansSetting};
use crate::telemetry::Spans;

pub(super) const SIDES: [Side; 2] = [Side::Client, Side::Server];

/// One version of a service's policy, ready for use.
#[derive(Debug)]
pub(crate) struct PolicyVersion {
    pub(crate) policy: Policy,
    base: Operation,
    /// In the order of the policy's operations.
    operations: Vec<Operation>,
}

/// The settings for one operation, or for calls that match none.
#[derive(Debug)]
pub(crate) struct Operation {
    pub(crate) name: Arc<str>,
    pub(crate) settings: Arc<policy::Settings>,
    /// For each of [`SIDES`].
    sides: [(Arc<Plan>, Chains); 2],
}

impl PolicyVersion {
    pub(super) fn new(policy: &Policy, state: &State, rules: Rules) -> Self {
        let mut rules = rules.into_iter();
        let mut compile = |name: &str, settings: &policy::Settings, asks_for_breaker| {
            let governance = rules.next().flatten();
            let sides = SIDES.map(|side| {
                let mut plan = plan(settings, side, state);
                plan.limits = limits(name, settings, &policy.base, side);
                let chains = Chains::new(
                    settings,
                    side,
                    asks_for_breaker,
                    &state.breakers,
                    &plan.events,
                );
                (plan.breakers, plan.governance) = (chains.attempt.clone(), governance.clone());
                (Arc::new(plan), chains)
            });
            Operation {
                name: name.into(),
                settings: Arc::new(settings.clone()),
                sides,
            }
        };
        let operations = policy.operations.iter();
        Self {
            base: compile("", &policy.base, policy.asks_for_breaker),
            operations: operations
                .map(|op| compile(&op.name, &op.settings, op.asks_for_breaker))
                .collect(),
            policy: policy.clone(),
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

    /// The first operation whose `match` takes this request.
    #[cfg(feature = "http-core")]
    pub(crate) fn operation_matching(&self, method: &str, path: &str) -> Option<&Operation> {
        self.operations
            .get(self.policy.operation_matching(method, path)?)
    }
}

impl Operation {
    pub(super) fn on(&self, side: Side) -> &(Arc<Plan>, Chains) {
        &self.sides[side as usize]
    }

    /// A client's plan, if it resumes downloads.
    #[cfg(feature = "http-core")]
    pub(crate) fn resuming(&self) -> Option<&Arc<Plan>> {
        Some(&self.on(Side::Client).0).filter(|plan| plan.retry.resumes)
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn spans(&self) -> Spans {
        self.on(Side::Server).0.spans
    }

    pub(super) fn breakers(&self) -> impl Iterator<Item = &Arc<Chain>> {
        self.sides.iter().flat_map(|(_, chains)| &chains.each)
    }
}

/// A server's callers are better served by a quick refusal, after which they can go elsewhere.
const SERVER_WAIT: Duration = Duration::from_millis(250);

fn limits(
    operation: &str,
    settings: &policy::Settings,
    base: &policy::Settings,
    side: Side,
) -> LimitSettings {
    let stated = |limit: &policy::LimitSettings| match limit.enabled {
        true => (limit.max_concurrency, limit.max_rate, limit.learn),
        false => (None, None, false),
    };
    let (limit, is_server) = (&settings.limit, side == Side::Server);
    let (max_concurrency, max_rate, learn) = stated(limit);
    LimitSettings {
        max_concurrency,
        max_rate,
        learn,
        max_wait: limit.max_wait.or(is_server.then_some(SERVER_WAIT)),
        max_waiting: limit.max_waiting,
        attempt: settings.timeout.attempt,
        priority: match settings.priority {
            PrioritySetting::High => Priority::High,
            PrioritySetting::Normal => Priority::Normal,
            PrioritySetting::Low => Priority::Low,
        },
        operation: if stated(limit) == stated(&base.limit) {
            ""
        } else {
            operation
        }
        .into(),
        is_server,
    }
}

/// All but the breakers, the limits and governance.
fn plan(settings: &policy::Settings, side: Side, state: &State) -> Plan {
    let (limits, retry) = (&settings.timeout, retry_settings(settings, side));
    let limit = |limit: Duration| limits.enabled.then_some(limit);
    let is_client = side == Side::Client;
    let hedge = settings.hedge.as_ref().filter(|_| is_client);
    Plan {
        spans: match settings.telemetry.spans {
            _ if !settings.telemetry.enabled => Spans::Never,
            SpansSetting::Always => Spans::Always,
            SpansSetting::Auto => Spans::Auto,
        },
        groups: is_client.then(|| state.sets.groups(settings)),
        hedge: hedge.map(|hedge| Arc::new(HedgeDelay::new(hedge.after.0))),
        injection: settings.inject.as_ref().map(|inject| Injection {
            error_rate: inject.error_rate,
            code: inject.code.clone(),
            latency: inject.latency,
        }),
        total: limit(limits.total),
        attempt: limit(limits.attempt),
        idle: limits.idle.and_then(limit),
        keys: keys::plan(settings, side, retry.repeat, &state.keys, &state.events),
        ..Plan::new(retry, state.nodes.clone(), state.events.on_side(side))
    }
}

fn retry_settings(settings: &policy::Settings, side: Side) -> RetrySettings {
    let (retry, budget) = (&settings.retry, &settings.retry.budget);
    let is_client = side == Side::Client;
    let retries = is_client && retry.enabled;
    let warmup = settings
        .warmup
        .as_ref()
        .filter(|warmup| is_client && warmup.enabled);
    RetrySettings {
        max_attempts: if retries { retry.max_attempts } else { 1 },
        base_delay: retry.base_delay,
        max_delay: retry.max_delay,
        max_hint: retry.max_hint,
        only_retry: retry.only_retry.clone(),
        also_retry: retry.also_retry.clone(),
        never_retry: retry.never_retry.clone(),
        repeat: match settings.repeat {
            RepeatSetting::Auto | RepeatSetting::Inference => None,
            RepeatSetting::Safe => Some(Repeat::Safe),
            RepeatSetting::Never => Some(Repeat::Never),
        },
        upstream_honors_key: retries && retry.upstream_honors_key,
        pause_on_throttle: retries && retry.pause_on_throttle,
        resumes: retries && settings.http.resume,
        budget: match budget.enabled {
            true => Budget {
                ratio: budget.ratio,
                per_second: budget.per_second,
                burst: budget.burst,
            },
            false => Budget::UNLIMITED,
        },
        warmup: warmup.map(|warmup| Warmup {
            max: warmup.max,
            refused: warmup.refused,
        }),
    }
}
