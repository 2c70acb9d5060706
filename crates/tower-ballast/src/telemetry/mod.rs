//! Spans, metrics and the run summary.
//!
//! The layers write to the [`tracing`] and [`metrics`] facades, and do no such work until a
//! subscriber or a recorder is installed. The `tower-ballast-otel` crate installs both.
//!
//! A [`Tally`] needs neither. It counts events as they happen, and gives a [`RunSummary`].
//!
//! ```
//! use std::io;
//! use tower_ballast::{Context, Policies, Repeat};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let policies = Policies::parse("warehouse", "[retry]\nmax_attempts = 3")?;
//! let tally = policies.tally();
//!
//! let load = policies.service("warehouse")?.call().repeat(Repeat::Safe);
//! let load = load.run(|| async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionReset)) });
//! assert!(Context::current().with_run_id("nightly").scope(load).await.is_err());
//!
//! let summary = tally.run("nightly").expect("fewer than 10,000 runs");
//! assert_eq!((summary.retry_attempts, summary.retry_failures), (2, 1));
//! println!("{}", serde_json::to_string_pretty(&summary)?);
//! # Ok(()) }
//! ```

mod attempt;
mod call;
mod exporter;
#[cfg(feature = "http-core")]
pub(crate) mod http;
mod labels;
mod meters;
pub(crate) mod named;
mod outcome;
#[cfg(feature = "http-core")]
mod propagation;
pub(crate) mod sink;
mod spans;
mod summary;
mod tally;

pub(crate) use attempt::AttemptTelemetry;
pub(crate) use call::CallTelemetry;
pub(crate) use meters::{Counted, LimitGauges, QuotaGauges};
#[cfg(feature = "http-core")]
pub use propagation::{Propagator, set_propagator};
pub(crate) use sink::{Events, Subscription};
pub use summary::{BackoffParameters, RunSummary};
pub use tally::Tally;
