//! Holds calls back until their node has room for them.
//!
//! Under a policy, `[limit]` does this within the stack. [`LimitLayer`] does it
//! for layers that are built by hand. Put it below the retry layer and the breaker, and above
//! the attempt's timeout.
//!
//! ```
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::{CircuitBreakerLayer, FnProtocol, LimitLayer, RetryLayer, TimeoutLayer};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let protocol = FnProtocol::new();
//! let service = ServiceBuilder::new()
//!     .layer(RetryLayer::new(protocol.clone()))
//!     .layer(CircuitBreakerLayer::new(protocol.clone()))
//!     .layer(LimitLayer::new(protocol).max_concurrency(8))
//!     .layer(TimeoutLayer::new(Duration::from_secs(5)))
//!     .service_fn(|n: u32| async move { std::io::Result::Ok(n + 1) });
//!
//! assert_eq!(service.oneshot(1).await?, 2);
//! # Ok(()) }
//! ```
//!
//! Unlike tower's limits, a call waits inside its future, within its deadline and in the order of
//! its [`Priority`](crate::Priority), and holds its slot until its response's body has ended. A call
//! that waits in vain gets [`ErrorKind::Overloaded`](crate::ErrorKind), and was not applied.

mod concurrency;
mod contention;
mod gate;
mod layer;
mod limits;
mod rate;
mod retry_room;
mod service;
mod status;

pub(crate) use contention::LONGEST_QUIET;
pub(crate) use gate::{Gate, GateReading, Slot};
pub use layer::LimitLayer;
pub(crate) use limits::Limits;
pub(crate) use rate::Urgency;
pub use service::Limit;
pub use status::LimitStatus;
