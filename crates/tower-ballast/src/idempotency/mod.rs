//! Runs keyed work once, and gives every repeat the first result.
//!
//! ```
//! use tower_ballast::{Policies, idempotency::MemoryStore};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), tower_ballast::BoxError> {
//! let policies = Policies::parse("billing", "[idempotency]\nscope = 'none'")?
//!     .with_store(MemoryStore::new(10_000, 64 << 20));
//! let billing = policies.service("billing")?;
//!
//! let invoice = |number| move || async move { std::io::Result::Ok(number) };
//! assert_eq!(billing.call().run_once("2026-11", invoice(1)).await?, 1);
//! assert_eq!(billing.call().run_once("2026-11", invoice(2)).await?, 1);
//! policies.shutdown().await;
//! # Ok(()) }
//! ```
//!
//! The claim, the work and storing the result run in a task of their own. A caller that times out or
//! hangs up ends only its wait, and its retry finds the result. Before the process exits, wait for
//! those tasks with [`Policies::shutdown`](crate::Policies::shutdown).
//!
//! A result goes only to the same request, with the same credentials.
//!
//! Work that failed without effect frees its key. Work that may have happened leaves the key
//! *unknown*: free to run again if the request is safe to repeat, and otherwise blocked until it is
//! [resolved](Store::resolve). If the store is down, the work does not run.
//!
//! [`IdempotencyLayer`] goes above a retry layer, so that all attempts share one claim. Below one it
//! also works: tell that layer that the upstream honors keys, and a retry after a timeout waits for
//! the first attempt's result. A call with no key passes straight through.
//!
//! A [`MemoryStore`] forgets on restart. `tower-ballast-store` has SQLite and PostgreSQL.

mod call;
mod claim_request;
mod claiming;
mod codec;
#[cfg(any(test, feature = "conformance"))]
pub mod conformance;
mod exact;
mod future;
mod json;
mod layer;
mod lease;
mod memory;
mod owner;
mod plan;
mod record;
mod refusal;
mod service;
mod store;
mod tasks;
mod terms;
mod trail;

pub(crate) use call::KeyedCall;
use claim_request::{Acquired, ClaimRequest};
pub(crate) use codec::after_format;
pub use codec::{Codec, NoCodec};
pub use json::JsonCodec;
pub(crate) use json::from_json;
pub use layer::IdempotencyLayer;
pub use lease::Lease;
pub(crate) use lease::check_may_begin;
pub use memory::MemoryStore;
pub(crate) use owner::Owner;
pub(crate) use plan::KeyPlan;
pub use plan::Scope;
pub use record::{Claim, Ending, Filter, Fingerprint, Key, Record, State};
pub(crate) use refusal::Refusal;
#[cfg(feature = "http-core")]
pub(crate) use refusal::TooLong;
pub use service::Idempotency;
pub use store::{Claimed, Store};
pub(crate) use tasks::KeyedTasks;
pub use terms::Field;
pub use trail::Trail;
