//! What travels with a call: the ambient [`Context`], and the hand-over between our own layers.

mod ambient;
mod call;
pub(crate) mod local;

pub use ambient::{Context, Scoped};
pub(crate) use ambient::{deadline, earliest, within_deadline};
pub(crate) use call::{Call, CallId, Expiry, Progress};
