use std::sync::Arc;
use std::time::Duration;

use tower::Layer;

use super::Retry;
use crate::bounds::IsClone;
use crate::engine::{CurrentPlans, Engine, Plan, Role};
use crate::node::Nodes;
use crate::not_send::{HasEngine, LocalLayer};
use crate::policy::{Settings, WarmupSettings};
use crate::telemetry::Events;

/// Tries a failed call again, when that is safe and may help. See the [module](crate::retry).
#[derive(Clone, Debug)]
pub struct RetryLayer<P> {
    protocol: P,
    settings: Settings,
    nodes: Arc<Nodes>,
    events: Events,
}

impl<P> RetryLayer<P> {
    /// Retries the requests that `protocol` describes, with the defaults given below.
    pub fn new(protocol: P) -> Self {
        Self {
            protocol,
            settings: Settings::only_retrying(),
            nodes: Arc::new(Nodes::new(None)),
            events: Events::default(),
        }
    }

    /// The most attempts, counting the first, which is always made. Default: 5.
    #[must_use]
    pub fn max_attempts(mut self, attempts: u32) -> Self {
        self.settings.retry.max_attempts = attempts;
        self
    }

    /// The longest first sleep, and the longest of any. Default: 500 ms and 30 s.
    #[must_use]
    pub fn backoff(mut self, base_delay: Duration, max_delay: Duration) -> Self {
        self.settings.retry.base_delay = base_delay;
        self.settings.retry.max_delay = max_delay;
        self
    }

    /// The longest wait that a backend may ask for. A longer one ends the call. Default: 2 min.
    #[must_use]
    pub fn max_hint(mut self, wait: Duration) -> Self {
        self.settings.retry.max_hint = wait;
        self
    }

    /// The retries that each call earns for its node. A node's retries stay within
    /// `burst + ratio * calls + per_second * seconds`. Default: 0.2.
    #[must_use]
    pub fn budget_ratio(mut self, ratio: f64) -> Self {
        self.settings.retry.budget.ratio = earnings(ratio);
        self
    }

    /// The retries that each node earns a second. Default: 1.
    #[must_use]
    pub fn budget_per_second(mut self, retries: f64) -> Self {
        self.settings.retry.budget.per_second = earnings(retries);
        self
    }

    /// The retries that each node can save up, and starts with. Default: 100.
    #[must_use]
    pub fn budget_burst(mut self, retries: u32) -> Self {
        self.settings.retry.budget.burst = retries;
        self
    }

    /// Takes these failure codes as transient too. `*` stands for any text.
    #[must_use]
    pub fn also_retry(mut self, codes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.retry.also_retry = codes.into_iter().map(Into::into).collect();
        self
    }

    /// Takes these failure codes as permanent. `*` stands for any text.
    #[must_use]
    pub fn never_retry(mut self, codes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.settings.retry.never_retry = codes.into_iter().map(Into::into).collect();
        self
    }

    /// Says that the backend does the work for one idempotency key only once. A request that is not
    /// otherwise safe is then given a key, unless it has one, and may be repeated. Default: off.
    #[must_use]
    pub fn upstream_honors_key(mut self, honors: bool) -> Self {
        self.settings.retry.upstream_honors_key = honors;
        self
    }

    /// Makes one call's `Retry-After` hold back every call to that node. Default: off.
    #[must_use]
    pub fn pause_on_throttle(mut self, pause: bool) -> Self {
        self.settings.retry.pause_on_throttle = pause;
        self
    }

    /// Waits up to `max` for a node that says it is starting, at no cost in attempts or budget. One
    /// of the waiting callers tries it each second. Default: off.
    #[must_use]
    pub fn warmup(mut self, max: Duration) -> Self {
        self.warmup_settings().max = max;
        self
    }

    /// Whether a refused connection also means that the node is starting. This turns
    /// [`warmup`](Self::warmup) on, for 5 min unless that gives another time.
    #[must_use]
    pub fn warmup_refused(mut self, means_starting: bool) -> Self {
        self.warmup_settings().refused = means_starting;
        self
    }

    fn warmup_settings(&mut self) -> &mut WarmupSettings {
        self.settings
            .warmup
            .get_or_insert_with(WarmupSettings::built_in)
    }

    /// Reports ready at once, and waits for the inner service inside the call, where a timeout above
    /// covers the wait. Load shedding and balancing above then see no backpressure. Default: off.
    #[must_use]
    pub fn wait_for_ready(mut self, wait: bool) -> Self {
        self.settings.timeout.wait_for_ready = wait;
        self
    }

    /// Makes the jitter repeatable, for tests and simulations. Processes that share a seed retry in
    /// step. The layer starts a new budget, apart from any earlier clone's.
    #[must_use]
    pub fn seed(mut self, seed: u64) -> Self {
        self.nodes = Arc::new(Nodes::new(Some(seed)));
        self
    }

    /// Sends this layer's events to `events`.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.events = events;
        self
    }

    /// This layer, for a service that is not `Send`.
    pub fn local(self) -> LocalLayer<Self> {
        LocalLayer(self)
    }
}

/// A rate that is negative or not finite earns nothing.
fn earnings(rate: f64) -> f64 {
    if rate.is_finite() { rate.max(0.0) } else { 0.0 }
}

impl<P: Clone> HasEngine for RetryLayer<P> {
    type Protocol = P;

    fn engine(&self) -> Engine<P> {
        let plan = Plan::new(
            self.settings.clone(),
            self.nodes.clone(),
            self.events.or_named(),
        );
        let (plans, waits_for_ready) = (
            CurrentPlans::fixed(plan),
            self.settings.timeout.wait_for_ready,
        );
        Engine::new(Role::Retry, self.protocol.clone(), plans, waits_for_ready)
    }
}

impl<S: IsClone, P: Clone> Layer<S> for RetryLayer<P> {
    type Service = Retry<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        let engine = self.engine();
        Retry { inner, engine }
    }
}
