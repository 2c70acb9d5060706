//! Idempotency records.

mod by_hand;
mod claim;
mod rows;
mod update;

use std::time::UNIX_EPOCH;

use async_trait::async_trait;
use tower_ballast::BoxError;
use tower_ballast::idempotency::{Claim, Claimed, Ending, Filter, Key, Record, State, Store};

pub use self::by_hand::Decision;
use self::claim::Bid;
use self::rows::record;
pub(crate) use self::update::Update;
use crate::{
    Database,
    db::{Batcher, Conn, millis, sql},
    error::Result,
};

/// Records deleted in one transaction, so that a sweep holds up no claim for long.
const SWEEP_AT_ONCE: u32 = 1000;

/// The idempotency [`Store`] in a [`Database`]. Concurrent calls share commits; so do clones.
#[derive(Clone, Debug)]
pub struct KeyStore {
    database: Database,
    // Two queues, so that each transaction locks its rows in one pass, in order of key.
    bids: Batcher<Bid>,
    updates: Batcher<Update>,
}

impl KeyStore {
    /// The idempotency records in `database`.
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            bids: Batcher::new(database.clone()),
            updates: Batcher::new(database.clone()),
        }
    }

    /// One page of [`Store::list`]: the matching records that come after `last`.
    pub async fn list_after(&self, filter: &Filter, last: Option<&Record>) -> Result<Vec<Record>> {
        let (claimed_at, key) = last.map(|last| (last.claimed_at, &last.key)).unzip();
        let matching = sql("SELECT * FROM (
                 SELECT service, scope, name, fingerprint, token, claimed_at, terms, terms_token,
                        CASE WHEN state = 'running' AND lease_until <= {now} THEN 'unknown' ELSE state END AS state
                 FROM ballast_keys WHERE expires_at IS NULL OR expires_at > {now}
             ) AS live
             WHERE ($1 IS NULL OR service = $1) AND ($2 IS NULL OR scope = $2)
               AND ($3 IS NULL OR name = $3) AND ($4 IS NULL OR state = $4)
               AND ($6 IS NULL OR (claimed_at, service, scope, name) > ($6, $7, $8, $9))
             ORDER BY claimed_at, service, scope, name LIMIT $5")
        .bind(filter.service.as_ref())
        .bind(filter.scope.as_ref())
        .bind(filter.name.as_ref())
        .bind(filter.state.map(State::as_str))
        .bind(filter.limit)
        .bind(claimed_at.map(|at| millis(at.duration_since(UNIX_EPOCH).unwrap_or_default())))
        .bind(key.map(Key::service))
        .bind(key.map(Key::scope))
        .bind(key.map(Key::name));
        let rows = matching.all(&mut self.database.read().await?).await?;
        rows.iter().map(record).collect()
    }
}

#[async_trait]
impl Store for KeyStore {
    fn shares(&self) -> Option<std::sync::Arc<dyn tower_ballast::quota::Shares>> {
        Some(std::sync::Arc::new(self.database.clone()))
    }

    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError> {
        Ok(self.bids.run(Bid(claim.clone())).await?)
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        Ok(self.updates.run(Update::renew(claim)).await?)
    }

    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError> {
        Ok(self
            .updates
            .run(Update::end(&claim.key, claim.token, ending))
            .await?)
    }

    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError> {
        let mut conn = self.database.begin().await?;
        let is_resolved = resolve(&mut conn, record, ending).await?;
        conn.commit().await?;
        Ok(is_resolved)
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError> {
        Ok(self.list_after(filter, None).await?)
    }

    async fn purge(&self, subject: &str) -> Result<u64, BoxError> {
        let mut conn = self.database.begin().await?;
        let removed = purge(&mut conn, subject).await?;
        conn.commit().await?;
        self.database.erase_deleted().await?;
        Ok(removed)
    }

    async fn sweep(&self) -> Result<u64, BoxError> {
        let mut total = 0;
        loop {
            let mut conn = self.database.begin().await?;
            let expired = sql("DELETE FROM ballast_keys WHERE (service, scope, name) IN (
                     SELECT service, scope, name FROM ballast_keys WHERE expires_at <= {now} LIMIT $1 {skip_locked})");
            let deleted = expired.bind(SWEEP_AT_ONCE).execute(&mut conn).await?;
            conn.commit().await?;
            total += deleted;
            if deleted < SWEEP_AT_ONCE.into() {
                return Ok(total);
            }
        }
    }
}

/// [`Store::resolve`], as part of a larger transaction.
async fn resolve(conn: &mut Conn, record: &Record, ending: Ending) -> Result<bool> {
    // No claim has the token 0, so this also fences the owner.
    let taken = sql(
        "UPDATE ballast_keys SET token = 0, terms = CASE WHEN terms_token = token THEN terms END
         WHERE service = $1 AND scope = $2 AND name = $3 AND token = $4
           AND (state = 'unknown' OR (state = 'running' AND lease_until <= {now}))",
    )
    .bind(record.key.service())
    .bind(record.key.scope())
    .bind(record.key.name())
    .bind(record.token);
    if taken.execute(conn).await? == 0 {
        return Ok(false);
    }
    Update::end(&record.key, 0, ending).changes(conn).await?;
    Ok(true)
}

/// [`Store::purge`], as part of a larger transaction.
pub(crate) async fn purge(conn: &mut Conn, subject: &str) -> Result<u64> {
    // Marking comes first: it locks the rows, so no result can arrive between the two statements.
    sql("UPDATE ballast_keys SET purged = 1 WHERE subject = $1")
        .bind(subject)
        .execute(conn)
        .await?;
    let results = sql(
        "UPDATE ballast_keys SET state = 'purged', result = NULL WHERE subject = $1 AND state = 'done'",
    );
    let own = results.bind(subject).execute(conn).await?;

    // The same for work that relied on the subject's consent. The `LIKE` is that of an index, and
    // `replace` is the search that both databases have.
    let named = format!(r#""subject":{}"#, serde_json::Value::from(subject));
    let mark = sql(r#"UPDATE ballast_keys SET purged = 1
         WHERE terms LIKE '%"grants":[%' AND purged = 0 AND replace(terms, $1, '') <> terms"#);
    mark.bind(named).execute(conn).await?;
    let results = sql(r#"UPDATE ballast_keys SET state = 'purged', result = NULL
         WHERE terms LIKE '%"grants":[%' AND purged = 1 AND state = 'done'"#);
    Ok(own + results.execute(conn).await?)
}
