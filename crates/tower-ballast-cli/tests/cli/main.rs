//! Runs the real `ballast` binary.

mod check;
mod governance;
#[cfg(unix)]
mod jobs;
mod outbox;
mod proxy;
mod setup;
mod simulate;
mod support;
