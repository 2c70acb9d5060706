//! A backend, consent records and a ledger that a test can steer.

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tower_ballast::governance::{Attempt, Consents, Entry, Gate, Ledger, Verdict};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::stack::Call;
use tower_ballast::{
    BoxError, Context, Error, ErrorKind, Failure, Policies, Repeat, ServicePolicy,
};

/// The backend asks for this much before each retry.
pub(crate) const SLEEP: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Default)]
pub(crate) enum Mood {
    #[default]
    Fine,
    Slow,
    Fails,
    Hangs,
    Panics,
}

impl Mood {
    async fn answer(self) -> Result<(), BoxError> {
        match self {
            Mood::Fine => {}
            Mood::Slow => tokio::time::sleep(Duration::from_secs(1)).await,
            Mood::Fails => return Err("password hunter2 was refused".into()),
            Mood::Hangs => std::future::pending().await,
            Mood::Panics => panic!("a bug in the backend"),
        }
        Ok(())
    }
}

#[async_trait]
impl Gate for Mood {
    async fn check(&self, _: &Attempt) -> Result<Verdict, BoxError> {
        self.answer().await.map(|()| Verdict::Allow)
    }
}

#[derive(Default)]
pub(crate) struct World {
    pub(crate) grants: Mutex<Vec<(&'static str, &'static str)>>,
    pub(crate) entries: Mutex<Vec<Entry>>,
    pub(crate) ledger_mood: Mutex<Mood>,
    sent: AtomicU32,
}

#[async_trait]
impl Consents for World {
    async fn in_force(&self, subject: &str, purpose: &str) -> Result<bool, BoxError> {
        Ok(self
            .grants
            .lock()
            .unwrap()
            .iter()
            .any(|grant| grant.0 == subject && grant.1 == purpose))
    }
}

#[async_trait]
impl Ledger for World {
    async fn append(&self, entry: Entry) -> Result<(), BoxError> {
        let mood = *self.ledger_mood.lock().unwrap();
        mood.answer().await?;
        self.entries.lock().unwrap().push(entry);
        Ok(())
    }

    fn location(&self) -> String {
        "the test's ledger".to_owned()
    }
}

impl World {
    /// One in which `ann` has consented to `api`.
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            grants: Mutex::new(vec![("ann", "api")]),
            ..Self::default()
        })
    }

    pub(crate) fn policies(self: &Arc<Self>, toml: &str) -> Policies {
        self.supply(Policies::parse("api", toml).unwrap())
    }

    pub(crate) fn supply(self: &Arc<Self>, policies: Policies) -> Policies {
        policies
            .with_ledger(self.clone())
            .with_consents(self.clone())
            .with_store(MemoryStore::new(100, 1 << 20))
    }

    pub(crate) fn service(self: &Arc<Self>, toml: &str) -> ServicePolicy {
        self.policies(toml).service("api").unwrap()
    }

    pub(crate) fn withdraw(&self) {
        self.grants.lock().unwrap().clear();
    }

    /// One attempt, which gives its number. The first `failures` fail.
    pub(crate) fn send(&self, failures: u32) -> std::future::Ready<io::Result<u32>> {
        let number = self.sent.fetch_add(1, SeqCst) + 1;
        std::future::ready(if number > failures {
            Ok(number)
        } else {
            Err(io::Error::other("busy"))
        })
    }

    pub(crate) fn sent(&self) -> u32 {
        self.sent.load(SeqCst)
    }

    /// Each entry's event, attempt and code.
    pub(crate) fn story(&self) -> Vec<String> {
        let entries = self.entries.lock().unwrap();
        let tell = |entry: &Entry| {
            let parts = [
                Some(entry.event.clone()),
                entry.attempt.map(|n| n.to_string()),
                entry.code.clone(),
            ];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        };
        entries.iter().map(tell).collect()
    }
}

pub(crate) fn busy(result: Result<&u32, &Error>) -> Option<Failure> {
    result
        .err()
        .map(|_| Failure::transient("Busy").with_hint(SLEEP))
}

pub(crate) fn call(service: &ServicePolicy) -> Call<u32> {
    service.call().repeat(Repeat::Safe).classifier(busy)
}

pub(crate) async fn on_behalf_of<F: Future>(subject: &str, future: F) -> F::Output {
    Context::current()
        .with_subject(subject)
        .with_run_id("run-7")
        .scope(future)
        .await
}

/// The code of the denial that `result` must be.
#[track_caller]
pub(crate) fn denial<T: std::fmt::Debug>(result: Result<T, Error>) -> String {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Denied, "{error:#}");
    error.failure().code().to_owned()
}
