//! Connections to PostgreSQL, direct or through a pooler such as PgBouncer.

use sqlx::{
    ConnectOptions, Connection, Executor, PgPool, Row,
    postgres::{PgConnectOptions, PgPoolOptions},
};
use tokio::time::timeout;

use super::limits::{CACHED_STATEMENTS, CONNECT_LIMIT, LOCK_LIMIT};
use crate::error::Result;

const CONNECTIONS: u32 = 10;

// Settings are local to each transaction, since a pooler shares sessions. The idle limit frees the
// locks of a process that froze. Any `synchronous_commit` but `off` waits for the disk.
macro_rules! begin {
    ($lock_timeout:literal) => {
        concat!(
            "BEGIN ISOLATION LEVEL READ COMMITTED;
             SET LOCAL idle_in_transaction_session_timeout = '30s';
             SELECT set_config('synchronous_commit', 'on', true) WHERE current_setting('synchronous_commit') = 'off';
             SET LOCAL lock_timeout = ",
            $lock_timeout
        )
    };
}
pub(super) const BEGIN: &str = begin!("'10s'");
/// The user's own statements wait for locks as the database is set to.
pub(super) const BEGIN_FOR_USER: &str = begin!("DEFAULT");
pub(super) const BEGIN_READ: &str =
    "BEGIN ISOLATION LEVEL READ COMMITTED READ ONLY; SET LOCAL lock_timeout = '10s'";

/// A pooler answers the start-up message itself, so the server never has both settings from it.
const ABOUT_THE_SERVER: &str = "
    SELECT (SELECT bool_or(source <> 'client') FROM pg_settings WHERE name IN ('application_name', 'TimeZone')),
           current_setting('fsync') = 'off',
           EXISTS (SELECT 1 FROM pg_class WHERE relpersistence = 'u' AND starts_with(relname, 'ballast_')
                   AND pg_table_is_visible(oid))";

pub(super) struct Postgres {
    pub(super) pool: PgPool,
    /// Whether each transaction may run in another of the server's sessions.
    pub(super) is_pooled: bool,
}

impl Postgres {
    pub(super) async fn open(options: PgConnectOptions) -> Result<Self> {
        let name = options
            .get_application_name()
            .unwrap_or("tower-ballast")
            .to_owned();
        // PgBouncer refuses `extra_float_digits`, and since PostgreSQL 12 floats are exact without it.
        let options =
            (options.application_name(&name).extra_float_digits(None)).disable_statement_logging();
        // Not from the pool, which would report a refused connection as a bare timeout.
        let ask = async {
            let mut first = options.connect().await?;
            let server = first.fetch_one(ABOUT_THE_SERVER).await?;
            first.close().await.map(|()| server)
        };
        let server = timeout(CONNECT_LIMIT, ask)
            .await
            .map_err(|_| sqlx::Error::PoolTimedOut)??;
        let is_pooled: bool = server.try_get(0)?;
        for (column, cause) in [
            (1, "has `fsync = off`"),
            (2, "has unlogged `ballast_` tables"),
        ] {
            if server.try_get(column)? {
                tracing::warn!(
                    "the store {cause}, so a crash can lose keys, and their work would run again"
                );
            }
        }

        let pool = PgPoolOptions::new()
            .max_connections(CONNECTIONS)
            .acquire_timeout(CONNECT_LIMIT)
            .after_connect(move |connection, _| {
                Box::pin(async move {
                    // For reads, which then need no transaction.
                    if !is_pooled {
                        connection.execute("SET lock_timeout = '10s'").await?;
                    }
                    Ok(())
                })
            })
            // The pool would wait for ever for the answer to a statement that was given up.
            .after_release(|connection, _| {
                Box::pin(async {
                    let answer = timeout(LOCK_LIMIT + CONNECT_LIMIT, connection.ping()).await;
                    answer.map_err(std::io::Error::from)?.map(|()| true)
                })
            });
        // A named statement belongs to one session.
        let options =
            options.statement_cache_capacity(if is_pooled { 0 } else { CACHED_STATEMENTS });
        Ok(Self {
            pool: pool.connect_lazy_with(options),
            is_pooled,
        })
    }
}
