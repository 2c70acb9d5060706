//! The layers assembled from a policy file.
//!
//! One function runs each call. It applies, outermost first: the total timeout, governance,
//! idempotency, retry, governance again, the circuit breaker and the attempt timeout.

mod assembly;
mod breakers;
mod call;
mod endpoints;
mod failover;
mod governance;
mod keys;
mod policies;
mod registry;
mod reload;
mod service_policy;
mod state;
mod status;
mod version;

pub use assembly::{Stack, StackLayer};
pub use call::{Call, Lent, Once, Target};
pub use failover::Failover;
pub use policies::Policies;
pub use registry::BreakerRegistry;
pub use reload::Watch;
pub use service_policy::ServicePolicy;
