//! The bounded table of a layer's breakers.

use std::fmt;
use std::hash::BuildHasher;
use std::sync::{Arc, OnceLock, PoisonError};

use indexmap::IndexMap;
use tokio::time::Instant;

use super::BreakerSettings;
use super::circuit::Circuit;
use super::open_nodes::{OpenNodes, OpenNodesEntry};
use crate::event::{BreakerKey, DEFAULT_BREAKER};
use crate::node::Watch;
use crate::protocol::Names;
use crate::sync::{HashState, RwLock, RwLockReadGuard, SetOnce};

/// How many breakers are looked at to find one to forget, which bounds the cost of a new key.
const EVICTION_SCAN: usize = 32;
/// Longer names are cut to this many bytes, which bounds the size of a key.
const MAX_NAME: usize = 512;
/// A smaller table cannot spare room for a breaker that is never forgotten.
const ROOMY: usize = 100;

pub(crate) struct Table {
    name: Arc<str>,
    /// The breaker for calls with no names, reached without a lookup.
    unnamed: OnceLock<Arc<Circuit>>,
    /// Most services call one node, so the first of the named is kept for good, and reached without a lock.
    first: SetOnce<Arc<Circuit>>,
    named: RwLock<Named>,
    hasher: HashState,
    /// For the jitter.
    seed: u64,
    pub(super) open_nodes: Arc<OpenNodes>,
    /// Whether a key that is a node alone counts among the open nodes.
    holds_nodes: bool,
    /// Tells `CircuitBreakerLayer` when to work out what kind each call is.
    pub(super) watch: Watch,
}

#[derive(Default)]
struct Named {
    /// By a hash of the names, as a node's records are, so that finding one reads no text.
    circuits: IndexMap<u64, Arc<Circuit>, foldhash::fast::RandomState>,
    /// Where the next search for a breaker to forget starts.
    hand: usize,
}

impl Default for Table {
    fn default() -> Self {
        Self::new(DEFAULT_BREAKER, rand::random(), Arc::default(), false)
    }
}

