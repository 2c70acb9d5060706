//! What a seed decides before the first call.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::scenario::{Millis, pick};

pub(super) const REPLICAS: [&str; 4] = ["a", "b", "c", "d"];
pub(super) const FALLBACKS: [&str; 2] = ["far", "farther"];
pub(super) const ATTEMPT: Millis = 500;
pub(super) const HEDGE_AFTER: Millis = 60;
pub(super) const TOTAL: Millis = 4_000;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(super) seed: u64,
    pub(super) is_server: bool,
    pub(super) is_adaptive: bool,
    /// Otherwise no node ever fails.
    pub(super) has_faults: bool,
    pub(super) max_concurrency: Option<usize>,
    /// The time between two attempts at the stated rate.
    pub(super) rate_gap: Option<Millis>,
    pub(super) max_wait: Option<Millis>,
    pub(super) max_waiting: usize,
    pub(super) has_replicas: bool,
    pub(super) fallbacks: usize,
    pub(super) hedges: bool,
    pub(super) honors_key: bool,
    pub(super) claims_keys: bool,
    /// Reading a queue also wakes it, which could hide a wake-up that was lost.
    pub(super) reads_queues: bool,
    pub(super) max_attempts: u32,
    pub(super) never_retries_resets: bool,
    /// In place of none, where the policy is not adaptive.
    pub(super) has_timed_breaker: bool,
    /// The reload says that nothing is safe to repeat.
    pub(super) reload_forbids_repeats: bool,
    /// A retry layer that gives its requests a key stands around the stack, as an earlier hop would.
    pub(super) has_outer_retry: bool,
}

impl Plan {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let is_server = rng.random_bool(0.2);
        let plan = Self {
            seed,
            is_server,
            is_adaptive: rng.random_bool(0.6),
            has_faults: rng.random_bool(0.85),
            max_concurrency: pick(rng, &[None, Some(1), Some(3), Some(8)]),
            rate_gap: pick(rng, &[None, None, Some(20), Some(100)]),
            max_wait: pick(rng, &[None, None, Some(0), Some(300), Some(60_000)]),
            max_waiting: pick(rng, &[2, 8, 10_000]),
            has_replicas: !is_server && rng.random_bool(0.5),
            fallbacks: if is_server {
                0
            } else {
                pick(rng, &[0, 0, 1, 2])
            },
            hedges: rng.random_bool(0.4),
            honors_key: rng.random_bool(0.3),
            claims_keys: rng.random_bool(0.25),
            reads_queues: rng.random_bool(0.5),
            max_attempts: pick(rng, &[1, 2, 5, 5]),
            never_retries_resets: rng.random_bool(0.3),
            has_timed_breaker: rng.random_bool(0.5),
            reload_forbids_repeats: rng.random_bool(0.3),
            has_outer_retry: !is_server && rng.random_bool(0.3),
        };
        match plan.hedges && !plan.has_faults {
            // So that some seeds have nothing to stand in a hedge's way.
            true => Self {
                max_concurrency: None,
                rate_gap: None,
                ..plan
            },
            false => plan,
        }
    }

    pub(super) fn is_routed(&self) -> bool {
        self.has_replicas || self.fallbacks > 0
    }

    /// Version 1 replaces version 0 halfway through the calls.
    pub(super) fn policy(&self, version: usize) -> String {
        let stated = [
            self.max_concurrency
                .map(|n| format!("limit.max_concurrency = {n}")),
            self.rate_gap
                .map(|gap| format!("limit.max_rate = '1/{gap}ms'")),
            self.max_wait
                .map(|wait| format!("limit.max_wait = '{wait}ms'")),
            self.hedges
                .then(|| format!("hedge.after = '{HEDGE_AFTER}ms'")),
            self.never_retries_resets
                .then(|| "retry.never_retry = ['ConnectionResetError']".to_owned()),
            (self.reload_forbids_repeats && version == 1).then(|| "repeat = 'never'".to_owned()),
            self.claims_keys
                .then(|| "idempotency.scope = 'none'".to_owned()),
        ];
        let group =
            |node| format!("{{ urls = ['http://{node}'], headers.authorization = '{node}' }}");
        let is_adaptive = self.is_adaptive;
        format!(
            "adaptive = {is_adaptive}
             breaker = {{ enabled = {}, failure_threshold = 3 }}
             retry.max_attempts = {}
             retry.base_delay = '{}ms'
             retry.upstream_honors_key = {}
             timeout = {{ attempt = '{ATTEMPT}ms', total = '{TOTAL}ms' }}
             fallback = [{}]
             limit.max_waiting = {}
             {}",
            is_adaptive || self.has_timed_breaker,
            self.max_attempts,
            50 + version,
            self.honors_key,
            FALLBACKS.map(group)[..self.fallbacks].join(", "),
            self.max_waiting,
            Vec::from_iter(stated.into_iter().flatten()).join("\n"),
        )
    }
}
