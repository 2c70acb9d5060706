use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use super::ServicePolicy;
use super::breakers::Tables;
use super::endpoints::{self, Sets};
use super::governance::Backends;
use super::keys::Keys;
use super::state::State;
use crate::event::EventKind;
use crate::governance::{Consents, Gate, Ledger};
use crate::idempotency::{Ending, Record, Store};
use crate::node::Nodes;
use crate::outcome::BoxError;
use crate::policy::{Config, PolicyError, PolicySet};
use crate::support::lock;
use crate::telemetry::{Events, Subscription, Tally};

/// The policies of a program's services, and all the state that their calls share.
///
/// Load it once and clone it freely: every stack made for one service, from any clone, has the same
/// breakers and retry budget.
///
/// ```
/// use tower_ballast::{Policies, Repeat};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), tower_ballast::BoxError> {
/// let policies = Policies::parse("warehouse", "[timeout]\nattempt = '2s'")?;
/// let warehouse = policies.service("warehouse")?;
///
/// let rows = warehouse.call().repeat(Repeat::Safe).run(|| async { std::io::Result::Ok(3) }).await?;
/// assert_eq!(rows, 3);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Policies {
    registry: Arc<Mutex<Registry>>,
    events: Events,
    seed: Option<u64>,
    keys: Keys,
}

#[derive(Debug)]
struct Registry {
    set: PolicySet,
    governance: Backends,
    /// The services that have been asked for.
    services: BTreeMap<String, ServicePolicy>,
}

impl Policies {
    /// Takes each service's name and [`Config`]. The one named `defaults` is inherited by the others.
    pub fn new(
        services: impl IntoIterator<Item = (impl Into<String>, Config)>,
    ) -> Result<Self, PolicyError> {
        PolicySet::new(services).map(Self::from)
    }

    /// Loads a folder that holds `NAME.toml` for each service, or one such file.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, PolicyError> {
        PolicySet::load(path).map(Self::from)
    }

    /// Reads the policy of the one service `name` from TOML text.
    pub fn parse(name: &str, toml: &str) -> Result<Self, PolicyError> {
        PolicySet::parse(name, toml).map(Self::from)
    }

    /// Makes the jitter repeatable, for tests and simulations. Call it before
    /// [`service`](Self::service). Processes that share a seed retry in step.
    #[must_use]
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// Supplies the ledger for services with `[governance]`. Call it before [`service`](Self::service).
    #[must_use]
    pub fn with_ledger(self, ledger: impl Ledger) -> Self {
        lock(&self.registry).governance.ledger = Some(Arc::new(ledger));
        self
    }

    /// Supplies the records for services that require consent. Call it before
    /// [`service`](Self::service).
    #[must_use]
    pub fn with_consents(self, consents: impl Consents) -> Self {
        lock(&self.registry).governance.consents = Some(Arc::new(consents));
        self
    }

    /// Adds a rule of your own to every service with `[governance]`. Call it before
    /// [`service`](Self::service).
    #[must_use]
    pub fn with_gate(self, gate: impl Gate) -> Self {
        lock(&self.registry).governance.gates.push(Arc::new(gate));
        self
    }

    /// The policy of one service, from which its stacks are made.
    pub fn service(&self, name: &str) -> Result<ServicePolicy, PolicyError> {
        let mut registry = lock(&self.registry);
        if let Some(service) = registry.services.get(name) {
            return Ok(service.clone());
        }
        self.keys.check(registry.set.get(name)?)?;
        endpoints::check(registry.set.get(name)?)?;
        let state = State {
            keys: self.keys.clone(),
            events: self.events.for_service(name),
            nodes: Arc::new(Nodes::new(self.seed)),
            breakers: Tables::new(self.seed),
            sets: Sets::default(),
        };
        let governance = registry
            .governance
            .rules(registry.set.get(name)?, &state.events)?;
        let service = ServicePolicy::new(registry.set.get(name)?, state, governance);
        registry.services.insert(name.to_owned(), service.clone());
        Ok(service)
    }

    /// Puts new settings in force for calls that start from now on, keeping breaker and budget state.
    ///
    /// Fails, and changes nothing, if a service that is in use has no policy in `set`.
    pub fn replace(&self, set: PolicySet) -> Result<(), PolicyError> {
        let mut registry = lock(&self.registry);
        let services = registry.services.iter();
        let updates: Result<Vec<_>, PolicyError> = services
            .map(|(name, service)| Ok((service, set.get(name)?)))
            .collect();
        let updates = updates?;
        let mut governance = Vec::new();
        for (_, policy) in &updates {
            self.keys.check(policy)?;
            endpoints::check(policy)?;
            let events = self.events.for_service(policy.name());
            governance.push(registry.governance.rules(policy, &events)?);
        }
        for ((service, policy), governance) in updates.into_iter().zip(governance) {
            service.replace(policy, governance);
        }
        registry.set = set;
        Ok(())
    }

    pub(super) fn current_set(&self) -> PolicySet {
        lock(&self.registry).set.clone()
    }

    pub(super) fn in_use(&self) -> Vec<ServicePolicy> {
        lock(&self.registry).services.values().cloned().collect()
    }

    pub(super) fn events(&self) -> &Events {
        &self.events
    }

    pub(super) fn emit(&self, kind: EventKind) {
        self.events.emit(kind);
    }

    /// Starts counting what every service's layers do, for a run summary.
    pub fn tally(&self) -> Tally {
        self.events.tally()
    }

    /// Starts listening to the events of every service.
    pub fn subscribe(&self) -> Subscription {
        self.events.subscribe()
    }
}

impl Policies {
    /// Keeps idempotency records in `store`. Call it before [`service`](Self::service), which fails
    /// for a policy that has `[idempotency]` and no store.
    #[must_use]
    pub fn with_store(mut self, store: impl Store) -> Self {
        self.keys.store = Some(Arc::new(store));
        self
    }

    /// Asks `hook` what became of unknown work, as
    /// [`IdempotencyLayer::reconcile`](crate::IdempotencyLayer::reconcile) does, for every service.
    /// Call it before [`service`](Self::service).
    #[must_use]
    pub fn with_reconcile<F>(mut self, hook: impl Fn(Record) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Ending, BoxError>> + Send + 'static,
    {
        self.keys.tasks.set_reconcile(hook);
        self
    }

    /// Refuses new keyed calls, and waits until those that are running have stored their results.
    ///
    /// Keyed work outlives its caller, so a server's own graceful shutdown does not wait for it. Call
    /// this after that; work that an exit cuts short is left unknown.
    pub async fn shutdown(&self) {
        self.keys.tasks.shutdown().await;
    }
}

impl From<PolicySet> for Policies {
    fn from(set: PolicySet) -> Self {
        for warning in set.warnings() {
            tracing::warn!("{warning}");
        }
        let registry = Arc::new(Mutex::new(Registry {
            set,
            governance: Backends::default(),
            services: BTreeMap::new(),
        }));
        Self {
            registry,
            events: Events::new(""),
            seed: None,
            keys: Keys::default(),
        }
    }
}
