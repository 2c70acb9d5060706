//! Runs the real `ballast` binary.

mod check;
mod governance;
mod proxy;
mod simulate;
mod support;
