//! Bounds a call in time, and passes the deadline on.
//!
//! ```
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::{Effect, ErrorKind, TimeoutLayer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! let service = ServiceBuilder::new()
//!     .layer(TimeoutLayer::new(Duration::from_secs(5)))
//!     .service_fn(|()| std::future::pending::<Result<(), std::io::Error>>());
//!
//! let error = service.oneshot(()).await.unwrap_err();
//! assert_eq!((error.kind(), error.effect()), (ErrorKind::Timeout, Effect::Unknown));
//! # }
//! ```
//!
//! # Place in the stack
//!
//! Below a [`RetryLayer`](crate::RetryLayer) it bounds each attempt. Above one it bounds the attempts
//! and sleeps together, and the retry layer takes no sleep that would pass it. Use both.
//!
//! # Deadlines
//!
//! A deadline only ever shortens. The layer keeps the earliest of its own limit, the ambient
//! [`Context`](crate::Context)'s deadline and any that the request carries, and makes that the ambient
//! deadline for everything inside. A call whose deadline has passed is not sent.
//!
//! Waiting in `poll_ready` is not timed, so that load shedding and balancing work above the layer.
//! [`RetryLayer::wait_for_ready`](crate::RetryLayer::wait_for_ready) moves that wait under the
//! deadline.

mod future;
mod layer;
mod limit;
mod service;
mod tick;
mod timer;

pub use layer::TimeoutLayer;
pub(crate) use limit::TimeLimit;
pub use service::Timeout;
pub(crate) use timer::Timer;