impl Table {
    pub(crate) fn new(
        name: &str,
        seed: u64,
        open_nodes: Arc<OpenNodes>,
        holds_nodes: bool,
    ) -> Self {
        Self {
            name: name.into(),
            unnamed: OnceLock::new(),
            first: SetOnce::new(),
            named: RwLock::default(),
            hasher: Default::default(),
            seed,
            open_nodes,
            holds_nodes,
            watch: Watch::default(),
        }
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The breaker for `key`. `None` when the table is full of open breakers: those are kept, and
    /// the new key goes unguarded.
    #[inline]
    pub(super) fn circuit(
        &self,
        key: Names<'_>,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Option<Arc<Circuit>> {
        self.find(key).or_else(|| self.add(key, settings, now))
    }

    /// The breaker for `key`, if it has one yet.
    #[inline]
    pub(super) fn find(&self, mut key: Names<'_>) -> Option<Arc<Circuit>> {
        if key.is_empty() {
            return self.unnamed.get().cloned();
        }
        if key.parts().iter().map(|name| name.len()).sum::<usize>() > MAX_NAME {
            std::hint::cold_path();
            key = shorten(key);
        }
        let id = self.hasher.hash_one(key);
        self.read().circuits.get(&id).cloned()
    }

    #[inline]
    pub(super) fn has_unnamed(&self) -> bool {
        self.unnamed.get().is_some()
    }

    #[inline]
    pub(super) fn first(&self) -> Option<&Arc<Circuit>> {
        self.first.get()
    }

    #[inline]
    pub(super) fn unnamed(&self) -> &Arc<Circuit> {
        self.unnamed.get_or_init(|| self.make(Names::new()))
    }

    pub(super) fn circuits(&self) -> Vec<Arc<Circuit>> {
        self.having(Names::new())
    }

    /// The breakers whose keys have each name that `names` gives.
    pub(super) fn having(&self, names: Names<'_>) -> Vec<Arc<Circuit>> {
        let has_names = |circuit: &&Arc<Circuit>| circuit.key.names().includes(shorten(names));
        let named = self.read();
        let all = self
            .unnamed
            .get()
            .into_iter()
            .chain(named.circuits.values());
        all.filter(has_names).cloned().collect()
    }

    #[cold]
    fn add(
        &self,
        key: Names<'_>,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Option<Arc<Circuit>> {
        if key.is_empty() {
            return Some(self.unnamed().clone());
        }
        let circuit = self.insert(shorten(key), settings, now);
        if self.holds_nodes {
            self.open_nodes.review();
        }
        circuit
    }

    fn insert(
        &self,
        key: Names<'_>,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Option<Arc<Circuit>> {
        let mut named = self.named.write().unwrap_or_else(PoisonError::into_inner);
        let id = self.hasher.hash_one(key);
        if let Some(raced) = named.circuits.get(&id) {
            return Some(raced.clone());
        }
        // A reload may have made the table small since it kept its first breaker.
        let least_room = 1 + usize::from(self.first().is_some());
        while named.circuits.len() >= settings.max_keys.max(least_room) {
            let victim = named.least_needed(self.first(), settings, now)?;
            named.circuits.swap_remove_index(victim);
        }
        let circuit = self.make(key);
        named.circuits.insert(id, circuit.clone());
        if settings.max_keys >= ROOMY {
            self.first.get_or_init(|| circuit.clone());
        }
        Some(circuit)
    }

    fn make(&self, key: Names<'_>) -> Arc<Circuit> {
        let seed = foldhash::quality::FixedState::with_seed(self.seed).hash_one(key);
        let is_node = self.holds_nodes && key.is_node();
        let entry = is_node.then(|| OpenNodesEntry::new(&self.open_nodes, key.node));
        Arc::new(Circuit::new(BreakerKey::new(&self.name, key), seed, entry))
    }

    #[inline]
    fn read(&self) -> RwLockReadGuard<'_, Named> {
        self.named.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn len(&self) -> usize {
        self.read().circuits.len()
    }
}

impl Named {
    /// An idle, healthy breaker if one is near the hand; else any that is not open.
    fn least_needed(
        &mut self,
        kept: Option<&Arc<Circuit>>,
        settings: &BreakerSettings,
        now: Instant,
    ) -> Option<usize> {
        let mut second_best = None;
        for _ in 0..EVICTION_SCAN.min(self.circuits.len()) {
            self.hand = (self.hand + 1) % self.circuits.len();
            let circuit = &self.circuits[self.hand];
            if kept.is_some_and(|kept| Arc::ptr_eq(kept, circuit))
                || circuit.read(|machine| machine.must_be_kept(settings, now))
            {
                continue;
            }
            if circuit.is_clean() && Arc::strong_count(circuit) == 1 {
                return Some(self.hand);
            }
            second_best.get_or_insert(self.hand);
        }
        second_best
    }
}

fn shorten(key: Names<'_>) -> Names<'_> {
    let [node, transport, stage, operation] = key
        .parts()
        .map(|name| &name[..name.floor_char_boundary(MAX_NAME)]);
    Names {
        node,
        transport,
        stage,
        operation,
        traits: None,
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Table").field("keys", &self.len()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::breaker::Chain;
    use crate::breaker::machine::Evidence;
    use crate::telemetry::Events;

    #[test]
    fn a_million_keys_leave_the_table_bounded_and_open_breakers_open() {
        let settings = BreakerSettings {
            failure_threshold: 1,
            max_keys: 1_000,
            ..BreakerSettings::timed()
        };
        let chain = Chain::new(settings, Arc::default(), Events::default());
        let now = Instant::now();
        let circuit = |node: &str| {
            chain
                .table
                .circuit(Names::new().with_node(node), &chain.settings, now)
        };

        let dead: Vec<_> = (0..100).map(|n| format!("dead-{n}")).collect();
        for node in &dead {
            let circuit = circuit(node).unwrap();
            chain.settle(
                &circuit,
                chain.admit(&circuit, now).unwrap(),
                Evidence::Unhealthy,
                None,
                now,
            );
        }
        for n in 0..1_000_000 {
            circuit(&n.to_string());
        }

        assert_eq!(chain.table.len(), 1_000);
        for node in &dead {
            assert!(
                chain.admit(&circuit(node).unwrap(), now).is_err(),
                "{node} was forgotten"
            );
        }
    }
}
