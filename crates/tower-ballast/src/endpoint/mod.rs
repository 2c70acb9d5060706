//! What the calls of one layer or policy share about each node.

mod budget;
mod pause;
mod record;
mod table;

pub(crate) use budget::Budget;
pub(crate) use pause::{PROBE_INTERVAL, PauseDecision, Warmup};
pub(crate) use record::Endpoint;
pub(crate) use table::{Endpoints, NodeId};
