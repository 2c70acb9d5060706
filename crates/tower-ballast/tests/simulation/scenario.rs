//! What a seed decides before the first call: the stacks, their settings and the faults.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

/// The calls that the outermost caller makes under one seed.
pub(crate) const CALLS: u64 = 500;
pub(crate) const NODES: [&str; 2] = ["a", "b"];
pub(crate) const SUBJECTS: [&str; 3] = ["s0", "s1", "s2"];

/// A length of time, or the time since the start, in milliseconds.
pub(crate) type Millis = u64;

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    pub(crate) seed: u64,
    pub(crate) over_http: bool,
    /// Clients, outermost first. Each but the last calls a server whose handler uses the next.
    pub(crate) hops: Vec<Hop>,
    /// The longest gap between two calls.
    pub(crate) gap: Millis,
    /// The share of calls that carry a key.
    pub(crate) keyed_share: f64,
    /// The share of attempts that fail at the backend, in each of a cycle of phases.
    pub(crate) fault_rates: [f64; 5],
    /// The share of questions that the store, the ledger and the consent records fail.
    pub(crate) service_fault_rate: f64,
}

#[derive(Clone, Debug)]
pub(crate) struct Hop {
    pub(crate) by_hand: bool,
    /// Outermost first. For a policy, the order in which it is documented to assemble them.
    pub(crate) layers: Vec<Layer>,
    /// Reloads switch between the two. Layers built by hand have two that are the same.
    pub(crate) versions: [Settings; 2],
    /// The concurrency limit below the stack.
    pub(crate) permits: usize,
    pub(crate) wait_for_ready: bool,
    pub(crate) pause_on_throttle: bool,
    pub(crate) warmup: bool,
    pub(crate) audit_all: bool,
    /// The server that this client calls has `[idempotency]`.
    pub(crate) server_keeps_keys: bool,
    /// The outermost retry layer is told that something below it honors keys.
    pub(crate) honors_key: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layer {
    Total,
    Admission,
    Keys,
    Retry,
    Governance,
    Breaker,
    Attempt,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) max_attempts: u32,
    pub(crate) base_delay: Millis,
    pub(crate) ratio: f64,
    pub(crate) per_second: f64,
    pub(crate) burst: u32,
    pub(crate) attempt: Millis,
    pub(crate) total: Millis,
    pub(crate) failure_threshold: u32,
    pub(crate) recovery: Millis,
    pub(crate) probes: u32,
}

impl Settings {
    pub(crate) const MAX_DELAY: Millis = 400;
    pub(crate) const MAX_HINT: Millis = 1_500;
    pub(crate) const SLOW_AFTER: Millis = 100;
    pub(crate) const WARMUP: Millis = 3_000;
    pub(crate) const GOVERNANCE_TIMEOUT: Millis = 200;

    fn new(rng: &mut SmallRng) -> Self {
        let attempt = pick(rng, &[15, 60, 300]);
        Self {
            max_attempts: rng.random_range(1..=5),
            base_delay: pick(rng, &[2, 20, 150]),
            ratio: pick(rng, &[0.0, 0.1, 0.5]),
            per_second: pick(rng, &[0.0, 1.0, 10.0]),
            burst: pick(rng, &[0, 20, 200]),
            attempt,
            total: attempt * pick(rng, &[1, 4, 20, 20]),
            failure_threshold: pick(rng, &[2, 8, 100]),
            recovery: pick(rng, &[30, 200, 1_000]),
            probes: rng.random_range(1..=3),
        }
    }
}

impl Scenario {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let over_http = rng.random_bool(0.2);
        let depth = if over_http {
            pick(rng, &[1, 1, 2, 3])
        } else {
            1
        };
        Self {
            seed,
            over_http,
            hops: (1..=depth).map(|hop| Hop::new(rng, hop < depth)).collect(),
            gap: pick(rng, &[4, 30, 120]),
            keyed_share: pick(rng, &[0.05, 0.3]),
            fault_rates: [(); 5].map(|()| pick(rng, &[0.0, 0.1, 0.4, 1.0])),
            service_fault_rate: pick(rng, &[0.0, 0.0, 0.05]),
        }
    }
}

