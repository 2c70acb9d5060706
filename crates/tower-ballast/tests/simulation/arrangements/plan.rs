//! What a seed decides: the parts, their order, and the backend.

use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::scenario::pick;

pub(super) const MAX_ATTEMPTS: u32 = 3;
pub(super) const FAILURE_THRESHOLD: u32 = 5;

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(super) seed: u64,
    pub(super) over_http: bool,
    pub(super) backend: Backend,
    /// Outermost first. At least one is ours.
    pub(super) parts: Vec<Part>,
    pub(super) wait_for_ready: bool,
    /// Whether boxes, and middleware that does no work, are vouched for.
    vouches: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Backend {
    /// Refuses, throttles, crashes, resets, hangs and cuts bodies at random.
    Erratic,
    Hangs,
    /// Answers 200, and then cuts the body or stalls in it.
    FailsLate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Part {
    Retry,
    Timeout,
    Breaker,
    Stack,
    /// Takes time in `call`, and lets other tasks run after its inner result.
    Yield,
    /// On an error, does the work elsewhere.
    Fallback,
    /// Sends two requests for one.
    FanOut,
    Spawn,
    Buffer,
    /// Middleware that does work of its own before it awaits its inner result.
    WorkFirst,
    /// A handler that does work, and readies and calls what is below as its own client.
    Handler,
}

use Part::*;

impl Part {
    pub(super) fn is_ours(self) -> bool {
        matches!(self, Retry | Timeout | Breaker | Stack)
    }
}

impl Plan {
    pub(crate) fn new(seed: u64) -> Self {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let backend = match seed % 8 {
            0 => Backend::Hangs,
            1 => Backend::FailsLate,
            _ => Backend::Erratic,
        };
        Self {
            seed,
            over_http: backend == Backend::FailsLate || rng.random_bool(0.2),
            backend,
            parts: match backend {
                Backend::Erratic => any_parts(rng),
                _ => guarded_parts(rng),
            },
            wait_for_ready: rng.random(),
            vouches: rng.random(),
        }
    }

    /// Whether each of our layers is promised to know what those below it did.
    pub(super) fn is_in_sight(&self) -> bool {
        let first = self.parts.iter().position(|part| part.is_ours()).unwrap();
        let last = self.parts.iter().rposition(|part| part.is_ours()).unwrap();
        // The parts are boxed, and a box that nobody vouches for ends the call.
        let is_clear = |part: &Part| matches!(part, Retry | Timeout | Breaker | Yield);
        self.vouches && self.parts[first..last].iter().all(is_clear)
    }

    /// Whether the user vouches for what lies between the layer at `place` and the next of ours.
    pub(super) fn is_vouched_below(&self, place: usize) -> bool {
        let mut between = self.parts[place + 1..]
            .iter()
            .take_while(|part| !part.is_ours());
        self.vouches && between.all(|part| *part == Yield)
    }
}

fn any_parts(rng: &mut SmallRng) -> Vec<Part> {
    const FOREIGN: [Part; 9] = [
        Yield, Yield, Fallback, Fallback, FanOut, Spawn, Buffer, WorkFirst, Handler,
    ];
    let mut parts = Vec::new();
    for place in 0..rng.random_range(2..=3) {
        let counts: &[usize] = if place == 0 {
            &[0, 0, 1]
        } else {
            &[0, 1, 1, 1, 2]
        };
        for _ in 0..pick(rng, counts) {
            parts.push(pick(rng, &FOREIGN));
        }
        parts.push(pick(rng, &[Retry, Retry, Retry, Timeout, Breaker, Stack]));
    }
    parts.extend(rng.random_bool(0.2).then(|| pick(rng, &FOREIGN)));
    parts
}

/// One breaker and one time limit, with nothing between them and the backend that hides a failure.
fn guarded_parts(rng: &mut SmallRng) -> Vec<Part> {
    let mut parts = match rng.random_range(0..4) {
        0 => vec![Stack],
        1 => vec![Timeout, Breaker],
        _ => vec![Timeout, Retry, Breaker],
    };
    parts.extend(rng.random_bool(0.5).then_some(Yield));
    // As listed, the breaker learns of a timeout only by being dropped.
    if rng.random_bool(0.7) {
        parts.shuffle(rng);
    }
    for place in [parts.len(), 0] {
        if rng.random_bool(0.3) {
            parts.insert(place, pick(rng, &[Spawn, Buffer]));
        }
    }
    parts
}
