//! What a run tells other systems about itself.

pub(crate) mod attestation;
pub(crate) mod lineage;
pub(crate) mod trace;

/// This crate, as a package URL.
const PRODUCER: &str = concat!(
    "pkg:cargo/",
    env!("CARGO_PKG_NAME"),
    "@",
    env!("CARGO_PKG_VERSION")
);
