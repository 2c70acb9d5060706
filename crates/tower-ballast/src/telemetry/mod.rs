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

mod attempts;
mod call;
#[cfg(feature = "http")]
pub(crate) mod http;
mod labels;
mod meters;
mod observed;
#[cfg(feature = "http")]
mod propagation;
mod spans;
mod summary;
mod tally;

pub(crate) use attempts::AttemptsWatch;
pub(crate) use labels::public_node;
pub(crate) use meters::{CountedOpen, MeterCache};
pub(crate) use observed::Observed;
#[cfg(feature = "http")]
pub use propagation::{Propagator, set_propagator};
pub(crate) use spans::note_transport;
pub use summary::{BackoffParameters, RunSummary};
pub(crate) use tally::Tallies;
pub use tally::Tally;

use crate::event::{EventKind, Events};
use crate::outcome::Report;
use crate::protocol::Names;

/// Whether anything may be listening. This is all that a call pays when nothing is.
#[inline]
fn is_on() -> bool {
    spans::may_be_enabled() || meters::recorder_id().is_some()
}

/// Passes an event to the metrics and to the span of its call.
pub(crate) fn observe(events: &Events, kind: &EventKind) {
    // These belong to no service, and would register the series of a nameless one.
    if matches!(
        kind,
        EventKind::PolicyReloaded | EventKind::PolicyRejected { .. }
    ) {
        return;
    }
    if let Some(meters) = events.meters() {
        meters.count_event(kind, events.role());
    }
    if let EventKind::Failed { report } = kind {
        spans::note_give_up(report);
    }
}

/// Gives a call that was refused before any stack saw it its span, its metrics and its event.
pub(crate) fn observe_refusal(events: &Events, names: Names<'_>, report: &Report) {
    let watch = call::CallWatch::begin(events, names);
    let entered = watch.as_ref().map(|watch| watch.span.enter());
    events.emit(EventKind::Failed {
        report: report.clone(),
    });
    drop(entered);
    if let Some(watch) = watch {
        watch.end(Some(report.failure()));
    }
}
