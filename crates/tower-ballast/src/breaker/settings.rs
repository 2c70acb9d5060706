use std::time::Duration;

use super::open_nodes::OpenNodeCount;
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

/// The parts that a layer's breakers are keyed by.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct KeyParts([bool; 4]);

impl KeyParts {
    #[inline]
    pub(crate) fn contains(self, part: KeyPart) -> bool {
        self.0[part as usize]
    }

    pub(crate) fn with(mut self, part: KeyPart) -> Self {
        self.0[part as usize] = true;
        self
    }
}

impl FromIterator<KeyPart> for KeyParts {
    fn from_iter<I: IntoIterator<Item = KeyPart>>(parts: I) -> Self {
        parts.into_iter().fold(Self::default(), Self::with)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct BreakerSettings {
    /// The policy's word for it, which is only shown.
    pub(crate) kind: &'static str,
    pub(crate) key: KeyParts,
    /// An open breaker probes often, and its callers may wait for it.
    pub(crate) waits: bool,
    pub(crate) failure_threshold: u32,
    /// The threshold when every node is open. It moves there in a straight line.
    pub(crate) degraded_threshold: Option<u32>,
    pub(crate) failure_rate: Option<f64>,
    pub(crate) window: u32,
    pub(crate) recovery_timeout: Duration,
    pub(crate) recovery_jitter: f64,
    pub(crate) half_open_max_calls: u32,
    pub(crate) success_threshold: u32,
    pub(crate) slow_after: Duration,
    pub(crate) max_keys: usize,
    pub(crate) brake: Option<Brake>,
    pub(crate) restarts: Restarts,
}

/// Makes a breaker follow the share of open nodes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Brake {
    pub(crate) open_share: f64,
    pub(crate) min_nodes: usize,
    pub(crate) blocks: bool,
}

impl Brake {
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

/// How a supervised task is restarted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Restarts {
    pub(crate) delay: Duration,
    pub(crate) stable_after: Duration,
}

impl Default for Restarts {
    fn default() -> Self {
        Self {
            delay: Duration::from_secs(1),
            stable_after: Duration::from_secs(60),
        }
    }
}

impl Default for BreakerSettings {
    fn default() -> Self {
        Self {
            kind: "node",
            key: KeyParts::default().with(KeyPart::Node),
            waits: false,
            failure_threshold: 5,
            degraded_threshold: None,
            failure_rate: None,
            window: 100,
            recovery_timeout: Duration::from_secs(300),
            recovery_jitter: 0.0,
            half_open_max_calls: 3,
            success_threshold: 2,
            slow_after: Duration::from_secs(5),
            max_keys: 10_000,
            brake: None,
            restarts: Restarts::default(),
        }
    }
}

impl BreakerSettings {
    /// Those of `names` that the breakers are keyed by.
    #[inline]
    pub(super) fn key_of<'a>(&self, names: Names<'a>) -> Names<'a> {
        let keep = |part, name| if self.key.contains(part) { name } else { "" };
        Names {
            node: keep(KeyPart::Node, names.node),
            transport: keep(KeyPart::Transport, names.transport),
            stage: keep(KeyPart::Stage, names.stage),
            operation: keep(KeyPart::Operation, names.operation),
        }
    }

    /// Whether `names` are exactly those that the breakers are keyed by.
    pub(super) fn is_whole_key(&self, names: Names<'_>) -> bool {
        names.parts().map(|name| !name.is_empty()) == self.key.0
    }

    /// Whether this is a brake that stands in the way of no call.
    pub(crate) fn only_signals(&self) -> bool {
        self.brake.is_some_and(|brake| !brake.blocks)
    }

    /// How long a probe may hold its slot. It matters only where no timeout ends a hung call.
    pub(super) fn probe_limit(&self) -> Duration {
        self.recovery_timeout.max(self.slow_after.saturating_mul(2))
    }
}
