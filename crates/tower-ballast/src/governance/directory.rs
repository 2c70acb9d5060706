//! Finds again the consent records and gates that some keyed work asked, even in another process.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Attempt, Consents, Gate, GovernancePlan, Ledger, Verdict};
use crate::outcome::BoxError;
use crate::support::lock;
use crate::telemetry::Events;

/// How many backends one storing layer keeps alive.
const MAX_KEPT: usize = 16;

/// What a stored result calls a set of consent records or a gate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct BackendName {
    /// A gate's name, or the default purpose of the rules that have the records. It is all that
    /// another process can go by.
    name: String,
    /// Drawn at random, and known only to the process that did the work. The versions of a policy's
    /// rule files share one.
    id: u64,
}

struct Listing<T: ?Sized> {
    id: u64,
    /// Higher for one that was listed later.
    serial: u64,
    backend: Weak<T>,
    /// Alive while any [`KeptBackends`] has the backend, and then one of the references to it.
    keeper: Option<Weak<dyn Send + Sync>>,
    ledger: Option<Weak<dyn Ledger>>,
    timeout: Duration,
}

impl<T: ?Sized> Listing<T> {
    /// Whether the program itself still has the backend.
    fn is_in_use(&self) -> bool {
        let is_kept = self.keeper.as_ref().is_some_and(|it| it.strong_count() > 0);
        self.backend.strong_count() > usize::from(is_kept)
    }
}

/// All the backends of one kind that any rules were given, by name and address.
struct Directory<T: ?Sized>(LazyLock<Mutex<Listings<T>>>);

type Listings<T> = HashMap<(String, usize), Listing<T>>;

static CONSENTS: Directory<dyn Consents> = Directory(LazyLock::new(Mutex::default));
static GATES: Directory<dyn Gate> = Directory(LazyLock::new(Mutex::default));

impl<T: ?Sized + Send + Sync + 'static> Directory<T> {
    /// `new_id` is used only if `backend` is not listed yet.
    fn list(
        &self,
        name: &str,
        backend: &Arc<T>,
        plan: &GovernancePlan,
        new_id: u64,
        kept: Option<&KeptBackends>,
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
            keeper: None,
            ledger: None,
            timeout: Duration::ZERO,
        });
        listing.ledger = plan.ledger.as_ref().map(Arc::downgrade);
        listing.timeout = plan.settings.timeout;
        let (name, id) = (name.to_owned(), listing.id);
        if let Some(kept) = kept {
            let keeper = listing.keeper.as_ref().and_then(Weak::upgrade);
            let keeper = keeper.unwrap_or_else(|| Arc::new((backend.clone(), plan.ledger.clone())));
            listing.keeper = Some(Arc::downgrade(&keeper));
            // This may drop another backend, whose code must not run under the lock.
            drop(all);
            kept.keep(keeper);
        }
        BackendName { name, id }
    }

    /// That very backend, while the program has it. Otherwise each that the program has under the name,
    /// and the first too if it was kept. Each comes with rules that ask nothing yet.
    fn find(&self, wanted: &BackendName, events: &Events) -> Vec<(Arc<T>, GovernancePlan)> {
        let all = lock(&self.0);
        let is_candidate = |it: &Listing<T>| match it.id == wanted.id {
            true => it.backend.strong_count() > 0,
            false => it.is_in_use(),
        };
        let alike = all
            .iter()
            .filter(|(key, it)| key.0 == wanted.name && is_candidate(it));
        let mut newest = Vec::from_iter(alike.map(|(_, listing)| listing));
        newest.sort_by_key(|it| (it.id, Reverse(it.serial)));
        newest.dedup_by_key(|it| it.id);
        if let Some(own) = (newest.iter()).find(|it| it.id == wanted.id && it.is_in_use()) {
            newest = vec![own];
        }
        Vec::from_iter(newest.into_iter().filter_map(|it| {
            let (backend, mut plan) =
                (it.backend.upgrade()?, GovernancePlan::without_rules(events));
            plan.ledger = it.ledger.as_ref().and_then(Weak::upgrade);
            plan.settings.timeout = it.timeout;
            Some((backend, plan))
        }))
    }
}

impl GovernancePlan {
    /// Lets a storing layer find these rules' backends, also before any call has reached them.
    pub(crate) fn list_backends(&self) {
        self.list_consents(None);
        self.list_gates(None);
    }

    /// Lists a gate that replaces the earlier ones of this `id` and its name.
    pub(crate) fn list_version(&self, gate: &Arc<dyn Gate>, id: u64) {
        GATES.list(gate.name(), gate, self, id, None);
    }

    pub(super) fn list_consents(&self, kept: Option<&KeptBackends>) -> Option<BackendName> {
        let (consents, purpose) = (self.consents.as_ref()?, self.default_purpose());
        Some(CONSENTS.list(purpose, consents, self, rand::random(), kept))
    }

    pub(super) fn list_gates(&self, kept: Option<&KeptBackends>) -> Vec<BackendName> {
        let list = |gate: &Arc<dyn Gate>| GATES.list(gate.name(), gate, self, rand::random(), kept);
        self.gates.iter().map(list).collect()
    }
}

impl BackendName {
    /// Rules that ask only the consent records of this name. With none, they deny.
    pub(super) fn consent_rules(&self, events: &Events) -> Vec<GovernancePlan> {
        let mut found = CONSENTS.find(self, events);
        if found.is_empty() {
            found.push((
                Arc::new(Missing(self.name.clone())),
                GovernancePlan::without_rules(events),
            ));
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
            found.push((
                Arc::new(Missing(self.name.clone())),
                GovernancePlan::without_rules(events),
            ));
        }
        Vec::from_iter(found.into_iter().map(|(gate, plan)| GovernancePlan {
            gates: vec![gate],
            ..plan
        }))
    }
}

/// The backends that one storing layer's work has met lately. A handler may make its own for each
/// call, and they would be gone before the repeat.
#[derive(Clone, Default)]
pub(crate) struct KeptBackends(Arc<Mutex<VecDeque<Arc<dyn Send + Sync>>>>);

impl KeptBackends {
    fn keep(&self, keeper: Arc<dyn Send + Sync>) {
        let mut kept = lock(&self.0);
        if !kept.iter().any(|known| Arc::ptr_eq(known, &keeper)) {
            kept.truncate(MAX_KEPT - 1);
            kept.push_front(keeper);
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