impl Hop {
    fn new(rng: &mut SmallRng, calls_server: bool) -> Self {
        // Servers are called by policy, since a stack built by hand need not pass its deadline on.
        let by_hand = !calls_server && rng.random_bool(0.6);
        let first = Settings::new(rng);
        let server_keeps_keys = calls_server && rng.random();
        let mut hop = Self {
            by_hand,
            layers: if by_hand {
                any_order(rng)
            } else {
                policy_order(rng)
            },
            versions: [first, if by_hand { first } else { Settings::new(rng) }],
            permits: pick(rng, &[2, 8, 1_000]),
            wait_for_ready: rng.random_bool(0.3),
            pause_on_throttle: rng.random_bool(0.2),
            warmup: rng.random_bool(0.2),
            audit_all: rng.random_bool(0.3),
            server_keeps_keys,
            honors_key: false,
        };
        hop.honors_key =
            (server_keeps_keys || hop.has_in_order(&[Layer::Retry, Layer::Keys])) && rng.random();
        hop
    }

    /// Whether the stack has these layers, each somewhere above the next.
    pub(crate) fn has_in_order(&self, wanted: &[Layer]) -> bool {
        let mut layers = self.layers.iter();
        wanted
            .iter()
            .all(|wanted| layers.any(|layer| layer == wanted))
    }

    pub(crate) fn has(&self, layer: Layer) -> bool {
        self.layers.contains(&layer)
    }

    pub(crate) fn has_timeout(&self) -> bool {
        self.has(Layer::Total) || self.has(Layer::Attempt)
    }

    pub(crate) fn has_timeout_above(&self, layer: Layer) -> bool {
        self.has_in_order(&[Layer::Total, layer]) || self.has_in_order(&[Layer::Attempt, layer])
    }

    /// The limit on a whole call, if a timeout stands above every layer that can wait.
    pub(crate) fn outer_limit(&self, version: usize) -> Option<Millis> {
        match self.layers.iter().find(|layer| **layer != Layer::Breaker)? {
            Layer::Total => Some(self.versions[version].total),
            Layer::Attempt => Some(self.versions[version].attempt),
            _ => None,
        }
    }

    /// The larger of a setting's two values.
    pub(crate) fn most<T: PartialOrd>(&self, setting: fn(&Settings) -> T) -> T {
        let [first, second] = self.versions.each_ref().map(setting);
        if first > second { first } else { second }
    }
}

fn policy_order(rng: &mut SmallRng) -> Vec<Layer> {
    use Layer::*;
    let (governed, keyed) = (rng.random_bool(0.4), rng.random_bool(0.6));
    let mut layers = vec![Total, Admission, Keys, Retry, Governance, Breaker, Attempt];
    layers.retain(|layer| match layer {
        Admission | Governance => governed,
        Keys => keyed,
        _ => true,
    });
    layers
}

/// Any of the layers in any order, at times with two that retry.
fn any_order(rng: &mut SmallRng) -> Vec<Layer> {
    use Layer::*;
    let odds = [
        (Total, 0.6),
        (Attempt, 0.7),
        (Keys, 0.6),
        (Governance, 0.4),
        (Breaker, 0.7),
        (Retry, 0.3),
    ];
    let chosen = odds.into_iter().filter(|(_, odds)| rng.random_bool(*odds));
    let mut layers: Vec<_> = chosen.map(|(layer, _)| layer).chain([Retry]).collect();
    layers.shuffle(rng);
    if let Some(twin) = layers.iter().position(|layer| *layer == Governance)
        && rng.random()
    {
        layers.insert(rng.random_range(0..=twin), Admission);
    }
    layers
}

pub(crate) fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    choices[rng.random_range(0..choices.len())]
}
