use std::sync::Arc;

use super::breakers::Tables;
use super::endpoints::Sets;
use super::keys::Keys;
use crate::node::Nodes;
use crate::telemetry::Events;

/// What a service's calls share. It is kept apart from the settings, so that reloading keeps it.
#[derive(Debug)]
pub(super) struct State {
    pub(super) events: Events,
    pub(super) keys: Keys,
    pub(super) nodes: Arc<Nodes>,
    pub(super) breakers: Tables,
    pub(super) sets: Sets,
}
