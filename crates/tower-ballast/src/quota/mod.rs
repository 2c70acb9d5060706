//! Quotas that belong to an account, and so to every process that uses it.

#![allow(dead_code, unused_imports, unreachable_pub)]

mod allowance;
mod bucket;
mod cost;
mod lease;
mod pace;
mod share;
mod tokens;

pub use cost::Cost;
pub use lease::Shares;
pub(crate) use pace::{Reading, Unit};
pub use share::{Claim, Grant, Lease, Parts};
pub use tokens::TokenQuota;
