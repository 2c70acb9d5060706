//! Turns a policy's settings into what each layer needs for a call.

use std::sync::Arc;
use std::time::Duration;

use super::domains::{Chains, Tables};
use super::keys::{self, Keys};
use crate::event::{Events, Role};
use crate::outcome::Repeat;
use crate::policy::{self, Policy, RepeatSetting};
use crate::tuning::Version;
use crate::{idempotency, retry, timeout};

/// Which end of a call a stack is at. A server never retries, and has a breaker only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

/// What a service's calls share. It is kept apart from the settings, so that reloading keeps it.
#[derive(Debug)]
pub(super) struct State {
    pub(super) events: Events,
    pub(super) keys: Keys,
    pub(super) nodes: Arc<retry::Nodes>,
    pub(super) breakers: Tables,
}

/// One version of a service's policy, ready for use.
#[derive(Debug)]
pub(crate) struct Compiled {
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
    sides: [Plans; 2],
}

#[derive(Debug)]
pub(super) struct Plans {
    pub(super) total: timeout::Settings,
    pub(super) keys: Option<Arc<idempotency::Plan>>,
    pub(super) retry: Arc<retry::Plan>,
    pub(super) breakers: Chains,
    pub(super) attempt: timeout::Settings,
}

impl Compiled {
    pub(super) fn new(policy: &Policy, state: &State) -> Self {
        let compile = |name: &str, settings: &policy::Settings, asks_for_breaker| Operation {
            name: name.into(),
            settings: Arc::new(settings.clone()),
            sides: [Side::Client, Side::Server]
                .map(|side| Plans::new(settings, side, asks_for_breaker, state)),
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

    /// One layer's part of the settings, for the service and for each operation.
    pub(super) fn version<T: Clone>(&self, side: Side, pick: fn(&Plans) -> &T) -> Version<T> {
        let part = |operation: &Operation| pick(operation.plans(side)).clone();
        let operations = self.operations.iter().map(|op| (op.name.clone(), part(op)));
        Version::new(part(&self.base), operations.collect())
    }

    /// The service's own settings, then each operation's.
    pub(super) fn all(&self) -> impl Iterator<Item = &Operation> {
        std::iter::once(&self.base).chain(&self.operations)
    }

    /// The first operation whose `match` takes this request.
    #[cfg(feature = "http")]
    pub(crate) fn operation_matching(&self, method: &str, path: &str) -> Option<&Operation> {
        self.operations
            .get(self.policy.operation_matching(method, path)?)
    }
}

impl Operation {
    #[inline]
    pub(super) fn plans(&self, side: Side) -> &Plans {
        &self.sides[side as usize]
    }
}

impl Plans {
    fn new(settings: &policy::Settings, side: Side, asks_for_breaker: bool, state: &State) -> Self {
        let events = state.events.in_role(match side {
            Side::Client => Role::Client,
            Side::Server => Role::Server,
        });
        let limits = &settings.timeout;
        let limit = |limit: Duration| limits.enabled.then_some(limit);
        let total = timeout::Settings {
            limit: limit(limits.total),
            idle: None,
            reads_request: true,
            stamps_request: false,
            limits_stream: false,
            shares_timer: true,
            events: events.clone(),
        };
        let attempt = timeout::Settings {
            limit: limit(limits.attempt),
            idle: limits.idle.and_then(limit),
            reads_request: false,
            stamps_request: side == Side::Client,
            limits_stream: true,
            shares_timer: false,
            events: events.clone(),
        };
        let retry = Arc::new(retry::Plan {
            settings: retry_settings(settings, side),
            nodes: state.nodes.clone(),
            events: events.clone(),
        });
        Self {
            total,
            keys: keys::plan(settings, side, retry.settings.repeat, state),
            retry,
            breakers: Chains::new(settings, side, asks_for_breaker, &state.breakers, &events),
            attempt,
        }
    }
}

fn retry_settings(settings: &policy::Settings, side: Side) -> retry::Settings {
    let (retry, budget) = (&settings.retry, &settings.retry.budget);
    let is_client = side == Side::Client;
    let retries = is_client && retry.enabled;
    let warmup = settings
        .warmup
        .as_ref()
        .filter(|warmup| is_client && warmup.enabled);
    retry::Settings {
        max_attempts: if retries { retry.max_attempts } else { 1 },
        base_delay: retry.base_delay,
        max_delay: retry.max_delay,
        max_hint: retry.max_hint,
        only_retry: retry.only_retry.clone(),
        also_retry: retry.also_retry.clone(),
        never_retry: retry.never_retry.clone(),
        repeat: match settings.repeat {
            RepeatSetting::Auto => None,
            RepeatSetting::Safe => Some(Repeat::Safe),
            RepeatSetting::Never => Some(Repeat::Never),
        },
        in_server: !is_client,
        upstream_honors_key: retries && retry.upstream_honors_key,
        pause_on_throttle: retries && retry.pause_on_throttle,
        budget: retry::Budget {
            ratio: budget.ratio,
            per_second: budget.per_second,
            burst: budget.burst,
        },
        warmup: warmup.map(|warmup| retry::Warmup {
            max: warmup.max,
            refused: warmup.refused,
        }),
    }
}
