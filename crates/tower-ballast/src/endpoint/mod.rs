//! What the calls of one layer or policy share about each node, and the sets that nodes come in.

mod budget;
mod concurrency;
mod gate;
mod limits;
mod load;
mod nodes;
mod pause;
mod quotas;
mod rate;
mod record;
mod set;
mod table;

pub(crate) use budget::Bucket;
pub(crate) use gate::{Gate, GateReading, Slot};
pub(crate) use limits::Limits;
pub(crate) use load::{Load, LoadGuard};
pub(crate) use nodes::Nodes;
pub(crate) use pause::{PROBE_INTERVAL, PauseDecision};
pub(crate) use record::NodeRecord;
pub(crate) use set::{EndpointSet, Member};
pub(crate) use table::NodeId;
