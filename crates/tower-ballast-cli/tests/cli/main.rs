//! Runs the real `ballast` binary.

mod check;
mod governance;
mod jobs;
mod outbox;
mod proxy;
mod simulate;
mod support;
