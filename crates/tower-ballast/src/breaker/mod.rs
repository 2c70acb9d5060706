//! Stops calling a backend that keeps failing, and finds out when it has recovered.
//!
//! ```
//! use std::io;
//! use std::time::Duration;
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::{CircuitBreakerLayer, ErrorKind, Opaque};
//!
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! let timed = CircuitBreakerLayer::new(Opaque).recovery_timeout(Duration::from_secs(30));
//! let service = ServiceBuilder::new()
//!     .layer(timed.failure_threshold(2))
//!     .service_fn(|()| async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused)) });
//!
//! for expected in [ErrorKind::Service, ErrorKind::Service, ErrorKind::BreakerOpen] {
//!     assert_eq!(service.clone().oneshot(()).await.unwrap_err().kind(), expected);
//! }
//! # }
//! ```
//!
//! That is a *timed* breaker, which refuses calls while it is open. With no setting for recovery the
//! layer is a *waiting* breaker, which most services need. It holds calls through a short outage, sends
//! one of them as a probe at least once a second, and closes at the first success.
//!
//! There is one breaker for each key, by default for each node. Every service made from one layer,
//! or from its clones, shares them.
//!
//! # What counts
//!
//! A failure counts when its [`Category`](crate::Category) says so: the caller's own errors,
//! throttling, warm-up and local refusals never do. A wait that the caller cut short, by a deadline or
//! by dropping the call, counts only once it has lasted
//! [`slow_after`](CircuitBreakerLayer::slow_after). So an impatient caller cannot open the breaker,
//! and a hung backend cannot escape it.
//!
//! # Place in the stack
//!
//! Below the retry layer, so that it sees every attempt. A [`TimeoutLayer`](crate::TimeoutLayer) is
//! counted whether it is above or below. Put it below, so that waiting uses none of an attempt's time.
//!
//! # Beyond one layer
//!
//! A policy's `[breakers.NAME]` sections put several breakers in a call's way. [`Breaker`] guards
//! code that is not a `Service` and supervises tasks, and
//! [`Policies::breakers`](crate::Policies::breakers) inspects and forces them all.

mod chain;
mod circuit;
mod counts;
mod future;
mod handle;
mod layer;
mod machine;
#[cfg(ballast_loom)]
#[path = "../../../../tests/loom/breaker.rs"]
mod models;
mod open_nodes;
mod outage;
mod permit;
mod service;
mod settings;
mod status;
mod supervise;
mod table;
mod waiting;

pub(crate) use chain::Chain;
pub use future::ResponseFuture;
pub use handle::{Breaker, Permit};
pub use layer::CircuitBreakerLayer;
pub(crate) use open_nodes::OpenNodes;
pub(crate) use permit::BreakerPermit;
pub use service::CircuitBreaker;
pub use settings::KeyPart;

use crate::policy::BreakerSettings;
pub use status::Status;
pub(crate) use table::Table;

pub use crate::event::{BreakerKey, BreakerState};
pub(crate) use machine::LONGEST_PROBE_GAP;
