//! What a person does to a key. Each change is committed together with its ledger entry.

use tower_ballast::governance::{Digest, Entry};
use tower_ballast::idempotency::{Ending, Record, State};

use super::{KeyStore, resolve};
use crate::db::{Conn, sql};
use crate::error::Result;
use crate::ledger;

/// Who changes a key by hand, and why.
#[derive(Clone, Debug)]
pub struct Decision {
    /// The person.
    pub by: String,
    /// Their reason, if they gave one.
    pub reason: Option<String>,
}

impl KeyStore {
    /// [`Store::resolve`](tower_ballast::idempotency::Store::resolve), with a `key-resolved` entry in
    /// the ledger.
    pub async fn resolve_by(
        &self,
        record: &Record,
        ending: Ending,
        decision: &Decision,
    ) -> Result<bool> {
        let outcome = ending.state().map_or("released", State::as_str);
        let mut conn = self.database.begin().await?;
        if !resolve(&mut conn, record, ending).await? {
            return Ok(false);
        }
        decision
            .commit(conn, "key-resolved", record, outcome)
            .await?;
        Ok(true)
    }

    /// Deletes a record and its result, so that the key runs again, with a `key-forgotten` entry in the
    /// ledger. False, and no change, if the key has been claimed or resolved since `record` was read.
    pub async fn forget(&self, record: &Record, decision: &Decision) -> Result<bool> {
        let mut conn = self.database.begin().await?;
        let delete =
            sql("DELETE FROM ballast_keys WHERE service = $1 AND scope = $2 AND name = $3 AND token = $4")
                .bind(record.key.service())
                .bind(record.key.scope())
                .bind(record.key.name())
                .bind(record.token);
        if delete.execute(&mut conn).await? == 0 {
            return Ok(false);
        }
        decision
            .commit(conn, "key-forgotten", record, record.state.as_str())
            .await?;
        self.database.erase_deleted().await.map(|()| true)
    }
}

impl Decision {
    async fn commit(
        &self,
        mut conn: Conn,
        event: &str,
        record: &Record,
        state: &str,
    ) -> Result<()> {
        let (key, mut entry) = (&record.key, Entry::new(event));
        entry.service = Some(key.service().to_owned());
        // A scope may name a person, and could never be erased from the ledger.
        entry.subject = (!key.scope().is_empty()).then(|| Digest::of(key.scope()));
        entry.code = Some(state.to_owned());
        entry.actor = Some(self.by.clone());
        entry.detail = Some(match &self.reason {
            Some(reason) => format!("key {}: {reason}", key.name()),
            None => format!("key {}", key.name()),
        });
        ledger::append(&mut conn, &[&entry]).await?;
        conn.commit().await
    }
}
