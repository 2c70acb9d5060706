//! What the keys of `[breaker]` mean.

use std::time::Duration;

use super::open_nodes::OpenNodeCount;
use crate::policy::{BrakeMode, BreakerSettings, ClusterSettings, OnOpen};
use crate::protocol::Names;

/// One of a request's [`Names`] that breakers can be keyed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyPart {
    /// The machine or endpoint.
    Node,
    /// The way to the node.
    Transport,
    /// The pipeline stage.
    Stage,
    /// The kind of work.
    Operation,
}

impl ClusterSettings {
    /// Compares shares, because a share turned into a count of nodes would have to be rounded.
    pub(super) fn trips(self, count: OpenNodeCount) -> bool {
        count.nodes >= self.min_nodes && count.open_share() >= self.open_share
    }

    pub(super) fn nodes_to_trip(self, count: OpenNodeCount) -> u32 {
        let nodes = count.nodes.max(self.min_nodes);
        let trips = |open: &usize| self.trips(OpenNodeCount { open: *open, nodes });
        (1..nodes).find(trips).unwrap_or(nodes) as u32
    }
}

impl BreakerSettings {
    /// Whether an open breaker probes often, and its callers may wait for it.
    #[inline]
    pub(crate) fn waits(&self) -> bool {
        self.on_open == OnOpen::Wait
    }

    /// Those of `names` that the breakers are keyed by.
    #[inline]
    pub(super) fn key_of<'a>(&self, names: Names<'a>) -> Names<'a> {
        let mut key = Names::new();
        for part in &self.key {
            match part {
                KeyPart::Node => key.node = names.node,
                KeyPart::Transport => key.transport = names.transport,
                KeyPart::Stage => key.stage = names.stage,
                KeyPart::Operation => key.operation = names.operation,
            }
        }
        key
    }

    /// Whether `names` are exactly those that the breakers are keyed by.
    pub(super) fn is_whole_key(&self, names: Names<'_>) -> bool {
        use KeyPart::{Node, Operation, Stage, Transport};
        let keyed = [Node, Transport, Stage, Operation].map(|part| self.key.contains(&part));
        names.parts().map(|name| !name.is_empty()) == keyed
    }

    /// Whether this is a brake that stands in the way of no call.
    pub(crate) fn only_signals(&self) -> bool {
        self.cluster
            .is_some_and(|brake| brake.mode == BrakeMode::Signal)
    }

    /// How long a probe may hold its slot. It matters only where no timeout ends a hung call.
    pub(super) fn probe_limit(&self) -> Duration {
        self.recovery_timeout.max(self.slow_after.saturating_mul(2))
    }
}
