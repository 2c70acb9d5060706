//! Runs the real `ballast` binary.

mod check;
mod support;
