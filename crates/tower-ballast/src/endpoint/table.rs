//! The nodes that have a record. A call to any other reads one word and writes nothing.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::time::Instant;

use super::{Budget, Endpoint};
use crate::sync::{AtomicU64, Mutex, Ordering, RwLock, lock};

/// Further nodes share one budget, and are never paused.
const MAX_NODES: usize = 100_000;
/// How often nodes that have recovered lose their records.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A node's name, hashed so that a call can keep it without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(u64);

impl NodeId {
    fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Debug)]
pub(crate) struct Endpoints {
    hasher: foldhash::quality::RandomState,
    /// The [bit](NodeId::bit) of each listed node.
    listed_bits: AtomicU64,
    listed: RwLock<Listed>,
    rng: Mutex<SmallRng>,
}

#[derive(Debug, Default)]
struct Listed {
    nodes: HashMap<NodeId, Arc<Endpoint>, foldhash::fast::RandomState>,
    overflow: Option<Arc<Endpoint>>,
    swept: Option<Instant>,
}

impl Listed {
    fn is_due(&self, now: Instant) -> bool {
        self.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL)
    }
}

impl Endpoints {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        let (hasher, listed_bits, listed) = Default::default();
        Self {
            hasher,
            listed_bits,
            listed,
            rng: Mutex::new(SmallRng::seed_from_u64(seed.unwrap_or_else(rand::random))),
        }
    }

    #[inline]
    pub(crate) fn id(&self, node: &str) -> NodeId {
        NodeId(if node.is_empty() {
            0
        } else {
            self.hasher.hash_one(node)
        })
    }

    /// Adds what a new call earns to its node's budget, and says whether the node may hold it back.
    #[inline]
    pub(crate) fn note_call(
        &self,
        id: NodeId,
        budget: &Budget,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        if self.listed_bits.load(Ordering::Acquire) & id.bit() == 0 {
            return false;
        }
        std::hint::cold_path();
        self.find(id, budget, now()).is_some_and(|node| {
            node.bucket.deposit(budget.ratio);
            node.may_be_paused()
        })
    }

    /// A node's record, if it has one.
    pub(crate) fn find(&self, id: NodeId, budget: &Budget, now: Instant) -> Option<Arc<Endpoint>> {
        let listed = self.listed.read().unwrap_or_else(PoisonError::into_inner);
        let (found, is_due) = (listed.nodes.get(&id).cloned(), listed.is_due(now));
        drop(listed);
        if !is_due {
            return found;
        }
        drop(found);
        let mut listed = self.listed.write().unwrap_or_else(PoisonError::into_inner);
        if listed.is_due(now) {
            listed.swept = Some(now);
            let in_use = |node: &Arc<Endpoint>| Arc::strong_count(node) > 1;
            listed
                .nodes
                .retain(|_, node| in_use(node) || !node.is_as_good_as_new(*budget, now));
            let bits = listed.nodes.keys().fold(0, |bits, id| bits | id.bit());
            self.listed_bits.store(bits, Ordering::Release);
        }
        listed.nodes.get(&id).cloned()
    }

    /// A node's record, made if need be.
    pub(crate) fn list(&self, id: NodeId, budget: &Budget, now: Instant) -> Arc<Endpoint> {
        self.find(id, budget, now).unwrap_or_else(|| {
            let new = || Arc::new(Endpoint::new(now));
            let mut listed = self.listed.write().unwrap_or_else(PoisonError::into_inner);
            self.listed_bits.fetch_or(id.bit(), Ordering::Release);
            if listed.nodes.len() < MAX_NODES {
                listed.nodes.entry(id).or_insert_with(new).clone()
            } else {
                listed.overflow.get_or_insert_with(new).clone()
            }
        })
    }

    /// One generator serves all clones of a layer, so that they never move in step.
    pub(crate) fn draw<R>(&self, f: impl FnOnce(&mut SmallRng) -> R) -> R {
        f(&mut lock(&self.rng))
    }
}
