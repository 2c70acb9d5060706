//! Tries a failed call again, when that is safe and may help.
//!
//! ```
//! use std::io;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::{Effect, Failure, FnProtocol, RetryLayer, Stop};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! // A charge is not safe to repeat. But this service does nothing before it has connected.
//! let protocol = FnProtocol::new().classify(|result| {
//!     let kind = result.err()?.downcast_ref::<io::Error>()?.kind();
//!     let unsent = Failure::transient("Refused").with_effect(Effect::NotApplied);
//!     (kind == io::ErrorKind::ConnectionRefused).then_some(unsent)
//! });
//! let charge = ServiceBuilder::new()
//!     .layer(RetryLayer::new(protocol).max_attempts(3))
//!     .service_fn(|fault: io::ErrorKind| async move { Err::<(), _>(io::Error::from(fault)) });
//!
//! let never_sent = charge.clone().oneshot(io::ErrorKind::ConnectionRefused).await.unwrap_err();
//! assert_eq!((never_sent.attempts(), never_sent.stop()), (3, Some(Stop::Attempts)));
//!
//! let maybe_done = charge.oneshot(io::ErrorKind::ConnectionReset).await.unwrap_err();
//! assert_eq!((maybe_done.attempts(), maybe_done.is_outcome_unknown()), (1, true));
//! # }
//! ```
//!
//! # When it retries
//!
//! The failure must be transient, and either the request is [`Repeat::Safe`](crate::Repeat) or the
//! attempt was [`Effect::NotApplied`](crate::Effect). [`Stop`](crate::Stop) lists every other reason
//! to stop. When retries end on a response, such as a 503, the caller gets that response.
//!
//! # How long it sleeps
//!
//! For a uniformly random time up to `min(max_delay, base_delay * 2^n)`, with n = 0 before the first
//! retry, added to any wait that the backend asked for. A sleep that would pass the deadline is not
//! taken: the caller gets the real failure at once.
//!
//! # Why it cannot cause a storm
//!
//! Each node has a budget, shared by every service made from the layer or its clones. And retries do
//! not multiply: a failure on which one layer gave up is marked, and no layer further out retries it.

mod layer;
mod service;

pub use layer::RetryLayer;
pub use service::Retry;
