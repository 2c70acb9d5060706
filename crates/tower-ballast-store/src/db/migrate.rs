//! Versioned migrations. Each component has its own version, kept in `ballast_schema`.

use std::sync::Arc;

use super::{backend::Backend, conn::Conn, query::sql};
use crate::error::{Error, ErrorKind, Result};

/// A group of tables, and the scripts that build it: script N makes version N. A released script
/// never changes; add another. Scripts may use the marks in [`query`](super::query).
///
/// An older release refuses a newer version, and ignores a component that it does not know. So an
/// addition beside which it can keep running is a new component.
pub(super) type Component = (&'static str, &'static [&'static str]);

#[rustfmt::skip]
pub(super) const COMPONENTS: &[Component] = &[
    ("consent", &[include_str!("../../migrations/consent_1.sql")]),
    ("ledger", &[include_str!("../../migrations/ledger_1.sql")]),
    ("ledger_secret", &[include_str!("../../migrations/ledger_secret_1.sql")]),
    ("keys", &[include_str!("../../migrations/keys_1.sql")]),
    ("key_terms", &[include_str!("../../migrations/key_terms_1.sql")]),
    ("outbox", &[include_str!("../../migrations/outbox_1.sql")]),
    ("outbox_trail", &[include_str!("../../migrations/outbox_trail_1.sql")]),
    ("runs", &[include_str!("../../migrations/runs_1.sql")]),
    ("shares", &[include_str!("../../migrations/shares_1.sql")]),
];

pub(super) async fn run(backend: &Arc<Backend>, components: &[Component]) -> Result<()> {
    // A database that is up to date needs neither a lock nor the right to create tables.
    if pending(&mut Conn::read(backend).await?, components)
        .await?
        .is_empty()
    {
        return Ok(());
    }
    let mut conn = Conn::begin(backend, false).await?;
    conn.lock("schema").await?;
    conn.script("CREATE TABLE IF NOT EXISTS ballast_schema (component TEXT PRIMARY KEY, version BIGINT NOT NULL)")
        .await?;
    for (name, version, script) in pending(&mut conn, components).await? {
        conn.script(script).await.map_err(|error| {
            error.context(format_args!("upgrading `{name}` to version {version}"))
        })?;
        sql(
            "INSERT INTO ballast_schema (component, version) VALUES ($1, $2)
             ON CONFLICT (component) DO UPDATE SET version = excluded.version",
        )
        .bind(name)
        .bind(version)
        .execute(&mut conn)
        .await?;
    }
    conn.commit().await
}

/// The scripts still to run, each with its component and the version that it makes.
async fn pending(
    conn: &mut Conn,
    components: &[Component],
) -> Result<Vec<(&'static str, i64, &'static str)>> {
    let stored = versions(conn).await?;
    let mut pending = Vec::new();
    for &(name, scripts) in components {
        let found = stored
            .iter()
            .find(|(stored, _)| stored == name)
            .map_or(0, |(_, version)| *version);
        let known = scripts.len() as i64;
        if found > known {
            return Err(Error::new(
                ErrorKind::NewerFormat,
                format_args!(
                    "its `{name}` tables are at version {found}, and this release reads up to version {known}; \
                     upgrade tower-ballast"
                ),
            ));
        }
        let steps = (1..)
            .zip(scripts)
            .map(|(version, script)| (name, version, *script));
        pending.extend(steps.filter(|(_, version, _)| *version > found));
    }
    Ok(pending)
}

async fn versions(conn: &mut Conn) -> Result<Vec<(String, i64)>> {
    let table = if conn.is_postgres() {
        "SELECT 1 WHERE to_regclass('ballast_schema') IS NOT NULL"
    } else {
        "SELECT 1 FROM sqlite_schema WHERE name = 'ballast_schema'"
    };
    if sql(table).optional(conn).await?.is_none() {
        return Ok(Vec::new());
    }
    let rows = sql("SELECT component, version FROM ballast_schema")
        .all(conn)
        .await?;
    rows.iter()
        .map(|row| Ok((row.get("component")?, row.get("version")?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Database;

    const FIRST: &str =
        "CREATE TABLE notes (id {serial}, body {bytes}); INSERT INTO notes (body) VALUES (NULL)";
    const SECOND: &str = "ALTER TABLE notes ADD COLUMN author TEXT";

    #[tokio::test]
    async fn an_upgrade_keeps_rows_and_an_older_release_is_then_refused() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path().join("state.db").to_str().unwrap())
            .await
            .unwrap();
        run(&database.backend, &[("notes", &[FIRST])])
            .await
            .unwrap();
        run(&database.backend, &[("notes", &[FIRST, SECOND, "not SQL"])])
            .await
            .unwrap_err();
        run(&database.backend, &[("notes", &[FIRST, SECOND])])
            .await
            .unwrap();
        let rows = sql("SELECT author FROM notes")
            .all(&mut database.read().await.unwrap())
            .await
            .unwrap();
        assert_eq!(rows.len(), 1);

        let error = run(&database.backend, &[("notes", &[FIRST])])
            .await
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NewerFormat);
        assert!(error.to_string().contains("at version 2"), "{error}");
    }
}
