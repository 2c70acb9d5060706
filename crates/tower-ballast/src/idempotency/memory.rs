use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{Claim, Claimed, Ending, Filter, Key, Record, State, Store};
use crate::outcome::BoxError;
use crate::quota::{MemoryShares, Shares};

/// A full store looks for expired records no more often than this, because it reads them all.
const SWEEP_GAP: Duration = Duration::from_secs(1);

/// Records in this process's memory: **lost on restart, and unseen by other replicas**.
///
/// It never evicts a live record, since that would let work run twice. With no room for a record it
/// refuses the call; with no room for a result it keeps the key as too large. Clones share records.
#[derive(Clone)]
pub struct MemoryStore(Arc<Mutex<Table>>, Arc<MemoryShares>);

struct Table {
    entries: HashMap<Key, Entry>,
    max_records: usize,
    free_bytes: usize,
    swept: Option<Instant>,
}

struct Entry {
    claim: Claim,
    claimed_at: SystemTime,
    state: State,
    /// The last claim, renewal or ending.
    touched: Instant,
    purged: bool,
    result: Option<Vec<u8>>,
}

impl MemoryStore {
    /// A store for at most `max_records` keys and `max_bytes` of results in all.
    pub fn new(max_records: usize, max_bytes: usize) -> Self {
        let table = Table {
            entries: HashMap::new(),
            max_records,
            free_bytes: max_bytes,
            swept: None,
        };
        Self(Arc::new(Mutex::new(table)), Arc::default())
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    fn state(&self, now: Instant) -> State {
        match self.state {
            State::Running if now - self.touched >= self.claim.lease => State::Unknown,
            state => state,
        }
    }

    fn is_open(&self) -> bool {
        matches!(self.state, State::Running | State::Unknown)
    }

    fn is_expired(&self, now: Instant) -> bool {
        let lease = if self.state == State::Running {
            self.claim.lease
        } else {
            Duration::ZERO
        };
        (self.claim.rerun || !self.is_open())
            && now - self.touched >= lease.saturating_add(self.claim.ttl)
    }

    fn record(&self, now: Instant) -> Record {
        let Claim {
            key,
            fingerprint,
            token,
            ..
        } = &self.claim;
        Record::new(
            key.clone(),
            *fingerprint,
            *token,
            self.state(now),
            self.claimed_at,
            self.claim.terms.clone(),
        )
    }

    /// Drops the result, and gives the bytes that this frees.
    fn drop_result(&mut self) -> usize {
        self.result.take().map_or(0, |result| result.len())
    }
}

impl Table {
    fn owned(&mut self, key: &Key, token: i64) -> Option<&mut Entry> {
        self.entries
            .get_mut(key)
            .filter(|entry| entry.claim.token == token)
    }

    fn end(&mut self, key: &Key, ending: Ending, now: Instant) {
        let Some(entry) = self.entries.get_mut(key).filter(|entry| entry.is_open()) else {
            return;
        };
        let Some(state) = ending.state() else {
            return drop(self.entries.remove(key));
        };
        entry.touched = now;
        entry.state = match ending {
            Ending::Done(_) if entry.purged => State::Purged,
            Ending::Done(result) if result.len() > self.free_bytes => State::TooLarge,
            Ending::Done(result) => {
                self.free_bytes -= result.len();
                entry.result = Some(result);
                state
            }
            _ => state,
        };
    }

    fn sweep(&mut self, now: Instant) -> u64 {
        self.swept = Some(now);
        let expired = self.entries.extract_if(|_, entry| entry.is_expired(now));
        expired
            .map(|(_, mut entry)| self.free_bytes += entry.drop_result())
            .count() as u64
    }

