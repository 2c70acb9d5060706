//! Checks a call before anything is sent, and records it in a ledger.

mod gate;
mod ledger;

pub use gate::{Attempt, Consents, Gate, Verdict};
pub use ledger::{Entry, Ledger};

pub use crate::protocol::{Declaration, Digest, DigestFuture};
