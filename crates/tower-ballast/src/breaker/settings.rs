use std::sync::Arc;
use std::time::Duration;

use super::Table;
use crate::event::Events;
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

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) key: Vec<KeyPart>,
    pub(crate) failure_threshold: u32,
    pub(crate) failure_rate: Option<f64>,
    pub(crate) window: u32,
    pub(crate) recovery_timeout: Duration,
    pub(crate) half_open_max_calls: u32,
    pub(crate) success_threshold: u32,
    pub(crate) slow_after: Duration,
    pub(crate) max_keys: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            key: vec![KeyPart::Node],
            failure_threshold: 5,
            failure_rate: None,
            window: 100,
            recovery_timeout: Duration::from_secs(300),
            half_open_max_calls: 3,
            success_threshold: 2,
            slow_after: Duration::from_secs(5),
            max_keys: 10_000,
        }
    }
}

impl Settings {
    /// Those of `names` that the breakers are keyed by.
    #[inline]
    pub(super) fn key_of<'a>(&self, names: Names<'a>) -> Names<'a> {
        self.key.iter().fold(Names::new(), |key, part| match part {
            KeyPart::Node => key.with_node(names.node),
            KeyPart::Transport => key.with_transport(names.transport),
            KeyPart::Stage => key.with_stage(names.stage),
            KeyPart::Operation => key.with_operation(names.operation),
        })
    }

    /// How long a probe may hold its slot. It matters only where no timeout ends a hung call.
    pub(super) fn probe_limit(&self) -> Duration {
        self.recovery_timeout.max(self.slow_after.saturating_mul(2))
    }
}

/// All that a call needs, behind one reference count. The table outlives a change of settings.
#[derive(Debug)]
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) table: Arc<Table>,
    pub(crate) events: Events,
}
