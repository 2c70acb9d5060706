//! All that one layer or policy knows of its nodes.

use std::hash::BuildHasher;
use std::sync::Arc;

use rand::SeedableRng;
use rand::rngs::SmallRng;
use tokio::time::Instant;

use super::quotas::Quotas;
use super::table::Table;
use super::watch::Watch;
use super::{NodeId, NodeRecord};
use crate::limit::{Gate, Limits};
use crate::outcome::{Category, Failure};
use crate::policy::BudgetSettings;
use crate::protocol::Traits;
use crate::queue::Queue;
use crate::status::Limit;
use crate::sync::{HashState, Mutex, lock};

#[derive(Debug)]
pub(crate) struct Nodes {
    hasher: HashState,
    /// Of the nodes that have been retried or paused.
    records: Table<NodeRecord>,
    /// Of the nodes that have a limit, or are being watched for one.
    gates: Table<Gate>,
    pub(crate) quotas: Quotas,
    /// The calls that wait for a set to have any endpoint.
    pub(crate) unaddressed: Arc<Queue>,
    pub(crate) watch: Watch,
    rng: Mutex<SmallRng>,
}

impl Nodes {
    pub(crate) fn new(seed: Option<u64>) -> Self {
        Self {
            hasher: Default::default(),
            records: Table::new(),
            gates: Table::new(),
            quotas: Quotas::new(),
            unaddressed: Arc::default(),
            watch: Watch::default(),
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

    /// Adds what a new call earns to its node's budget, and says whether the node may be paused.
    #[inline]
    pub(crate) fn note_call(
        &self,
        id: NodeId,
        budget: &BudgetSettings,
        now: impl FnOnce() -> Instant,
    ) -> bool {
        if !self.may_have_record(id) {
            return false;
        }
        std::hint::cold_path();
        self.find(id, budget, now()).is_some_and(|node| {
            node.bucket.deposit(budget.ratio);
            node.may_be_paused()
        })
    }

    #[inline]
    pub(crate) fn may_have_record(&self, id: NodeId) -> bool {
        self.records.may_have(id)
    }

    /// A node's record, if it has one.
    pub(crate) fn find(
        &self,
        id: NodeId,
        budget: &BudgetSettings,
        now: Instant,
    ) -> Option<Arc<NodeRecord>> {
        self.may_have_record(id).then_some(())?;
        self.search(id, budget, now)
    }

    /// This also sweeps the table when that is due.
    fn search(&self, id: NodeId, budget: &BudgetSettings, now: Instant) -> Option<Arc<NodeRecord>> {
        self.records
            .find(id, now, |node| node.is_as_good_as_new(*budget, now))
    }

    /// A node's record, made if need be.
    pub(crate) fn list(
        &self,
        id: NodeId,
        budget: &BudgetSettings,
        now: Instant,
    ) -> Arc<NodeRecord> {
        let add = || self.records.add(id, || NodeRecord::new(now));
        self.search(id, budget, now).unwrap_or_else(add)
    }

    /// Whether an attempt may have a limit to pass.
    #[inline]
    pub(crate) fn may_have_gate(&self, id: NodeId, limits: &Limits) -> bool {
        limits.is_always_on() || (limits.learn && self.gates.may_have(self.gate_id(id, limits)))
    }

    /// The limits that an attempt has to pass, if there are any.
    pub(crate) fn gate(&self, id: NodeId, limits: &Limits, now: Instant) -> Option<Arc<Gate>> {
        if !self.may_have_gate(id, limits) {
            return None;
        }
        let id = self.gate_id(id, limits);
        let found = self.gates.find(id, now, |gate| gate.is_as_good_as_new(now));
        found.or_else(|| {
            limits
                .is_always_on()
                .then(|| self.gates.add(id, Gate::default))
        })
    }

    /// Takes note of the failure of an attempt that passed no gate. See [`Slot::learn`](crate::limit::Slot::learn).
    pub(crate) fn wake_limits(
        &self,
        id: NodeId,
        limits: &Limits,
        failure: &Failure,
        call: Option<&Traits>,
        sent: Instant,
    ) -> bool {
        if !limits.learn || !(failure.is_throttle() || failure.category() == Category::Timeout) {
            return false;
        }
        let add = || self.gates.add(self.gate_id(id, limits), Gate::default);
        let now = Instant::now();
        self.gate(id, limits, now)
            .unwrap_or_else(add)
            .wake(failure, call, (sent, now))
    }

    /// Makes the calls that wait for a limit look at it again.
    pub(crate) fn wake_gates(&self) {
        self.gates().iter().for_each(|gate| gate.wake_front());
        self.quotas.wake();
    }

    /// The limits and quotas at one end of the calls.
    pub(crate) fn limits_in_force(&self, is_server: bool) -> Vec<Limit> {
        let gates = self.gates().into_iter().filter_map(|gate| gate.read());
        let mut limits = self.quotas.in_force(is_server);
        for gate in gates.filter(|gate| (gate.side == "server") == is_server) {
            let concurrency = [gate.concurrency, gate.stated.0].map(|it| it.map(f64::from));
            for (cause, [value, stated]) in [
                ("concurrency", concurrency),
                ("rate", [gate.rate, gate.stated.1]),
            ] {
                let source = if value == stated { "stated" } else { "learned" };
                limits
                    .extend(value.map(|value| {
                        Limit::new(&gate.node, &gate.operation, cause, source, value)
                    }));
            }
        }
        // The tightest of a kind is the one that calls wait for.
        limits.sort_by(|a, b| {
            (&a.endpoint, &a.cause)
                .cmp(&(&b.endpoint, &b.cause))
                .then(a.value.total_cmp(&b.value))
        });
        limits
    }

    pub(crate) fn gates(&self) -> Vec<Arc<Gate>> {
        self.gates.all()
    }

    #[inline]
    pub(crate) fn gate_id(&self, id: NodeId, limits: &Limits) -> NodeId {
        // A server is one node, whatever its callers name it.
        let node = if limits.is_server { u64::MAX } else { id.0 };
        NodeId(node ^ self.id(&limits.operation).0.rotate_left(1))
    }

    /// One generator serves all clones of a layer, so that they never move in step.
    pub(crate) fn draw<R>(&self, f: impl FnOnce(&mut SmallRng) -> R) -> R {
        f(&mut lock(&self.rng))
    }
}