    fn has_room(&mut self, now: Instant) -> bool {
        if self.entries.len() >= self.max_records
            && self.swept.is_none_or(|swept| now - swept >= SWEEP_GAP)
        {
            self.sweep(now);
        }
        self.entries.len() < self.max_records
    }
}

#[async_trait]
impl Store for MemoryStore {
    fn shares(&self) -> Option<Arc<dyn Shares>> {
        Some(self.1.clone())
    }

    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError> {
        let (mut table, now) = (self.table(), Instant::now());
        if let Some(entry) = table.entries.get(&claim.key) {
            let is_replaced =
                entry.state(now) == State::Unknown && claim.replaces == Some(entry.claim.token);
            if !(entry.is_expired(now) || is_replaced) {
                return Ok(Claimed::Taken(entry.record(now), entry.result.clone()));
            }
        } else if !table.has_room(now) {
            return Err(format!(
                "the memory store is full: it holds {} live keys",
                table.max_records
            )
            .into());
        }
        let entry = Entry {
            claim: claim.clone(),
            claimed_at: SystemTime::now(),
            state: State::Running,
            touched: now,
            purged: false,
            result: None,
        };
        if let Some(mut replaced) = table.entries.insert(claim.key.clone(), entry) {
            table.free_bytes += replaced.drop_result();
        }
        Ok(Claimed::Yours)
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        let mut table = self.table();
        let Some(entry) = table.owned(&claim.key, claim.token) else {
            return Ok(false);
        };
        if entry.state == State::Running {
            (entry.touched, entry.claim.lease) = (Instant::now(), claim.lease);
            entry.claim.terms = claim.terms.clone().or(entry.claim.terms.take());
        }
        Ok(true)
    }

    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError> {
        let mut table = self.table();
        let owned = table.owned(&claim.key, claim.token).is_some();
        if owned {
            table.end(&claim.key, ending, Instant::now());
        }
        Ok(owned)
    }

    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError> {
        let (mut table, now) = (self.table(), Instant::now());
        let unknown = table
            .owned(&record.key, record.token)
            .filter(|entry| entry.state(now) == State::Unknown);
        let Some(entry) = unknown else {
            return Ok(false);
        };
        entry.claim.token = 0;
        table.end(&record.key, ending, now);
        Ok(true)
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError> {
        let (table, now) = (self.table(), Instant::now());
        let fits = |wanted: &Option<String>, part: &str| {
            wanted.as_ref().is_none_or(|wanted| wanted == part)
        };
        let live = table
            .entries
            .values()
            .filter(|entry| !entry.is_expired(now));
        let mut records: Vec<_> = live
            .map(|entry| entry.record(now))
            .filter(|Record { key, state, .. }| {
                fits(&filter.service, key.service())
                    && fits(&filter.scope, key.scope())
                    && fits(&filter.name, key.name())
                    && filter.state.is_none_or(|wanted| wanted == *state)
            })
            .collect();
        records.sort_by_key(|record| record.claimed_at);
        records.truncate(filter.limit as usize);
        Ok(records)
    }

    async fn purge(&self, subject: &str) -> Result<u64, BoxError> {
        let Table {
            entries,
            free_bytes,
            ..
        } = &mut *self.table();
        let mut removed = 0;
        let now = Instant::now();
        let is_about = |entry: &Entry| {
            entry.claim.subject.as_deref() == Some(subject) || entry.record(now).relied_on(subject)
        };
        for entry in entries.values_mut().filter(|entry| is_about(entry)) {
            entry.purged = true;
            if entry.state == State::Done {
                entry.state = State::Purged;
                *free_bytes += entry.drop_result();
                removed += 1;
            }
        }
        Ok(removed)
    }

    async fn sweep(&self) -> Result<u64, BoxError> {
        Ok(self.table().sweep(Instant::now()))
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("records", &self.table().entries.len())
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::idempotency::{Fingerprint, conformance};

    #[tokio::test(start_paused = true)]
    async fn the_memory_store_conforms() {
        conformance::check(MemoryStore::new(1000, 4 << 20)).await;
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_store_refuses_new_keys_and_forgets_none() {
        let store = MemoryStore::new(2, 10);
        let claim = |name: &str| Claim::new(Key::new("orders", "", name), Fingerprint::of([name]));
        for first in [claim("a"), claim("b")] {
            store.claim(&first).await.unwrap();
            store
                .settle(&first, Ending::Done(vec![0; 8]))
                .await
                .unwrap();
        }
        assert!(
            store
                .claim(&claim("c"))
                .await
                .unwrap_err()
                .to_string()
                .contains("full")
        );
        for (name, state) in [("a", State::Done), ("b", State::TooLarge)] {
            let found = store.claim(&claim(name)).await.unwrap();
            assert!(matches!(found, Claimed::Taken(record, _) if record.state == state));
        }

        tokio::time::advance(claim("a").ttl).await;
        assert!(matches!(
            store.claim(&claim("c")).await.unwrap(),
            Claimed::Yours
        ));
        assert_eq!(store.table().free_bytes, 10);
    }
}
