//! The store, the ledger and the consent records, each of which may be slow, fail or hang.

use async_trait::async_trait;
use tower_ballast::BoxError;
use tower_ballast::governance::{Consents, Entry, Ledger};
use tower_ballast::idempotency::{Claim, Claimed, Ending, Filter, MemoryStore, Record, Store};

use crate::scenario::SUBJECTS;
use crate::trace::Note;
use crate::world::{World, current_call, wait};

impl World {
    /// One way of the trip to a service.
    async fn trip(&self) -> Result<(), BoxError> {
        if self.chance(self.scenario().service_fault_rate) {
            wait(self.pick(&[0, 0, 5, 40_000])).await;
            return Err("the service is down".into());
        }
        wait(self.pick(&[0, 0, 0, 0, 0, 0, 2, 10])).await;
        Ok(())
    }
}

#[async_trait]
impl Consents for World {
    async fn in_force(&self, subject: &str, _: &str) -> Result<bool, BoxError> {
        let call = current_call();
        let subject = SUBJECTS.iter().position(|name| *name == subject).unwrap();
        let answer = self.trip().await.map(|()| self.state().consents[subject]);
        self.note(Note::Consent {
            call,
            given: matches!(answer, Ok(true)),
        });
        answer
    }
}

#[async_trait]
impl Ledger for World {
    async fn append(&self, entry: Entry) -> Result<(), BoxError> {
        self.trip().await?;
        if matches!(&*entry.event, "attempt" | "retry") {
            self.note(Note::Recorded {
                call: entry.run_id.unwrap().parse().unwrap(),
            });
        }
        Ok(())
    }
}

/// A store across a network: a write may be lost, and so may its answer.
#[derive(Debug)]
pub(crate) struct RemoteStore(World, MemoryStore);

impl RemoteStore {
    pub(crate) fn new(world: &World) -> Self {
        Self(world.clone(), MemoryStore::new(100_000, 64 << 20))
    }

    async fn ask<T>(
        &self,
        question: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        self.0.trip().await?;
        let answer = question.await?;
        self.0.trip().await.map(|()| answer)
    }
}

#[async_trait]
impl Store for RemoteStore {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError> {
        self.ask(self.1.claim(claim)).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        self.ask(self.1.renew(claim)).await
    }

    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError> {
        self.ask(self.1.settle(claim, ending)).await
    }

    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError> {
        self.ask(self.1.resolve(record, ending)).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError> {
        self.1.list(filter).await
    }

    async fn purge(&self, subject: &str) -> Result<u64, BoxError> {
        self.1.purge(subject).await
    }

    async fn sweep(&self) -> Result<u64, BoxError> {
        self.1.sweep().await
    }
}
