//! Runs keyed work once, and gives every repeat the first result.

#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
mod memory;
mod record;
mod settings;
mod store;

pub use self::{
    memory::MemoryStore,
    record::{Claim, Ending, Filter, Fingerprint, Key, Record, State},
    store::{Claimed, Store, StoreError},
};
