//! What is wrong now, and the figures of the last minutes.
//!
//! Every service keeps them, with no subscriber or recorder. `ballast status` prints a [`Snapshot`], and
//! the admin router serves it as a page and as JSON.
//!
//! ```
//! use std::io;
//! use tower_ballast::Policies;
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let policies = Policies::parse("warehouse", "")?;
//! let load = policies.service("warehouse")?.call().node("db:5432");
//! let _ = load.run(|| async { Err::<(), _>(io::Error::from(io::ErrorKind::TimedOut)) }).await;
//!
//! let status = policies.status();
//! assert_eq!(status.troubles[0].sentence, "every call has been failing for 0 s: 1 timeout");
//! assert_eq!(status.services[0].endpoints[0].attempts.codes["ReadTimeoutError"], 1);
//! println!("{status}");
//! # Ok(()) }
//! ```

mod books;
mod causes;
mod lane;
#[cfg(feature = "axum-08")]
pub(crate) mod page;
mod recorder;
mod series;
mod snapshot;
mod text;
mod trouble;

pub(crate) use causes::Causes;
pub(crate) use recorder::{Destination, Recorder, Wait};
pub use snapshot::{EndpointStatus, Figures, History, Limit, ServiceStatus, Snapshot, Trouble};
pub(crate) use text::age;
pub(crate) use trouble::Kind;
