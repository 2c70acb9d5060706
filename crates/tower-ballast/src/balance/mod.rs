//! Sets of endpoints, and the choice of one by its load.

mod load;
mod set;

pub(crate) use load::{Load, LoadGuard};
pub(crate) use set::{EndpointSet, Member};
