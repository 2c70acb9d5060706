//! Durable state for tower-ballast, in SQLite or PostgreSQL.
//!
//! Open one [`Database`] and share it: every kind of record lives in it, in tables whose names
//! start with `ballast_`.

#[cfg(not(any(feature = "sqlite", feature = "postgres")))]
compile_error!("tower-ballast-store needs the feature `sqlite`, `postgres` or both");

mod consent;
mod db;
mod error;
mod keys;
pub mod ledger;
pub mod outbox;
#[doc(hidden)]
pub mod runs;
mod shares;

pub use consent::{ConsentStore, Purged};
pub use db::Database;
pub use error::{Error, ErrorKind};
pub use keys::{Decision, KeyStore};
pub use ledger::LedgerStore;
