//! Jobs with real child processes, on SQLite.
#![cfg(unix)]

mod approvals;
mod cleaning;
mod consent;
mod crashes;
mod environment;
mod files;
mod gate;
mod inputs;
mod job_files;
mod lineage;
mod logs;
mod params;
mod publishing;
mod replays;
mod resuming;
mod reuse;
mod rollbacks;
mod running;
mod secrets;
mod site;
mod stories;
mod tiers;
mod tools;
mod twins;
