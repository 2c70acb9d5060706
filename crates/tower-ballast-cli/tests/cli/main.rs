//! Runs the real `ballast` binary.

mod check;
mod proxy;
mod simulate;
mod support;
