//! Resilience layers for tower.
