//! Resilience layers for tower.

pub mod idempotency;
