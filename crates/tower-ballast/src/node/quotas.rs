//! The quotas of a service's nodes: those that its policy states, and those that replies describe.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::time::Instant;

use super::NodeId;
use super::table::Table;
use crate::limit::{GateReading, Limits};
use crate::quota::{Demand, Limiter, PacedAccount, Stated};
use crate::status::Limit;
use crate::telemetry::Events;

#[derive(Debug)]
pub(crate) struct Quotas {
    limiters: Table<Limiter>,
    accounts: Table<PacedAccount>,
    /// The [bit](NodeId::bit) of each node whose replies have described a quota.
    pacing_nodes: AtomicU64,
}

impl Quotas {
    pub(super) fn new() -> Self {
        Self {
            limiters: Table::new(),
            accounts: Table::new(),
            pacing_nodes: AtomicU64::new(0),
        }
    }

    /// Whether calls to `node` are worth telling apart by their accounts.
    #[inline]
    pub(crate) fn may_pace(&self, node: NodeId) -> bool {
        self.pacing_nodes.load(Ordering::Relaxed) & node.bit() != 0
    }

    pub(crate) fn start_pacing(&self, node: NodeId) {
        self.pacing_nodes.fetch_or(node.bit(), Ordering::Relaxed);
    }

    /// The record of an account at `node`, made if need be.
    pub(crate) fn account(&self, node: NodeId, account: u64, now: Instant) -> Arc<PacedAccount> {
        let id = NodeId(node.0 ^ account);
        let found = self.accounts.find(id, now, |it| it.is_as_good_as_new(now));
        found.unwrap_or_else(|| self.accounts.add(id, PacedAccount::default))
    }

    /// The limiter that an attempt has to pass. `id` is that of its gate.
    pub(crate) fn limiter(
        &self,
        id: NodeId,
        node: &str,
        stated: Stated,
        limits: &Limits,
        events: &Events,
        now: Instant,
    ) -> Arc<Limiter> {
        let new = || {
            let (side, node) = match limits.is_server {
                true => ("server", ""),
                false => ("client", node),
            };
            let operation = &*limits.operation;
            let name = serde_json::json!([events.service(), side, operation, node]).to_string();
            let gauges = events.with_meters(|meters| meters.quota_gauges(side, node, operation));
            Limiter::new(
                name,
                [side, node, operation].map(String::from),
                gauges,
                stated,
                now,
            )
        };
        let found = self.limiters.find(id, now, Limiter::is_as_good_as_new);
        let limiter = found.unwrap_or_else(|| self.limiters.add(id, new));
        if let Some(store) = limits.shares.as_ref().filter(|_| stated.is_shared) {
            limiter.keep_leased(store, events);
        }
        limiter
    }

    /// About how long the quotas of `node`, whose gate has the id `gate`, would hold a new call back.
    pub(crate) fn expected_wait(
        &self,
        (node, gate): (NodeId, NodeId),
        limits: &Limits,
        demand: Demand,
        now: Instant,
    ) -> Duration {
        let cost = demand.cost.unwrap_or_default();
        let limiter = limits
            .quota
            .and_then(|_| self.limiters.find(gate, now, Limiter::is_as_good_as_new));
        let stated = limiter.map(|limiter| limiter.expected_wait(cost));
        let account = demand.account.filter(|_| limits.paces());
        let paced = account.map(|account| self.account(node, account, now).wait(cost, now));
        stated.max(paced).unwrap_or_default()
    }

    pub(super) fn in_force(&self, is_server: bool) -> Vec<Limit> {
        let (limiters, accounts, now) = (self.limiters.all(), self.accounts.all(), Instant::now());
        let stated = limiters.iter().flat_map(|it| it.in_force(is_server, now));
        let reported = accounts
            .iter()
            .filter(|_| !is_server)
            .flat_map(|it| it.in_force(now));
        stated.chain(reported).collect()
    }

    /// Each stated quota, in the form of a gate.
    pub(crate) fn readings(&self) -> Vec<GateReading> {
        let read = |limiter: &Arc<Limiter>| {
            let [side, node, operation] = limiter.place().clone();
            let (in_flight, waiting, [rate, _, slots]) = limiter.read();
            let concurrency = slots.map(|slots| slots.round() as u32);
            GateReading {
                backlog: 0,
                side: if side == "server" { "server" } else { "client" },
                node,
                operation,
                in_flight,
                waiting,
                concurrency,
                rate,
                stated: (concurrency, rate),
            }
        };
        self.limiters.all().iter().map(read).collect()
    }

    /// Makes the calls that wait for a stated quota look at it again.
    pub(super) fn wake(&self) {
        self.limiters.all().iter().for_each(|it| it.wake_front());
    }
}
