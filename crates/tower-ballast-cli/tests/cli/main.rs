//! Runs the real `ballast` binary.

mod check;
#[cfg(unix)]
mod flags;
mod governance;
#[cfg(unix)]
mod jobs;
#[cfg(unix)]
mod manual;
mod outbox;
mod proxy;
mod setup;
mod simulate;
mod support;
