use serde::Serialize;

use super::GateReading;
use crate::node::Nodes;

/// One node's limits at one moment. It serializes as the admin router lists it.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct LimitStatus {
    service: String,
    #[serde(flatten)]
    gate: GateReading,
}

impl LimitStatus {
    pub(crate) fn all(service: &str, nodes: &Nodes) -> Vec<Self> {
        let mut gates: Vec<_> = nodes
            .gates()
            .iter()
            .filter_map(|gate| gate.read())
            .chain(nodes.quotas.readings())
            .collect();
        gates.sort_by_cached_key(|gate| (gate.side, gate.node.clone(), gate.operation.clone()));
        gates
            .into_iter()
            .map(|gate| Self {
                service: service.to_owned(),
                gate,
            })
            .collect()
    }

    /// The node. It is empty for a server's own limits.
    pub fn node(&self) -> &str {
        &self.gate.node
    }

    /// The attempts that hold a slot.
    pub fn in_flight(&self) -> u32 {
        self.gate.in_flight
    }

    /// The calls that wait for any of these limits.
    pub fn waiting(&self) -> usize {
        self.gate.waiting
    }

    /// Those of them that wait for a learned rate. They have a queue, and a `max_waiting`, of their own.
    pub fn waiting_for_learned_rate(&self) -> usize {
        self.gate.backlog
    }

    /// The concurrency limit in force, stated or learned.
    pub fn concurrency(&self) -> Option<u32> {
        self.gate.concurrency
    }

    /// The rate limit in force, stated or learned, in attempts a second.
    pub fn rate(&self) -> Option<f64> {
        self.gate.rate
    }
}
