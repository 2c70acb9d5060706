//! Quotas that belong to an account, and so to every process that uses it.

#![allow(dead_code, unused_imports, unreachable_pub)]

mod allowance;
mod bucket;
mod cost;
mod pace;
mod share;

pub use cost::Cost;
pub(crate) use pace::{Reading, Unit};
