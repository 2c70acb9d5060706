//! The connection, and the tools with which the other modules use it.
//!
//! To add a kind of record: put `migrations/NAME_1.sql` in [`migrate::COMPONENTS`], write each
//! query once with [`sql`], and run it on [`Database::read`] or [`Database::begin`]. Writes on a
//! call's path go through a [`GroupWriter`], so that concurrent calls share a commit.

mod backend;
mod conn;
mod database;
mod files;
mod group;
mod limits;
mod location;
mod migrate;
mod network;
mod postgres;
mod query;
mod sqlite;

pub use self::database::Database;
pub(crate) use self::{
    conn::{Conn, Driver},
    group::{GroupWriter, Write},
    query::{Row, Value, millis, sql, time},
};
