//! Deletes messages that will not be delivered: a subject's, or old ones.

use std::{collections::BTreeMap, time::Duration};

use super::{Outbox, queue};
use crate::{
    db::{Conn, Row, millis, sql},
    error::Result,
};

/// Messages read by one statement, and pruned in one transaction.
const PAGE: u32 = 200;

/// A message to delete. They sort in the order in which every transaction locks partitions.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Deletion {
    topic: String,
    partition: String,
    id: i64,
    token: Option<i64>,
}

impl Deletion {
    fn from_row(row: &Row, token: Option<i64>) -> Result<Self> {
        Ok(Self {
            topic: row.get("topic")?,
            partition: row.get("part")?,
            id: row.get("id")?,
            token,
        })
    }
}

async fn remove_all(conn: &mut Conn, mut messages: Vec<Deletion>) -> Result<u64> {
    messages.sort();
    let mut removed = 0;
    for Deletion {
        topic,
        partition,
        id,
        token,
    } in messages
    {
        removed += u64::from(queue::remove(conn, &topic, &partition, id, token).await?);
    }
    Ok(removed)
}

/// Deletes the messages of `subject`, even those that a relay holds, whose purpose is withdrawn.
pub(crate) async fn purge(
    conn: &mut Conn,
    subject: &str,
    is_withdrawn: impl Fn(Option<&str>) -> bool,
) -> Result<u64> {
    let (mut deletions, mut after) = (Vec::new(), 0_i64);
    loop {
        let page = sql("SELECT id, topic, part, metadata FROM ballast_outbox
             WHERE subject = $1 AND id > $2 ORDER BY id LIMIT $3");
        let rows = page.bind(subject).bind(after).bind(PAGE).all(conn).await?;
        for row in &rows {
            after = row.get("id")?;
            // A damaged message has no purpose.
            let metadata = row
                .get("metadata")
                .ok()
                .and_then(|text| serde_json::from_str(text).ok());
            let metadata: BTreeMap<String, String> = metadata.unwrap_or_default();
            if is_withdrawn(metadata.get("purpose").map(String::as_str)) {
                deletions.push(Deletion::from_row(row, None)?);
            }
        }
        if rows.len() < PAGE as usize {
            return remove_all(conn, deletions).await;
        }
    }
}

impl Outbox {
    /// Deletes the dead messages that were committed more than `age` ago, of one topic or of all, so
    /// that their partitions move on. Gives their number.
    pub async fn prune_dead(&self, topic: Option<&str>, age: Duration) -> Result<u64> {
        self.prune(topic, true, age).await
    }

    /// Like [`prune_dead`](Self::prune_dead), but also deletes messages that are still waiting. They
    /// are then never delivered.
    pub async fn prune_undelivered(&self, topic: Option<&str>, age: Duration) -> Result<u64> {
        self.prune(topic, false, age).await
    }

    async fn prune(&self, topic: Option<&str>, only_dead: bool, age: Duration) -> Result<u64> {
        let (mut pruned, mut after) = (0, 0_i64);
        loop {
            let mut conn = self.database.begin().await?;
            let old = sql("SELECT id, topic, part, token FROM ballast_outbox
                 WHERE ($1 IS NULL OR topic = $1) AND dead >= $2 AND created_at <= {now} - $3 AND id > $4
                 ORDER BY id LIMIT $5");
            let old = old.bind(topic).bind(only_dead).bind(millis(age));
            let rows = old.bind(after).bind(PAGE).all(&mut conn).await?;
            let mut deletions = Vec::new();
            for row in &rows {
                after = row.get("id")?;
                // The token spares a dead message that someone has just had sent again.
                let token = only_dead.then(|| row.get("token")).transpose()?;
                deletions.push(Deletion::from_row(row, token)?);
            }
            pruned += remove_all(&mut conn, deletions).await?;
            conn.commit().await?;
            if rows.len() < PAGE as usize {
                return self.database.erase_deleted().await.map(|()| pruned);
            }
        }
    }
}
