//! An owner's writes, renewals and endings, many to a statement.

use std::collections::HashSet;
use std::sync::Arc;

use tower_ballast::idempotency::{Claim, Ending, Key, State};

use crate::{
    db::{Batched, Conn, ROWS_AT_ONCE, Value, millis, sql},
    error::Result,
};

/// Answers whether the record still has this token.
pub(crate) struct Update {
    key: Key,
    token: i64,
    lease: i64,
    /// `None` keeps the record's.
    terms: Option<Arc<str>>,
    /// `None` renews.
    ending: Option<Ending>,
}

/// An update locks rows in the order of its plan, which could deadlock with a batch of claims.
const LOCK_IN_ORDER: &str = "
    SELECT 1 FROM (VALUES {rows}) AS updates
    JOIN ballast_keys ON service = column1 AND scope = column2 AND name = column3
    ORDER BY column4 FOR UPDATE OF ballast_keys";

// A released key is a record that has already expired, so one statement covers every ending.
const UPDATE: &str = "
    UPDATE ballast_keys SET
        state = CASE WHEN purged = 1 AND column5 = 'done' THEN 'purged' ELSE column5 END,
        result = CASE WHEN purged = 0 THEN column6 END,
        lease_until = {now} + column7, terms = coalesce(column8, terms),
        expires_at = CASE WHEN column5 = 'released' THEN 0
                          WHEN rerun = 1 OR column5 NOT IN ('running', 'unknown') THEN {now} + column7 + ttl END
    FROM (VALUES {rows}) AS updates
    WHERE service = column1 AND scope = column2 AND name = column3 AND token = column4
      AND (state = 'running' OR (state = 'unknown' AND column5 <> 'running'))";

const STILL_OWNED: &str = "
    SELECT token FROM (VALUES {rows}) AS updates
    JOIN ballast_keys ON service = column1 AND scope = column2 AND name = column3 AND token = column4";

impl Update {
    pub(super) fn renew(claim: &Claim) -> Self {
        Self {
            key: claim.key.clone(),
            token: claim.token,
            lease: millis(claim.lease),
            terms: claim.terms.clone(),
            ending: None,
        }
    }

    pub(crate) fn end(key: &Key, token: i64, ending: Ending) -> Self {
        Self {
            key: key.clone(),
            token,
            lease: 0,
            terms: None,
            ending: Some(ending),
        }
    }

    /// Applies this update alone, and tells whether it changed the record.
    pub(crate) async fn changes(&self, conn: &mut Conn) -> Result<bool> {
        Ok(sql(UPDATE).row(self.row()).execute(conn).await? > 0)
    }

    fn key_with(&self, number: i64) -> [Value<'_>; 4] {
        let key = &self.key;
        [
            key.service().into(),
            key.scope().into(),
            key.name().into(),
            number.into(),
        ]
    }

    fn row(&self) -> [Value<'_>; 8] {
        let state = self
            .ending
            .as_ref()
            .map_or(Some(State::Running), Ending::state);
        [
            self.key.service().into(),
            self.key.scope().into(),
            self.key.name().into(),
            self.token.into(),
            state.map_or("released", State::as_str).into(),
            self.ending.as_ref().and_then(Ending::result).into(),
            self.lease.into(),
            self.terms.as_deref().into(),
        ]
    }
}

impl Batched for Update {
    type Output = bool;

    async fn apply(conn: &mut Conn, batch: &[Self]) -> Result<Vec<bool>> {
        // A statement may change a row once, so an ending displaces its owner's renewals, and one
        // with terms displaces one without.
        let mut updates: Vec<&Self> = batch.iter().collect();
        updates.sort_by_key(|update| {
            (
                &update.key,
                update.token,
                update.ending.is_none(),
                update.terms.is_none(),
            )
        });
        updates.dedup_by_key(|update| (&update.key, update.token));

        let mut owners = HashSet::new();
        for updates in updates.chunks(ROWS_AT_ONCE) {
            if conn.is_postgres() && updates.len() > 1 {
                let places = updates.iter().zip(0_i64..);
                let rows = places.map(|(update, place)| update.key_with(place));
                sql(LOCK_IN_ORDER).rows(rows).execute(conn).await?;
            }
            let change = sql(UPDATE).rows(updates.iter().map(|update| update.row()));
            if change.execute(conn).await? == updates.len() as u64 {
                owners.extend(updates.iter().map(|update| update.token));
                continue;
            }
            let rows = updates.iter().map(|update| update.key_with(update.token));
            for row in sql(STILL_OWNED).rows(rows).all(conn).await? {
                owners.insert(row.get::<i64>("token")?);
            }
        }
        Ok(batch
            .iter()
            .map(|update| owners.contains(&update.token))
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use crate::{Database, db::sql};

    #[tokio::test]
    async fn sqlite_finds_a_batchs_rows_by_key_and_never_reads_the_table() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::open(folder.path().join("state.db").to_str().unwrap())
            .await
            .unwrap();
        let mut conn = database.begin().await.unwrap();
        for rows in [1, 2, super::ROWS_AT_ONCE] {
            let mut plan = sql(format!("EXPLAIN QUERY PLAN {}", super::UPDATE).leak());
            for _ in 0..rows {
                plan = plan.row([0_i64; 8].map(Into::into));
            }
            let steps = plan.all(&mut conn).await.unwrap();
            let steps: Vec<String> = steps
                .iter()
                .map(|step| step.get("detail").unwrap())
                .collect();
            assert!(
                steps
                    .iter()
                    .any(|step| step.ends_with("(service=? AND scope=? AND name=?)")),
                "{steps:?}"
            );
            assert!(
                !steps
                    .iter()
                    .any(|step| step.starts_with("SCAN ballast_keys")),
                "{steps:?}"
            );
        }
    }
}
