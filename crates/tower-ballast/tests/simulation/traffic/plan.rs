//! What a seed decides before the first call.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::scenario::{Millis, pick};

pub(super) const REPLICAS: [&str; 4] = ["a", "b", "c", "d"];
pub(super) const FALLBACKS: [&str; 2] = ["far", "farther"];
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
}

impl Plan {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let is_server = rng.random_bool(0.2);
        Self {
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
        }
    }

    /// Its `version`s differ only in a setting that no promise depends on.
    pub(super) fn policy(&self, version: usize) -> String {
        let stated = [
            self.max_concurrency
                .map(|n| format!("limit.max_concurrency = {n}")),
            self.rate_gap
                .map(|gap| format!("limit.max_rate = '1/{gap}ms'")),
            self.max_wait
                .map(|wait| format!("limit.max_wait = '{wait}ms'")),
            self.hedges.then(|| "hedge.after = '60ms'".to_owned()),
            self.claims_keys
                .then(|| "idempotency.scope = 'none'".to_owned()),
        ];
        let group =
            |node| format!("{{ urls = ['http://{node}'], headers.authorization = '{node}' }}");
        let is_adaptive = self.is_adaptive;
        format!(
            "adaptive = {is_adaptive}
             breaker = {{ enabled = {is_adaptive}, failure_threshold = 3 }}
             retry = {{ base_delay = '{}ms', upstream_honors_key = {} }}
             timeout = {{ attempt = '500ms', total = '{TOTAL}ms' }}
             fallback = [{}]
             limit.max_waiting = {}
             {}",
            50 + version,
            self.honors_key,
            FALLBACKS.map(group)[..self.fallbacks].join(", "),
            self.max_waiting,
            Vec::from_iter(stated.into_iter().flatten()).join("\n"),
        )
    }
}
