use std::sync::Arc;
use std::time::Duration;

use tower::Layer;

use super::{Breaker, BreakerSettings, Chain, CircuitBreaker, KeyPart, Table};
use crate::bounds::IsClone;
use crate::policy::{OnOpen, Settings};
use crate::telemetry::Events;

/// Stops calling a backend that keeps failing. See the [module](crate::breaker).
///
/// With no settings it is a *waiting* breaker: it holds its callers for up to 11 s, and probes often.
/// Any setting for recovery, such as [`recovery_timeout`](Self::recovery_timeout), makes it a *timed*
/// breaker, which refuses every call for a fixed time.
///
/// A count of zero is taken as one.
#[derive(Clone, Debug)]
pub struct CircuitBreakerLayer<P> {
    protocol: P,
    settings: BreakerSettings,
    /// As stated. Its default depends on whether the breaker waits.
    failure_threshold: Option<u32>,
    is_timed: bool,
    table: Arc<Table>,
    events: Events,
}

impl<P> CircuitBreakerLayer<P> {
    /// A breaker for each node that `protocol` names, with the defaults given below.
    pub fn new(protocol: P) -> Self {
        Self {
            protocol,
            settings: BreakerSettings::timed(),
            failure_threshold: None,
            is_timed: false,
            table: Arc::default(),
            events: Events::default(),
        }
    }

    /// The names that tell breakers apart. With none there is one breaker. Default: the node.
    #[must_use]
    pub fn key(mut self, parts: impl IntoIterator<Item = KeyPart>) -> Self {
        self.settings.key = parts.into_iter().collect();
        self
    }

    /// Opens after this many failures in a row, which for a waiting breaker must span a second or
    /// number 100.
    /// Default: 20, or 5 for a timed breaker.
    #[must_use]
    pub fn failure_threshold(mut self, failures: u32) -> Self {
        self.failure_threshold = Some(failures.max(1));
        self
    }

    /// Also opens when this share of the last `window` calls has failed. A share above 1 is taken
    /// as 1, and one that is not above 0 as unset. Default: unset.
    #[must_use]
    pub fn failure_rate(mut self, share: f64, window: u32) -> Self {
        self.settings.window = window.max(1);
        self.settings.failure_rate = (share > 0.0).then_some(share.min(1.0));
        self
    }

    /// Makes a timed breaker, which refuses calls for this long before it lets probes through. With
    /// only the other settings for recovery, it is 300 s.
    #[must_use]
    pub fn recovery_timeout(mut self, wait: Duration) -> Self {
        self.settings.recovery_timeout = wait;
        self.is_timed = true;
        self
    }

    /// Lengthens each wait of a timed breaker by a random part of this share of it, so that nodes which
    /// died together do not probe together. It is kept between 0 and 1. Default: 0.
    #[must_use]
    pub fn recovery_jitter(mut self, share: f64) -> Self {
        self.settings.recovery_jitter = if share > 0.0 { share.min(1.0) } else { 0.0 };
        self.is_timed = true;
        self
    }

    /// How many probes of a timed breaker may run at once. Default: 3.
    ///
    /// A probe that hangs gives up its slot after the recovery timeout, or after twice
    /// [`slow_after`](Self::slow_after) if that is longer.
    #[must_use]
    pub fn half_open_max_calls(mut self, probes: u32) -> Self {
        self.settings.half_open_max_calls = probes.max(1);
        self.is_timed = true;
        self
    }

    /// Closes a timed breaker after this many probes have succeeded. Default: 2.
    #[must_use]
    pub fn success_threshold(mut self, successes: u32) -> Self {
        self.settings.success_threshold = successes.max(1);
        self.is_timed = true;
        self
    }

    /// How long a call must have run for the caller's giving up on it to count as a failure. Set it
    /// above the time of a healthy call. Default: 5 s.
    #[must_use]
    pub fn slow_after(mut self, time: Duration) -> Self {
        self.settings.slow_after = time;
        self
    }

    /// How many breakers are kept. Healthy ones are forgotten first and open ones never; a new key
    /// that finds no room goes unguarded. Default: 10,000.
    #[must_use]
    pub fn max_keys(mut self, keys: usize) -> Self {
        self.settings.max_keys = keys.max(1);
        self
    }

    /// Sends this layer's events to `events`.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.events = events;
        self
    }

    /// This layer's breakers, to inspect and force, or to guard code that is not a `Service`.
    pub fn breaker(&self) -> Breaker {
        Breaker::of(self.chain())
    }

    /// The same breakers, for [`LimitLayer::waiting_breaker`](crate::LimitLayer::waiting_breaker).
    pub(crate) fn waiting(mut self) -> Self {
        self.is_timed = false;
        self
    }

    pub(crate) fn chain(&self) -> Arc<Chain> {
        let mut settings = self.settings.clone();
        if !self.is_timed {
            settings.on_open = OnOpen::Wait;
            settings.failure_threshold = Settings::default().breaker.failure_threshold;
        }
        settings.failure_threshold = self.failure_threshold.unwrap_or(settings.failure_threshold);
        Arc::new(Chain::new(
            settings,
            self.table.clone(),
            self.events.or_named(),
        ))
    }
}

impl<S: IsClone, P: Clone> Layer<S> for CircuitBreakerLayer<P> {
    type Service = CircuitBreaker<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        CircuitBreaker {
            inner,
            protocol: self.protocol.clone(),
            chain: self.chain(),
        }
    }
}
