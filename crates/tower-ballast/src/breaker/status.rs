use std::sync::Arc;
use std::time::Duration;

use serde::{Serialize, Serializer};
use tokio::time::Instant;

use super::Chain;
use super::circuit::Circuit;
use crate::event::{BreakerKey, BreakerState};

/// One breaker at one moment. It serializes as the admin router lists it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Status {
    service: Arc<str>,
    kind: &'static str,
    key: BreakerKey,
    state: BreakerState,
    forced: bool,
    failures: u32,
    threshold: u32,
    retry_after: Option<Duration>,
    /// `None` unless it is a waiting breaker.
    waiting: Option<usize>,
    /// For how long it has not been closed, and why.
    opening: Option<(Duration, String)>,
}

impl Status {
    /// In the order of the keys.
    pub(super) fn all(chain: &Chain, circuits: &[Arc<Circuit>]) -> Vec<Status> {
        let (now, service) = (Instant::now(), Arc::<str>::from(chain.events.service()));
        let count = chain.table.open_nodes.count();
        let brake = chain.settings.cluster;
        let threshold = brake.map_or_else(|| chain.threshold(), |b| b.nodes_to_trip(count));
        let of = |circuit: &Arc<Circuit>| {
            let waiting = chain.settings.waits().then(|| circuit.waiting());
            circuit.read(|machine| Status {
                waiting,
                opening: (circuit.opening(machine, &chain.settings))
                    .map(|(at, cause)| (now - at, cause)),
                service: service.clone(),
                kind: chain.settings.kind.word(),
                key: circuit.key.clone(),
                state: machine.state(),
                forced: machine.is_forced(),
                failures: brake.map_or(machine.failures(), |_| count.open as u32),
                threshold,
                retry_after: machine
                    .refusal(&chain.settings, now)
                    .filter(|_| !chain.settings.only_signals()),
            })
        };
        let mut all: Vec<_> = circuits.iter().map(of).collect();
        all.sort_by(|a, b| a.key.names().parts().cmp(&b.key.names().parts()));
        all
    }

    /// The name of the policy.
    pub fn service(&self) -> &str {
        &self.service
    }

    /// Which breaker this is.
    pub fn key(&self) -> &BreakerKey {
        &self.key
    }

    /// Its state. An open breaker turns half-open only when a call arrives after its wait.
    pub fn state(&self) -> BreakerState {
        self.state
    }

    /// Whether an operator is holding it in that state.
    pub fn is_forced(&self) -> bool {
        self.forced
    }

    /// A closed breaker's failures in a row. For a cluster brake, the nodes that are open.
    pub fn failures(&self) -> u32 {
        self.failures
    }

    /// The number of [`failures`](Self::failures) that opens it now.
    pub fn threshold(&self) -> u32 {
        self.threshold
    }

    /// What a call would be told to wait. `None` if it would be admitted.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    /// How long ago it opened. `None` if it is closed.
    pub fn open_for(&self) -> Option<Duration> {
        Some(self.opening.as_ref()?.0)
    }

    /// Why it is not closed, in words such as `20 refused connections`.
    pub fn cause(&self) -> Option<&str> {
        Some(&self.opening.as_ref()?.1)
    }

    /// How many calls are waiting for it.
    pub fn waiting(&self) -> usize {
        self.waiting.unwrap_or(0)
    }
}

impl Serialize for Status {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let names = self.key.names().parts();
        let [node, transport, stage, operation] = names.map(|n| (!n.is_empty()).then_some(n));
        let mut status = serde_json::json!({
            "service": &*self.service,
            "breaker": self.key.breaker(),
            "kind": self.kind,
            "node": node,
            "transport": transport,
            "stage": stage,
            "operation": operation,
            "state": self.state.as_str(),
            "forced": self.forced,
            "failures": self.failures,
            "threshold": self.threshold,
            "retry_after_ms": self.retry_after.map(|wait| wait.as_millis() as u64),
        });
        if let Some(waiting) = self.waiting {
            status["waiting"] = waiting.into();
        }
        if let Some((time, cause)) = &self.opening {
            status["open_for_ms"] = (time.as_millis() as u64).into();
            status["cause"] = cause.as_str().into();
        }
        status.serialize(serializer)
    }
}
