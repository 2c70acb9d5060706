//! The bounded table of a layer's breakers.

use std::fmt;
use std::sync::{Arc, PoisonError, RwLock};

use indexmap::{Equivalent, IndexMap};
use tokio::time::Instant;

use super::Plan;
use super::circuit::Circuit;
use crate::event::BreakerKey;
use crate::protocol::Names;

/// How many breakers are looked at to find one to forget, which bounds the cost of a new key.
const EVICTION_SCAN: usize = 32;
/// Longer names are cut to this many bytes, which bounds the size of a key.
const MAX_NAME: usize = 512;

pub(crate) struct Table {
    /// The breaker for calls with no names, reached without a lookup.
    unnamed: Arc<Circuit>,
    named: RwLock<Named>,
}

#[derive(Default)]
struct Named {
    circuits: IndexMap<BreakerKey, Arc<Circuit>, foldhash::fast::RandomState>,
    /// Where the next search for a breaker to forget starts.
    hand: usize,
}

impl Equivalent<BreakerKey> for Names<'_> {
    fn equivalent(&self, key: &BreakerKey) -> bool {
        *self == key.names()
    }
}

impl Default for Table {
    fn default() -> Self {
        let unnamed = Arc::new(Circuit::new(BreakerKey::new(Names::new())));
        Self {
            unnamed,
            named: RwLock::default(),
        }
    }
}

impl Table {
    /// The breaker for `key`. `None` when the table is full of open breakers: those are kept, and
    /// the new key goes unguarded.
    #[inline]
    pub(super) fn circuit(
        &self,
        key: Names<'_>,
        plan: &Plan,
        now: Instant,
    ) -> Option<Arc<Circuit>> {
        let longest = [key.node, key.transport, key.stage, key.operation].map(str::len);
        let key = match longest.into_iter().max() {
            None | Some(0) => return Some(self.unnamed.clone()),
            Some(1..=MAX_NAME) => key,
            Some(_) => shorten(key),
        };
        let named = self.named.read().unwrap_or_else(PoisonError::into_inner);
        let known = named.circuits.get(&key).cloned();
        drop(named);
        known.or_else(|| self.insert(key, plan, now))
    }

    #[cold]
    fn insert(&self, key: Names<'_>, plan: &Plan, now: Instant) -> Option<Arc<Circuit>> {
        let mut named = self.named.write().unwrap_or_else(PoisonError::into_inner);
        if let Some(raced) = named.circuits.get(&key) {
            return Some(raced.clone());
        }
        while named.circuits.len() >= plan.settings.max_keys {
            let victim = named.least_needed(plan, now)?;
            named.circuits.swap_remove_index(victim);
        }
        let circuit = Arc::new(Circuit::new(BreakerKey::new(key)));
        named.circuits.insert(circuit.key.clone(), circuit.clone());
        Some(circuit)
    }

    fn len(&self) -> usize {
        self.named
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .circuits
            .len()
    }
}

impl Named {
    /// An idle, healthy breaker if one is near the hand; else any that is not open.
    fn least_needed(&mut self, plan: &Plan, now: Instant) -> Option<usize> {
        let mut second_best = None;
        for _ in 0..EVICTION_SCAN.min(self.circuits.len()) {
            self.hand = (self.hand + 1) % self.circuits.len();
            let circuit = &self.circuits[self.hand];
            if circuit.is_clean() && Arc::strong_count(circuit) == 1 {
                return Some(self.hand);
            }
            if second_best.is_none() && !circuit.is_holding_back(plan, now) {
                second_best = Some(self.hand);
            }
        }
        second_best
    }
}

fn shorten(key: Names<'_>) -> Names<'_> {
    let [node, transport, stage, operation] = [key.node, key.transport, key.stage, key.operation]
        .map(|name| &name[..name.floor_char_boundary(MAX_NAME)]);
    Names {
        node,
        transport,
        stage,
        operation,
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
    use crate::breaker::Settings;
    use crate::breaker::machine::Evidence;
    use crate::event::Events;

    #[test]
    fn a_million_keys_leave_the_table_bounded_and_open_breakers_open() {
        let settings = Settings {
            failure_threshold: 1,
            max_keys: 1_000,
            ..Settings::default()
        };
        let plan = Plan {
            settings,
            table: Arc::default(),
            events: Events::default(),
        };
        let now = Instant::now();
        let circuit = |node: &str| plan.table.circuit(Names::new().with_node(node), &plan, now);

        let dead: Vec<_> = (0..100).map(|n| format!("dead-{n}")).collect();
        for node in &dead {
            let circuit = circuit(node).unwrap();
            circuit.settle(
                &plan,
                circuit.admit(&plan, now).unwrap(),
                Evidence::Unhealthy,
            );
        }
        for n in 0..1_000_000 {
            circuit(&n.to_string());
        }

        assert_eq!(plan.table.len(), 1_000);
        for node in &dead {
            assert!(
                circuit(node).unwrap().admit(&plan, now).is_err(),
                "{node} was forgotten"
            );
        }
    }
}
