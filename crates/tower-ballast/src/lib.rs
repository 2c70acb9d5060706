//! Resilience layers for tower.

pub mod idempotency;
pub mod policy;
