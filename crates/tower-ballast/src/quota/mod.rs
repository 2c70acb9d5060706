//! Quotas that belong to an account, and so to every process that uses it.
//!
//! A call has a [`Cost`] in tokens, and `limit.max_tokens` states how many the calls may spend. With
//! `limit.shared`, each process leases a share of the stated limits from its store.
//!
//! ```
//! use tower_ballast::Policies;
//! use tower_ballast::quota::Cost;
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let search = Policies::parse("search", "limit.max_tokens = '6000/min'")?.service("search")?;
//! let call = search.call().cost(Cost::tokens(50));
//! call.run(|| async { std::io::Result::Ok(()) }).await?;
//! # Ok(()) }
//! ```
//!
//! The other types here are for a store of your own that implements [`Shares`].

mod allowance;
mod bucket;
mod cost;
mod lease;
mod limiter;
mod pace;
mod paced;
mod share;
mod tokens;

pub(crate) use allowance::Stated;
pub use cost::Cost;
pub(crate) use cost::Demand;
pub(crate) use lease::MemoryShares;
pub use lease::Shares;
pub(crate) use limiter::{Limiter, QuotaPermit};
pub(crate) use pace::Reading;
#[cfg(feature = "http-core")]
pub(crate) use pace::Unit;
pub(crate) use paced::{PacePermit, PacedAccount};
pub use share::{Claim, Grant, Lease, Parts};
pub use tokens::TokenQuota;
