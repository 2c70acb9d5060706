//! The outbox's table. Only the first message of a partition is ever due, which keeps the order and
//! lets a relay find work without reading past a backlog.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::sync::Mutex;
use tower_ballast::{BoxError, Effect, idempotency::Trail};

use super::{Entry, Message};
use crate::{
    Database, consent,
    db::{Conn, millis, sql},
    error::Result,
};

/// Held by whoever adds to a partition or removes from it.
pub(super) async fn lock(conn: &mut Conn, topic: &str, partition: &str) -> Result<()> {
    conn.lock(&format!("outbox\n{topic}\n{partition}")).await
}

/// Needs the partition's [`lock`].
pub(super) async fn append(conn: &mut Conn, message: &Message) -> Result<()> {
    sql("INSERT INTO ballast_outbox (topic, part, name, payload, metadata, run_id, subject, created_at, due_at)
         VALUES ($1, $2, $3, $4, $5, $6, $7, {now},
                 CASE WHEN NOT EXISTS (SELECT 1 FROM ballast_outbox WHERE topic = $1 AND part = $2) THEN {now} END)")
    .bind(message.topic())
    .bind(message.partition())
    .bind(message.key())
    .bind(message.payload())
    .bind(serde_json::json!(message.metadata()).to_string())
    .bind(message.run_id())
    .bind(message.subject())
    .execute(conn)
    .await
    .map(drop)
}

/// Deletes a message, unless it no longer has `token`, and has its partition move on.
pub(super) async fn remove(
    conn: &mut Conn,
    topic: &str,
    partition: &str,
    id: i64,
    token: Option<i64>,
) -> Result<bool> {
    lock(conn, topic, partition).await?;
    let delete = sql("DELETE FROM ballast_outbox WHERE id = $1 AND token = coalesce($2, token)")
        .bind(id)
        .bind(token);
    if delete.execute(conn).await? == 0 {
        return Ok(false);
    }
    let promote = sql("UPDATE ballast_outbox SET due_at = {now}
         WHERE id = (SELECT min(id) FROM ballast_outbox WHERE topic = $1 AND part = $2)
           AND due_at IS NULL AND dead = 0");
    promote.bind(topic).bind(partition).execute(conn).await?;
    Ok(true)
}

/// A message that one relay holds for a while.
pub(super) struct Lease {
    database: Database,
    id: i64,
    token: i64,
    pub(super) failures: i64,
    pub(super) message: Arc<Message>,
    /// Where an earlier delivery may have reached.
    pinned_to: Option<String>,
    /// What the row says now.
    noted: Mutex<Option<String>>,
}

impl Lease {
    /// Takes up to `most` due messages, no two from one partition.
    pub(super) async fn take(
        database: &Database,
        topic: &str,
        most: usize,
        lease: Duration,
    ) -> Result<Vec<Self>> {
        let mut conn = database.begin().await?;
        let rows = sql("WITH due AS MATERIALIZED (
                 SELECT id FROM ballast_outbox WHERE topic = $1 AND due_at <= {now} ORDER BY due_at LIMIT $2 {skip_locked})
             UPDATE ballast_outbox SET token = token + 1, due_at = {now} + $3 WHERE id IN (SELECT id FROM due)
             RETURNING id, token, failures, topic, part, name, payload, metadata, run_id, subject, sent_to")
        .bind(topic)
        .bind(most as i64)
        .bind(millis(lease))
        .all(&mut conn)
        .await?;
        let mut leases = Vec::new();
        for row in &rows {
            let id: i64 = row.get("id")?;
            match Message::from_row(row) {
                Ok(message) => leases.push(Self {
                    database: database.clone(),
                    id,
                    token: row.get("token")?,
                    failures: row.get("failures")?,
                    message: Arc::new(message),
                    pinned_to: row.get("sent_to")?,
                    noted: Mutex::new(row.get("sent_to")?),
                }),
                // It would otherwise fail every batch that it is in, and stop the other partitions.
                Err(error) => {
                    tracing::error!(topic, id, %error, "a message is dead; see `ballast outbox`");
                    sql("UPDATE ballast_outbox SET dead = 1, due_at = NULL, last_error = $2 WHERE id = $1")
                        .bind(id)
                        .bind(error.to_string())
                        .execute(&mut conn)
                        .await?;
                }
            }
        }
        conn.commit().await.map(|()| leases)
    }

    /// Whether its subject has withdrawn consent to the purpose that it states. A withdrawal deletes
    /// only the messages that had been committed.
    pub(super) async fn is_withdrawn(&self) -> Result<bool> {
        let message = &self.message;
        let (Some(subject), Some(purpose)) = (message.subject(), message.metadata().get("purpose"))
        else {
            return Ok(false);
        };
        consent::is_withdrawn(&mut self.database.read().await?, subject, purpose).await
    }

    /// False if another relay has taken the message.
    pub(super) async fn renew(&self, lease: Duration) -> Result<bool> {
        let mut conn = self.database.begin().await?;
        let renew =
            sql("UPDATE ballast_outbox SET due_at = {now} + $3 WHERE id = $1 AND token = $2");
        let renewed = renew
            .bind(self.id)
            .bind(self.token)
            .bind(millis(lease))
            .execute(&mut conn)
            .await?;
        conn.commit().await.map(|()| renewed > 0)
    }

    /// Whether the message has been deleted.
    pub(super) async fn is_gone(&self) -> Result<bool> {
        let row = sql("SELECT id FROM ballast_outbox WHERE id = $1").bind(self.id);
        Ok(row
            .optional(&mut self.database.read().await?)
            .await?
            .is_none())
    }

    pub(super) async fn delete(&self) -> Result<()> {
        let mut conn = self.database.begin().await?;
        remove(
            &mut conn,
            self.message.topic(),
            self.message.partition(),
            self.id,
            Some(self.token),
        )
        .await?;
        conn.commit().await
    }

    /// Gives the message back, due after `wait`; with no `wait`, it is dead. If this delivery had no
    /// `effect`, the message is not tied to where it was tried.
    pub(super) async fn failed(
        &self,
        why: &str,
        effect: Effect,
        failures: i64,
        wait: Option<Duration>,
    ) -> Result<()> {
        let mut conn = self.database.begin().await?;
        sql("UPDATE ballast_outbox SET token = token + 1, last_error = $3, failures = $4, due_at = {now} + $5, dead = $6,
                    sent_to = CASE WHEN $7 = 1 THEN $8 ELSE sent_to END
             WHERE id = $1 AND token = $2")
        .bind(self.id)
        .bind(self.token)
        .bind(why.chars().filter(|c| !c.is_control()).take(1000).collect::<String>())
        .bind(failures)
        .bind(wait.map(millis))
        .bind(wait.is_none())
        .bind(effect == Effect::NotApplied)
        .bind(self.pinned_to.as_ref())
        .execute(&mut conn)
        .await?;
        conn.commit().await
    }
}

#[async_trait]
impl Trail for Lease {
    fn sent_to(&self) -> Option<String> {
        self.pinned_to.clone()
    }

    async fn sending_to(&self, node: &str) -> Result<(), BoxError> {
        let mut noted = self.noted.lock().await;
        if noted.as_deref() == Some(node) {
            return Ok(());
        }
        let mut conn = self.database.begin().await?;
        let note = sql("UPDATE ballast_outbox SET sent_to = $3 WHERE id = $1 AND token = $2");
        let note = note.bind(self.id).bind(self.token).bind(node);
        if note.execute(&mut conn).await? == 0 {
            return Err("the message has passed to another relay".into());
        }
        conn.commit().await?;
        *noted = Some(node.to_owned());
        Ok(())
    }
}

/// Inspects the outbox, and deals with dead messages.
#[derive(Clone, Debug)]
pub struct Outbox {
    pub(super) database: Database,
}

impl Outbox {
    /// The outbox in `database`.
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
        }
    }

    /// The oldest `limit` undelivered messages, of one topic or of all.
    pub async fn list(&self, topic: Option<&str>, limit: u32) -> Result<Vec<Entry>> {
        self.entries(topic, false, limit).await
    }

    /// Like [`list`](Self::list), but only the dead messages.
    pub async fn list_dead(&self, topic: Option<&str>, limit: u32) -> Result<Vec<Entry>> {
        self.entries(topic, true, limit).await
    }

    async fn entries(
        &self,
        topic: Option<&str>,
        only_dead: bool,
        limit: u32,
    ) -> Result<Vec<Entry>> {
        let matching = sql("SELECT id, topic, part, name, run_id, created_at, dead, failures, last_error, sent_to FROM ballast_outbox
             WHERE ($1 IS NULL OR topic = $1) AND dead >= $2 ORDER BY id LIMIT $3");
        let rows = matching
            .bind(topic)
            .bind(only_dead)
            .bind(limit)
            .all(&mut self.database.read().await?)
            .await?;
        rows.iter().map(Entry::from_row).collect()
    }

    /// Has a dead message sent again, with the same key. False if there is no such dead message.
    pub async fn resend(&self, id: i64) -> Result<bool> {
        self.revive(id, false).await
    }

    /// Like [`resend`](Self::resend), but the message may then go to another node than the one that
    /// it may already have reached.
    pub async fn resend_anywhere(&self, id: i64) -> Result<bool> {
        self.revive(id, true).await
    }

    async fn revive(&self, id: i64, anywhere: bool) -> Result<bool> {
        let mut conn = self.database.begin().await?;
        let revive = sql(
            "UPDATE ballast_outbox SET token = token + 1, dead = 0, failures = 0, due_at = {now},
                    sent_to = CASE WHEN $2 = 0 THEN sent_to END
             WHERE id = $1 AND dead = 1",
        );
        let revived = revive.bind(id).bind(anywhere).execute(&mut conn).await?;
        conn.commit().await.map(|()| revived > 0)
    }

    /// Deletes a dead message, so that its partition moves on. False if there is no such dead message.
    pub async fn discard(&self, id: i64) -> Result<bool> {
        let mut conn = self.database.begin().await?;
        let dead = sql("SELECT topic, part, token FROM ballast_outbox WHERE id = $1 AND dead = 1")
            .bind(id);
        let Some(row) = dead.optional(&mut conn).await? else {
            return Ok(false);
        };
        let removed = remove(
            &mut conn,
            row.get("topic")?,
            row.get("part")?,
            id,
            row.get("token")?,
        )
        .await?;
        conn.commit().await?;
        self.database.erase_deleted().await.map(|()| removed)
    }
}
