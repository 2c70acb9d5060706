//! Jobs with real child processes, on SQLite.
#![cfg(unix)]

mod approvals;
mod consent;
mod crashes;
mod gate;
mod inputs;
mod job_files;
mod lineage;
mod replays;
mod rollbacks;
mod running;
mod site;
mod stories;
mod tiers;
