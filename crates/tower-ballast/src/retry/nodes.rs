//! What the calls of one layer share about each node.
//!
//! Only nodes in trouble are listed: those with budget spent, or a hold. While there are none, a call
//! reads one flag and writes nothing.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::time::Instant;

use super::budget::Bucket;
use super::hold::Hold;
use super::{Budget, backoff};
use crate::sync::{AtomicBool, Mutex, Ordering, lock};

/// Further nodes in trouble share one budget, and are never held.
const MAX_NODES: usize = 100_000;
/// How often nodes that have recovered are dropped from the list.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A node's name, hashed so that a call can keep it without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct NodeId(u64);

#[derive(Debug)]
pub(super) struct Node {
    pub(super) bucket: Bucket,
    pub(super) hold: Hold,
}

#[derive(Debug)]
pub(crate) struct Nodes {
    hasher: foldhash::quality::RandomState,
    any_listed: AtomicBool,
    listed: Mutex<Listed>,
    rng: Mutex<SmallRng>,
}

#[derive(Debug, Default)]
struct Listed {
    nodes: HashMap<NodeId, Node, foldhash::fast::RandomState>,
    overflow: Option<Node>,
    swept: Option<Instant>,
}

impl Default for Nodes {
    fn default() -> Self {
        Self::seeded(rand::random())
    }
}

impl Nodes {
    pub(crate) fn seeded(seed: u64) -> Self {
        let (hasher, any_listed, listed) = Default::default();
        Self {
            hasher,
            any_listed,
            listed,
            rng: Mutex::new(SmallRng::seed_from_u64(seed)),
        }
    }

    #[inline]
    pub(super) fn id(&self, node: &str) -> NodeId {
        NodeId(if node.is_empty() {
            0
        } else {
            self.hasher.hash_one(node)
        })
    }

    #[inline]
    pub(super) fn any_in_trouble(&self) -> bool {
        self.any_listed.load(Ordering::Acquire)
    }

    /// Adds what a new call earns to its node's budget, and says whether the node may hold it back.
    #[inline]
    pub(super) fn note_call(&self, id: NodeId, budget: &Budget) -> bool {
        self.any_in_trouble() && self.note_call_in_trouble(id, *budget)
    }

    #[cold]
    fn note_call_in_trouble(&self, id: NodeId, budget: Budget) -> bool {
        let now = Instant::now();
        let earn = |node: &mut Node| {
            node.bucket.deposit(budget.ratio);
            !node.hold.is_empty(now)
        };
        self.if_listed(id, budget, now, earn).unwrap_or(false)
    }

    /// Runs `f` on a node if it is listed.
    pub(super) fn if_listed<R>(
        &self,
        id: NodeId,
        budget: Budget,
        now: Instant,
        f: impl FnOnce(&mut Node) -> R,
    ) -> Option<R> {
        let mut listed = lock(&self.listed);
        if listed.sweep(budget, now) {
            self.any_listed.store(false, Ordering::Release);
        }
        listed.nodes.get_mut(&id).map(f)
    }

    /// Lists a node, and runs `f` on it.
    pub(super) fn list<R>(&self, id: NodeId, now: Instant, f: impl FnOnce(&mut Node) -> R) -> R {
        let new = || Node {
            bucket: Bucket::full(now),
            hold: Hold::default(),
        };
        let mut listed = lock(&self.listed);
        self.any_listed.store(true, Ordering::Release);
        if listed.nodes.len() < MAX_NODES || listed.nodes.contains_key(&id) {
            f(listed.nodes.entry(id).or_insert_with(new))
        } else {
            f(listed.overflow.get_or_insert_with(new))
        }
    }

    /// A uniform draw from `0..=ceiling`. One generator serves all clones, so they never move in step.
    pub(super) fn jitter(&self, ceiling: Duration) -> Duration {
        backoff::jitter(&mut *lock(&self.rng), ceiling)
    }
}

impl Listed {
    /// Now and then drops the nodes that are as good as new. Says whether that left none.
    fn sweep(&mut self, budget: Budget, now: Instant) -> bool {
        if self.swept.is_some_and(|swept| now - swept < SWEEP_INTERVAL) {
            return false;
        }
        self.swept = Some(now);
        self.nodes
            .retain(|_, node| !(node.bucket.is_full(budget, now) && node.hold.is_empty(now)));
        self.nodes.is_empty()
    }
}
