//! Finds again the consent records and gates that some keyed work asked, even in another process.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Attempt, Consents, Gate, GovernancePlan, Ledger, Verdict};
use crate::outcome::BoxError;
use crate::support::lock;
use crate::telemetry::Events;

/// How many rules one storing layer keeps alive.
const MAX_KEPT: usize = 16;
/// The id of every version of a rule file, so that the newest answers for those before it.
const ANY_VERSION: u64 = 0;

/// What a stored result calls a set of consent records or a gate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BackendName {
    /// A gate's name, or the default purpose of the rules that have the records. It is all that
    /// another process can go by.
    name: String,
    /// Drawn at random, and known only to the process that did the work.
    id: u64,
}

struct Listing<T: ?Sized> {
    id: u64,
    /// Higher for one that was listed later.
    serial: u64,
    backend: Weak<T>,
    ledger: Option<Weak<dyn Ledger>>,
    timeout: Duration,
}

/// All the backends of one kind that any rules were given, by name and address.
struct Directory<T: ?Sized>(LazyLock<Mutex<Listings<T>>>);

type Listings<T> = HashMap<(String, usize), Listing<T>>;

static CONSENTS: Directory<dyn Consents> = Directory(LazyLock::new(Mutex::default));
static GATES: Directory<dyn Gate> = Directory(LazyLock::new(Mutex::default));

impl<T: ?Sized> Directory<T> {
    /// `new_id` is used only if `backend` is not listed yet.
    fn list(
        &self,
        name: &str,
        backend: &Arc<T>,
        plan: &GovernancePlan,
        new_id: u64,
    ) -> BackendName {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let mut all = lock(&self.0);
        if all.len() == all.capacity() {
            all.retain(|_, it| it.backend.strong_count() > 0);
        }
        let key = (name.to_owned(), Arc::as_ptr(backend).addr());
        let listing = all.entry(key).or_insert_with(|| Listing {
            id: new_id,
            serial: SERIAL.fetch_add(1, Ordering::Relaxed),
            backend: Arc::downgrade(backend),
            ledger: None,
            timeout: Duration::ZERO,
        });
        listing.ledger = plan.ledger.as_ref().map(Arc::downgrade);
        listing.timeout = plan.settings.timeout;
        BackendName {
            name: name.to_owned(),
            id: listing.id,
        }
    }

    /// That very backend if this process has it, or else each that it has under the name. Each comes
    /// with rules that ask nothing yet.
    fn find(&self, wanted: &BackendName, events: &Events) -> Vec<(Arc<T>, GovernancePlan)> {
        let all = lock(&self.0);
        let alike = all.iter().filter(|(key, _)| key.0 == wanted.name);
        let mut found = Vec::from_iter(alike.filter_map(|(_, it)| {
            let mut plan = no_rules(events);
            plan.ledger = it.ledger.as_ref().and_then(Weak::upgrade);
            plan.settings.timeout = it.timeout;
            Some((it.id, it.serial, it.backend.upgrade()?, plan))
        }));
        drop(all);
        let same = found.iter().filter(|(id, ..)| *id == wanted.id);
        if let Some(newest) = same.map(|(_, serial, ..)| *serial).max() {
            found.retain(|(_, serial, ..)| *serial == newest);
        }
        Vec::from_iter(found.into_iter().map(|(.., backend, plan)| (backend, plan)))
    }
}

fn no_rules(events: &Events) -> GovernancePlan {
    GovernancePlan {
        events: events.clone(),
        ..GovernancePlan::default()
    }
}

impl GovernancePlan {
    /// Lets a storing layer find these rules' backends, also before any call has reached them.
    pub(crate) fn list_backends(&self) {
        self.list_consents();
        self.list_gates();
    }

    /// Lists a gate that was read from a file. It replaces the file's earlier versions.
    pub(crate) fn list_rule_file(&self, rules: &Arc<dyn Gate>) {
        GATES.list(rules.name(), rules, self, ANY_VERSION);
    }

    pub(super) fn list_consents(&self) -> Option<BackendName> {
        let consents = self.consents.as_ref()?;
        Some(CONSENTS.list(self.default_purpose(), consents, self, rand::random()))
    }

    pub(super) fn list_gates(&self) -> Vec<BackendName> {
        let list = |gate: &Arc<dyn Gate>| GATES.list(gate.name(), gate, self, rand::random());
        self.gates.iter().map(list).collect()
    }
}

impl BackendName {
    /// Rules that ask only the consent records of this name. With none, they deny.
    pub(super) fn consent_rules(&self, events: &Events) -> Vec<GovernancePlan> {
        let mut found = CONSENTS.find(self, events);
        if found.is_empty() {
            found.push((Arc::new(Missing(self.name.clone())), no_rules(events)));
        }
        Vec::from_iter(found.into_iter().map(|(consents, plan)| GovernancePlan {
            consents: Some(consents),
            ..plan
        }))
    }

    /// The same for gates.
    pub(super) fn gate_rules(&self, events: &Events) -> Vec<GovernancePlan> {
        let mut found = GATES.find(self, events);
        if found.is_empty() {
            found.push((Arc::new(Missing(self.name.clone())), no_rules(events)));
        }
        Vec::from_iter(found.into_iter().map(|(gate, plan)| GovernancePlan {
            gates: vec![gate],
            ..plan
        }))
    }
}

/// The rules that one storing layer's work has met lately. A handler may make its own for each call,
/// and they would be gone before the repeat.
#[derive(Clone, Default)]
pub(crate) struct KeptRules(Arc<Mutex<VecDeque<Arc<GovernancePlan>>>>);

impl KeptRules {
    pub(super) fn keep(&self, plan: &Arc<GovernancePlan>) {
        let mut kept = lock(&self.0);
        if !kept.iter().any(|known| known.has_rules_of(plan)) {
            kept.truncate(MAX_KEPT - 1);
            kept.push_front(plan.clone());
        }
    }
}

/// Stands in for a backend of this name that the process does not have.
struct Missing(String);

#[async_trait::async_trait]
impl Consents for Missing {
    async fn in_force(&self, _: &str, purpose: &str) -> Result<bool, BoxError> {
        let why = format!(
            "the stored result needs consent to {purpose:?}, and no layer here has its records"
        );
        Err(why.into())
    }
}

#[async_trait::async_trait]
impl Gate for Missing {
    async fn check(&self, _: &Attempt) -> Result<Verdict, BoxError> {
        let name = &self.0;
        Err(format!("the stored result needs the gate {name:?}, and no layer here has it").into())
    }
}
