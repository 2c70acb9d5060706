//! The connection, and the tools with which the other modules use it.
//!
//! To add a kind of record: put `migrations/NAME_1.sql` in [`migrate::COMPONENTS`], write each
//! query once with [`sql`], and run it on [`Database::read`] or [`Database::begin`]. What is on a
//! call's path goes through a [`Batcher`], so that concurrent calls share a statement and a commit.

mod backend;
mod batch;
mod conn;
mod database;
#[cfg(feature = "sqlite")]
mod files;
mod limits;
mod location;
mod migrate;
#[cfg(feature = "sqlite")]
mod network;
#[cfg(feature = "postgres")]
mod postgres;
mod query;
#[cfg(feature = "sqlite")]
mod sqlite;

pub use self::database::Database;
pub(crate) use self::{
    batch::{Batched, Batcher},
    conn::{Conn, Driver},
    limits::ROWS_AT_ONCE,
    query::{Row, Value, millis, sql, time},
};
