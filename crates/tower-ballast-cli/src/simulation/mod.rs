//! Drives a policy's real layers against a scripted backend, on tokio's paused clock.

mod backend;
mod chart;
mod client;
mod report;
mod run;
mod scenario;
mod strategy;
mod tally;

pub(crate) use run::{Columns, simulate};
pub(crate) use scenario::Scenario;
