//! What the calls of one layer or policy share about each node: its retry budget, its pause, and
//! which limits and quotas it has.

mod budget;
mod nodes;
mod pause;
mod quotas;
mod record;
mod table;
mod watch;

pub(crate) use budget::Bucket;
pub(crate) use nodes::Nodes;
pub(crate) use pause::{PROBE_INTERVAL, PauseDecision};
pub(crate) use record::NodeRecord;
pub(crate) use table::NodeId;
pub(crate) use watch::Watch;
