//! What travels with a call: the ambient [`Context`], and the link between our own layers.

mod ambient;
mod inherited;
mod link;
mod vouch;

pub use ambient::{Context, Priority, Scoped};
pub(crate) use ambient::{deadline, earliest, has_expired, within_deadline};
#[cfg(feature = "http-core")]
pub(crate) use link::is_lending;
pub(crate) use link::{Link, Offer, pass_offer_on, poll_ready, withdraw_offer};
pub use vouch::{Vouched, vouch};
