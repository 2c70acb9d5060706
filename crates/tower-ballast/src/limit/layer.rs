use std::sync::Arc;
use std::time::Duration;

use tower::Layer;

use super::{Limit, LimitStatus};
use crate::bounds::IsClone;
use crate::breaker::CircuitBreakerLayer;
use crate::engine::{CurrentPlans, Engine, Plan, Role};
use crate::node::Nodes;
use crate::not_send::{HasEngine, LocalLayer};
use crate::policy::Settings;
use crate::quota::TokenQuota;
use crate::telemetry::Events;

/// Limits the concurrency and the rate of calls to each node. See the [module](crate::limit).
///
/// All the services that one layer and its clones make share the limits.
#[derive(Clone, Debug)]
pub struct LimitLayer<P> {
    protocol: P,
    settings: Settings,
    breaker: Option<CircuitBreakerLayer<P>>,
    nodes: Arc<Nodes>,
    events: Events,
}

impl<P> LimitLayer<P> {
    /// Learns the limits of each node that `protocol` names, and states none.
    pub fn new(protocol: P) -> Self {
        Self {
            protocol,
            settings: Settings::default(),
            breaker: None,
            nodes: Arc::new(Nodes::new(None)),
            events: Events::default(),
        }
    }

    /// The most attempts at once, at least 1. Default: unset.
    #[must_use]
    pub fn max_concurrency(mut self, attempts: u32) -> Self {
        self.settings.limit.max_concurrency = Some(attempts.max(1));
        self
    }

    /// The most attempts a second, evenly spaced. It is at least one a day. Default: unset.
    #[must_use]
    pub fn max_rate(mut self, per_second: f64) -> Self {
        self.settings.limit.max_rate = Some(per_second.max(1.0 / 86_400.0));
        self
    }

    /// The most that the attempts may [cost](crate::Protocol::cost) in each `period`. Default: unset.
    #[must_use]
    pub fn max_tokens(mut self, tokens: u64, period: Duration) -> Self {
        self.settings.limit.max_tokens = Some(TokenQuota::new(tokens, period));
        self
    }

    /// How many attempts may start together after a quiet time, at least 1. Default: 1.
    #[must_use]
    pub fn burst(mut self, attempts: u32) -> Self {
        self.settings.limit.burst = attempts.max(1);
        self
    }

    /// Learns a rate from throttles, and a concurrency from the timeouts of a layer below. Default: on.
    #[must_use]
    pub fn learn(mut self, learn: bool) -> Self {
        self.settings.limit.learn = learn;
        self
    }

    /// The longest wait in a queue. Default: until the deadline is near, but 11 s while the node is
    /// down or overloaded.
    #[must_use]
    pub fn max_wait(mut self, wait: Duration) -> Self {
        self.settings.limit.max_wait = Some(wait);
        self
    }

    /// The most calls in one queue. Further ones are refused at once. Default: 10,000.
    #[must_use]
    pub fn max_waiting(mut self, calls: usize) -> Self {
        self.settings.limit.max_waiting = calls;
        self
    }

    /// Adds `breaker` as a waiting breaker, whose callers then wait by this layer's
    /// [`max_wait`](Self::max_wait) and [`max_waiting`](Self::max_waiting). Its settings for recovery
    /// do not apply.
    #[must_use]
    pub fn waiting_breaker(mut self, breaker: CircuitBreakerLayer<P>) -> Self {
        self.breaker = Some(breaker.waiting());
        self
    }

    /// Sends this layer's events to `events`.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.events = events;
        self
    }

    /// The state of each node that has a limit, or is being watched for one.
    pub fn limits(&self) -> Vec<LimitStatus> {
        LimitStatus::all(self.events.service(), &self.nodes)
    }

    /// This layer, for a service that is not `Send`.
    pub fn local(self) -> LocalLayer<Self> {
        LocalLayer(self)
    }
}

impl<P: Clone> HasEngine for LimitLayer<P> {
    type Protocol = P;

    fn engine(&self) -> Engine<P> {
        let plan = Plan {
            breakers: self.breaker.as_ref().map(CircuitBreakerLayer::chain),
            ..Plan::new(
                self.settings.clone(),
                self.nodes.clone(),
                self.events.or_named(),
            )
        };
        Engine::new(
            Role::Limit,
            self.protocol.clone(),
            CurrentPlans::fixed(plan),
            false,
        )
    }
}

impl<S: IsClone, P: Clone> Layer<S> for LimitLayer<P> {
    type Service = Limit<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        let engine = self.engine();
        Limit { inner, engine }
    }
}
