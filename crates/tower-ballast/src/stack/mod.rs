//! The layers assembled from a policy file.
//!
//! Outermost first: the total timeout, governance, idempotency, retry, governance again, the
//! circuit breaker and the attempt timeout.

mod assembly;
mod call;
mod dials;
mod domains;
mod failover;
mod governance;
mod keys;
mod plans;
mod policies;
mod registry;
mod reload;
mod service_policy;

pub use assembly::{Stack, StackLayer};
pub use call::Call;
pub use failover::Failover;
#[cfg(feature = "http")]
pub(crate) use plans::Side;
pub use policies::Policies;
pub use registry::BreakerRegistry;
pub use reload::Watch;
pub use service_policy::ServicePolicy;
