//! The sidecar proxy that `ballast proxy` runs: listeners, a policy's client stack for each service, and pools of
//! upstream connections.
//!
//! [`RouteOptions::plan`] reads what to serve from each policy's `[proxy]`, and [`Server::start`] serves it.
//!
//! ```
//! use tower_ballast::Policies;
//! use tower_ballast::policy::PolicySet;
//! use tower_ballast_proxy::{LimitOptions, RouteOptions, Server};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let set = PolicySet::parse("weather", "proxy = { listen = '127.0.0.1:0', upstream = 'http://127.0.0.1:8000' }")?;
//! let plans = RouteOptions::default().plan(&set)?;
//! let limits = LimitOptions::default().apply()?;
//! let mut server = Server::start(&plans, &Policies::from(set), &limits, None).await?;
//! println!("{}", server.announcements().join("\n"));
//!
//! server.close().await;
//! server.drained().await;
//! # Ok(()) }
//! ```

mod access_log;
mod admin;
mod caller;
mod declaration;
mod delivery;
mod error;
mod forward;
mod headers;
mod limits;
mod links;
mod listener;
mod log_queue;
mod plan;
mod refusal;
mod routes;
mod server;
mod socket;
mod tls;
mod tunnel;
mod upstream;
mod watchdog;
mod when_woken;
mod wire;
mod workers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use access_log::AccessLog;
pub use admin::serve_admin;
pub use error::Error;
pub use limits::{LimitOptions, Limits};
pub use log_queue::LogQueue;
pub use plan::{RouteOptions, ServicePlan, check_tls_files, host_and_port};
pub use server::Server;
pub use upstream::Upstream;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
