//! Tower layers that retry, time out and break circuits without repeating unsafe work.
//!
//! Every layer shares two facts. A failure says whether the work may have happened ([`Effect`]), and
//! a request says whether it may be repeated ([`Repeat`]). A call is retried only when its failure is
//! transient, and either the request is safe or nothing was applied.
//!
//! ```
//! use tower::{ServiceBuilder, ServiceExt};
//! use tower_ballast::{FnProtocol, Policies, Repeat};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! // In a program: `Policies::load("config")`, with one TOML file for each service.
//! let policies = Policies::parse("stock", "[retry]\nmax_attempts = 3")?;
//!
//! let stock = ServiceBuilder::new()
//!     .layer(policies.service("stock")?.stack(FnProtocol::new().repeat(|_| Repeat::Safe)))
//!     .service_fn(|item: String| async move { std::io::Result::Ok(item.len()) });
//!
//! assert_eq!(stock.oneshot("rope".to_owned()).await?, 4);
//! # Ok(()) }
//! ```
//!
//! | To wrap | Use |
//! | --- | --- |
//! | an HTTP client | `policies.service(..)?.http_client()` |
//! | an axum `Router` or a hyper service | `policies.service(..)?.http_server()` |
//! | any `Service` | [`ServicePolicy::stack`], with a [`Protocol`] |
//! | an async closure | [`ServicePolicy::call`] |
//! | anything, with no policy file | [`RetryLayer`], [`TimeoutLayer`], [`CircuitBreakerLayer`], [`LimitLayer`] |
//!
//! The inner service must be `Clone`; put a `Buffer` around one that is not. All time is tokio's, so
//! tests can pause it.
//!
//! Futures have no public names, so that they can change: write `<S as Service<Req>>::Future`. In
//! bounds, `IsClone` is `Clone`, and `<Req as SentTo<S>>::Response` is `S::Response`, and its `Then<P>` is `P`.

mod admission;
mod balance;
mod bounds;
pub mod breaker;
mod context;
pub mod credential;
mod engine;
mod event;
pub mod governance;
#[cfg(feature = "http-core")]
pub mod http;
pub mod idempotency;
mod learning;
pub mod limit;
mod local;
#[cfg(ballast_loom)]
#[path = "../../../tests/loom/explore.rs"]
mod models;
mod node;
mod not_send;
mod outcome;
pub mod policy;
mod protocol;
mod queue;
pub mod quota;
pub mod retry;
mod seldom_replaced;
pub mod stack;
pub mod status;
mod support;
mod sync;
pub mod telemetry;
pub mod timeout;

pub use breaker::CircuitBreakerLayer;
pub use context::{Context, Priority, Scoped, Vouched, vouch};
pub use event::{Event, EventKind};
pub use governance::GovernanceLayer;
pub use idempotency::IdempotencyLayer;
pub use limit::LimitLayer;
pub use not_send::{Local, LocalLayer};
pub use outcome::{BoxError, Category, Effect, Error, ErrorKind, Failure, Repeat, Report, Stop};
pub use protocol::{
    Endpoint, FnProtocol, InvalidEndpoint, Names, Opaque, Protocol, Served, Stamp, StreamEnd,
    StreamLimit, Traits,
};
pub use retry::RetryLayer;
pub use stack::{Policies, ServicePolicy};
pub use telemetry::named::{Named, named};
pub use telemetry::sink::{Events, Subscription};
pub use timeout::TimeoutLayer;
