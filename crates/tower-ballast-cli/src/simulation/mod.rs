//! Drives a policy's real layers against a scripted backend, on tokio's paused clock.

mod backend;
mod chart;
mod report;
mod run;
mod scenario;
mod tally;

pub(crate) use run::simulate;
pub(crate) use scenario::Scenario;
