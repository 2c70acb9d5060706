//! The nodes that have a record of some kind. A call to any other reads one word and writes nothing.

use std::collections::HashMap;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::sync::{AtomicU64, HashState, Ordering, RwLock};

/// Further nodes share one record.
const MAX_NODES: usize = 100_000;
/// How often nodes that have recovered lose their records.
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);

/// A node's name, hashed so that a call can keep it without allocating.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(pub(super) u64);

impl NodeId {
    pub(super) fn bit(self) -> u64 {
        1 << (self.0 % 64)
    }
}

#[derive(Debug)]
pub(super) struct Table<T> {
    /// The [bit](NodeId::bit) of each listed node.
    listed_bits: AtomicU64,
    listed: RwLock<Listed<T>>,
}

#[derive(Debug)]
struct Listed<T> {
    nodes: HashMap<NodeId, Arc<T>, HashState>,
    overflow: Option<Arc<T>>,
    swept: Option<Instant>,
}

impl<T> Listed<T> {
    fn is_due(&self, now: Instant) -> bool {
        self.swept.is_none_or(|swept| now >= swept + SWEEP_INTERVAL)
    }
}

impl<T> Table<T> {
    pub(super) fn new() -> Self {
        let (listed_bits, nodes, overflow, swept) = Default::default();
        Self {
            listed_bits,
            listed: RwLock::new(Listed {
                nodes,
                overflow,
                swept,
            }),
        }
    }

    #[inline]
    pub(super) fn may_have(&self, id: NodeId) -> bool {
        self.listed_bits.load(Ordering::Acquire) & id.bit() != 0
    }

    /// A node's record, if it has one. Now and then, those that are as good as new are forgotten.
    pub(super) fn find(
        &self,
        id: NodeId,
        now: Instant,
        is_as_new: impl Fn(&T) -> bool,
    ) -> Option<Arc<T>> {
        let listed = self.listed.read().unwrap_or_else(PoisonError::into_inner);
        if !listed.is_due(now) {
            return listed.nodes.get(&id).cloned();
        }
        drop(listed);
        let mut listed = self.listed.write().unwrap_or_else(PoisonError::into_inner);
        if listed.is_due(now) {
            listed.swept = Some(now);
            listed
                .nodes
                .retain(|_, node| Arc::strong_count(node) > 1 || !is_as_new(node));
            let bits = listed.nodes.keys().fold(0, |bits, id| bits | id.bit());
            self.listed_bits.store(bits, Ordering::Release);
        }
        listed.nodes.get(&id).cloned()
    }

    /// A node's record, made if need be.
    pub(super) fn add(&self, id: NodeId, new: impl FnOnce() -> T) -> Arc<T> {
        let mut listed = self.listed.write().unwrap_or_else(PoisonError::into_inner);
        self.listed_bits.fetch_or(id.bit(), Ordering::Release);
        let new = || Arc::new(new());
        if listed.nodes.len() < MAX_NODES {
            listed.nodes.entry(id).or_insert_with(new).clone()
        } else {
            listed.overflow.get_or_insert_with(new).clone()
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<T>> {
        let listed = self.listed.read().unwrap_or_else(PoisonError::into_inner);
        listed.nodes.values().cloned().collect()
    }
}
