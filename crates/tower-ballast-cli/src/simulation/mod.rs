//! Drives a policy's real layers against a scripted backend, on tokio's paused clock.

mod backend;
mod chart;
mod client;
mod report;
mod run;
mod scenario;
pub(crate) mod scenario_file;
mod strategy;
mod tally;

pub(crate) use run::{Columns, simulate};
