//! Retention. Pruning leaves a marker in row 0, from which verification starts, and an entry in the
//! chain that vouches for the marker.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use tower_ballast::governance::{Digest, Entry};

use super::{Damage, Head, LedgerStore, PAGE, Record, append, timestamp};
use crate::{
    db::{Conn, millis, sql},
    error::Result,
};

const EVENT: &str = "ledger-pruned";
/// Above the entries' own version, so that a release that cannot prune says so instead of finding damage.
const MARKER_FORMAT: u32 = 2;

#[derive(Serialize, Deserialize)]
struct Marker {
    pruned: String,
    version: u32,
}

impl LedgerStore {
    /// Deletes the entries that are older than `age`, and gives their number.
    ///
    /// It first [verifies](Self::verify) the ledger against `earlier`, and deletes nothing from a
    /// damaged one. Afterwards only heads from the last pruned entry on can be checked.
    pub async fn prune(
        &self,
        age: Duration,
        earlier: Option<&Head>,
    ) -> Result<Result<u64, Damage>> {
        let verified = match self.verify(earlier).await? {
            Ok(head) => head,
            Err(damage) => return Ok(Err(damage)),
        };
        let count = match self.last_older_than(age, verified.seq).await? {
            Some(last) => self.mark(&last).await?,
            None => 0,
        };
        // Also what an interrupted pruning left. Each batch is short, so that appends go on.
        let through = self.pruned().await?.map_or(0, |head| head.seq);
        loop {
            let mut conn = self.database.begin().await?;
            let batch = sql("DELETE FROM ballast_ledger WHERE seq IN (
                     SELECT seq FROM ballast_ledger WHERE seq BETWEEN 1 AND $1 ORDER BY seq LIMIT $2)");
            let deleted = batch.bind(through).bind(PAGE).execute(&mut conn).await?;
            conn.commit().await?;
            if deleted < PAGE.into() {
                return self.database.erase_deleted().await.map(|()| Ok(count));
            }
        }
    }

    /// The head at the last entry that was pruned, if any was.
    pub async fn pruned(&self) -> Result<Option<Head>> {
        read_marker(&mut self.database.read().await?).await
    }

    /// Stops at the first younger entry, even if the clock was later set back.
    async fn last_older_than(&self, age: Duration, verified: i64) -> Result<Option<Head>> {
        let now = sql("SELECT {now} AS now")
            .one(&mut self.database.read().await?)
            .await?;
        let cutoff = timestamp((now.get::<i64>("now")? - millis(age)).max(0));
        let mut after = self.pruned().await?.map_or(0, |head| head.seq);
        let mut last = None;
        loop {
            let page = self.page(after).await?;
            let old = page
                .iter()
                .take_while(|record| record.seq <= verified && record.time <= cutoff)
                .count();
            if let Some(Record { seq, hash, .. }) = page[..old].last() {
                (after, last) = (
                    *seq,
                    Some(Head {
                        seq: *seq,
                        hash: hash.clone(),
                    }),
                );
            }
            if old < PAGE as usize {
                return Ok(last);
            }
        }
    }

    /// Moves the marker up to `last`, and gives the number of entries that it passed.
    async fn mark(&self, last: &Head) -> Result<u64> {
        let mut conn = self.database.begin().await?;
        conn.lock("ledger").await?;
        let before = read_marker(&mut conn).await?.map_or(0, |head| head.seq);
        if last.seq <= before {
            return Ok(0);
        }
        let marker = Marker {
            pruned: last.to_string(),
            version: MARKER_FORMAT,
        };
        let body = serde_json::json!(marker).to_string();
        sql("DELETE FROM ballast_ledger WHERE seq = 0")
            .execute(&mut conn)
            .await?;
        sql("INSERT INTO ballast_ledger (seq, body, hash) VALUES (0, $1, $2)")
            .bind(&body)
            .bind(Digest::of(&body).to_string())
            .execute(&mut conn)
            .await?;
        let mut entry = Entry::new(EVENT);
        entry.detail = Some(marker.pruned);
        append(&mut conn, &[&entry]).await?;
        conn.commit().await.map(|()| last.seq.abs_diff(before))
    }
}

/// Anything else in row 0 is left for verification to report.
async fn read_marker(conn: &mut Conn) -> Result<Option<Head>> {
    let row = sql("SELECT body FROM ballast_ledger WHERE seq = 0")
        .optional(conn)
        .await?;
    let marker = row.and_then(|row| serde_json::from_str::<Marker>(row.get("body").ok()?).ok());
    let marker = marker.filter(|marker| marker.version == MARKER_FORMAT);
    Ok(marker.and_then(|marker| marker.pruned.parse().ok()))
}

impl Record {
    /// Whether this is the entry that recorded a pruning up to `head`.
    pub(super) fn vouches_for(&self, head: &Head) -> bool {
        self.entry.event == EVENT && self.entry.detail == Some(head.to_string())
    }
}
