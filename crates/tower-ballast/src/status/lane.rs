//! Each thread's own count of the successes at one endpoint.
//!
//! Most successes only add to that count, with no lock, clock or allocation. A sample of them is timed
//! and goes to the shared [`Books`](super::books::Books): the first 64 of each second, and then ever fewer.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use foldhash::fast::FixedState;
use indexmap::IndexMap;
use tokio::time::Instant;

use crate::node::NodeId;

/// A thread with more lanes than this starts afresh. The books keep their counts.
const MAX_LANES: usize = 4096;
const ROUND: Duration = Duration::from_secs(1);
/// After this many samples in a round, a quarter as many calls are timed.
const SAMPLES_PER_STRIDE: u32 = 64;
const MAX_SHIFT: u32 = 16;

/// A recorder's id and a node. `None` stands for all the nodes that have no row of their own.
pub(super) type Key = (u64, Option<NodeId>);

thread_local! {
    static LANES: RefCell<IndexMap<Key, Lane, FixedState>> =
        const { RefCell::new(IndexMap::with_hasher(FixedState::with_seed(0))) };
}

pub(super) struct Lane {
    /// The successes that were not timed. Only this thread writes it.
    pub(super) untimed: Arc<AtomicU64>,
    /// The value of `untimed` at which the next success is timed.
    next_sample: u64,
    /// How many calls that sample will stand for.
    stride: u32,
    samples: u32,
    round_ends: Instant,
}

/// Counts a success whose attempt was `sent` then, unless it is one to time.
#[inline]
pub(super) fn count(key: Key, sent: Instant) -> bool {
    let counted = LANES.try_with(|lanes| {
        let lanes = lanes.borrow();
        // A thread's calls mostly go where its last sample went, and then need no hashing.
        let lane = match lanes.last()? {
            (last, lane) if *last == key => lane,
            _ => lanes.get(&key)?,
        };
        let count = lane.untimed.load(Ordering::Relaxed);
        (count < lane.next_sample && sent < lane.round_ends)
            .then(|| lane.untimed.store(count + 1, Ordering::Relaxed))
    });
    matches!(counted, Ok(Some(())))
}

pub(super) fn take(key: Key) -> Option<Lane> {
    LANES
        .try_with(|lanes| lanes.borrow_mut().swap_remove(&key))
        .ok()?
}

impl Lane {
    /// How many calls a success that is timed now stands for.
    pub(super) fn weight(&self) -> u32 {
        match self.untimed.load(Ordering::Relaxed) >= self.next_sample {
            true => self.stride,
            false => 1,
        }
    }
}

/// Gives this thread the lane that follows `last`, after a sample.
pub(super) fn renew(key: Key, last: Option<Lane>, untimed: Arc<AtomicU64>, now: Instant) {
    let (samples, round_ends) = match last.filter(|last| now < last.round_ends) {
        Some(last) => (last.samples.saturating_add(1), last.round_ends),
        None => (1, now + ROUND),
    };
    // Odd, so that calls which take turns are all sampled.
    let stride = (1 << (samples / SAMPLES_PER_STRIDE * 2).min(MAX_SHIFT)) | 1;
    let lane = Lane {
        next_sample: untimed.load(Ordering::Relaxed) + u64::from(stride) - 1,
        untimed,
        stride,
        samples,
        round_ends,
    };
    let _ = LANES.try_with(|lanes| {
        let mut lanes = lanes.borrow_mut();
        if lanes.len() >= MAX_LANES {
            lanes.clear();
        }
        lanes.insert(key, lane);
    });
}
