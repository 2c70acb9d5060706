//! The bounds on waiting for a database, and on a statement.

use std::time::Duration;

/// The longest wait for a connection.
pub(super) const CONNECT_LIMIT: Duration = Duration::from_secs(5);
/// The longest wait for a lock.
pub(super) const LOCK_LIMIT: Duration = Duration::from_secs(10);
/// The longest wait for one statement.
pub(super) const STATEMENT_LIMIT: Duration = Duration::from_secs(30);
/// Rows in one statement.
pub(crate) const ROWS_AT_ONCE: usize = 32;
/// Each batch size is a statement of its own.
pub(super) const CACHED_STATEMENTS: usize = 256;
