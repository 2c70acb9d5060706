//! What the calls of one layer or policy share about each node, and the sets that nodes come in.

mod budget;
mod concurrency;
mod contention;
mod gate;
mod limits;
mod load;
mod nodes;
mod pause;
mod quotas;
mod rate;
mod record;
mod retry_room;
mod set;
mod table;
mod watch;

pub(crate) use budget::Bucket;
pub(crate) use gate::{Gate, GateReading, Slot};
pub(crate) use limits::Limits;
pub(crate) use load::{Load, LoadGuard};
pub(crate) use nodes::Nodes;
pub(crate) use pause::{PROBE_INTERVAL, PauseDecision};
pub(crate) use rate::Urgency;
pub(crate) use record::NodeRecord;
pub(crate) use set::{EndpointSet, Member};
pub(crate) use table::NodeId;
