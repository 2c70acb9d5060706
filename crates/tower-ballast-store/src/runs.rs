//! The journals of jobs' runs, for `tower-ballast-replay`, which gives the entries their meaning.
//! Not public API.

use std::time::{Duration, SystemTime};

use crate::{
    Database,
    db::{Conn, millis, sql, time},
    error::Result,
    outbox::Message,
};

/// The most entries read by one statement.
const PAGE: u32 = 1000;

/// Append-only journals, each with at most one writer.
#[derive(Clone, Debug)]
pub struct Runs {
    database: Database,
}

/// The right to append to one journal, until another runner claims it.
#[derive(Debug)]
pub struct RunLease {
    id: String,
    token: i64,
}

/// A run, as listed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Listed {
    /// Its id.
    pub id: String,
    /// Its job's name.
    pub job: String,
    /// The run that it replays.
    pub original: Option<String>,
    /// The state given with its last entry.
    pub state: String,
    /// When it was created.
    pub created_at: SystemTime,
}

impl Runs {
    /// The runs in `database`.
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
        }
    }

    /// Starts a journal with its first entry, unless it exists.
    pub async fn create(
        &self,
        id: &str,
        job: &str,
        original: Option<&str>,
        state: &str,
        first: &str,
    ) -> Result<()> {
        let mut conn = self.database.begin().await?;
        let insert = sql("INSERT INTO ballast_runs (id, job, original, state, created_at) VALUES ($1, $2, $3, $4, {now})
             ON CONFLICT (id) DO NOTHING");
        if insert
            .bind(id)
            .bind(job)
            .bind(original)
            .bind(state)
            .execute(&mut conn)
            .await?
            > 0
        {
            add_entry(&mut conn, id, 0, first).await?;
        }
        conn.commit().await
    }

    /// Takes the run if its lease has ended, or was `holder`'s own. Every earlier lease is then void.
    pub async fn claim(&self, id: &str, holder: &str, lease: Duration) -> Result<Option<RunLease>> {
        let mut conn = self.database.begin().await?;
        let claim = sql(
            "UPDATE ballast_runs SET holder = $2, token = token + 1, lease_until = {now} + $3
             WHERE id = $1 AND (lease_until <= {now} OR holder = $2) RETURNING token",
        );
        let row = claim
            .bind(id)
            .bind(holder)
            .bind(millis(lease))
            .optional(&mut conn)
            .await?;
        conn.commit().await?;
        row.map(|row| {
            Ok(RunLease {
                id: id.into(),
                token: row.get("token")?,
            })
        })
        .transpose()
    }

    /// Makes the lease end `time` from now. False if it is void.
    pub async fn renew(&self, lease: &RunLease, time: Duration) -> Result<bool> {
        let mut conn = self.database.begin().await?;
        let renew =
            sql("UPDATE ballast_runs SET lease_until = {now} + $3 WHERE id = $1 AND token = $2");
        let renewed = renew
            .bind(&lease.id)
            .bind(lease.token)
            .bind(millis(time))
            .execute(&mut conn)
            .await?;
        conn.commit().await.map(|()| renewed > 0)
    }

    /// Ends the lease now.
    pub async fn release(&self, lease: &RunLease) -> Result<()> {
        self.renew(lease, Duration::ZERO).await.map(drop)
    }

    /// Adds entries from position `first` on, and outbox messages, in one transaction. False, with
    /// nothing added, if the lease is void.
    pub async fn append(
        &self,
        lease: &RunLease,
        first: usize,
        entries: &[String],
        state: &str,
        messages: Vec<Message>,
    ) -> Result<bool> {
        let mut transaction = self.database.transaction().await?;
        let conn = transaction.conn();
        let fence = sql("UPDATE ballast_runs SET state = $3 WHERE id = $1 AND token = $2");
        if fence
            .bind(&lease.id)
            .bind(lease.token)
            .bind(state)
            .execute(conn)
            .await?
            == 0
        {
            return Ok(false);
        }
        for (seq, entry) in (first..).zip(entries) {
            add_entry(conn, &lease.id, seq, entry).await?;
        }
        messages
            .into_iter()
            .for_each(|message| transaction.send(message));
        transaction.commit().await.map(|()| true)
    }

    /// A run's journal; empty if there is no such run.
    pub async fn entries(&self, id: &str) -> Result<Vec<String>> {
        let mut conn = self.database.read().await?;
        let mut entries = Vec::new();
        loop {
            let page = sql(
                "SELECT entry FROM ballast_run_entries WHERE run_id = $1 AND seq >= $2 ORDER BY seq LIMIT $3",
            );
            let rows = page
                .bind(id)
                .bind(entries.len() as i64)
                .bind(PAGE)
                .all(&mut conn)
                .await?;
            for row in &rows {
                entries.push(row.get("entry")?);
            }
            if rows.len() < PAGE as usize {
                return Ok(entries);
            }
        }
    }

    /// How many messages of one outbox partition are undelivered, and how often they have failed.
    pub async fn backlog(&self, topic: &str, partition: &str) -> Result<(i64, i64)> {
        let count = sql(
            "SELECT count(*) AS waiting, coalesce(max(failures), 0) AS failures FROM ballast_outbox
             WHERE topic = $1 AND part = $2",
        );
        let row = count
            .bind(topic)
            .bind(partition)
            .one(&mut self.database.read().await?)
            .await?;
        Ok((row.get("waiting")?, row.get("failures")?))
    }

    /// The ids of a job's runs that are in either state, newest first and without replays.
    pub async fn in_states(&self, job: &str, [one, other]: &[String; 2]) -> Result<Vec<String>> {
        let matching = sql("SELECT id FROM ballast_runs
             WHERE job = $1 AND state IN ($2, $3) AND original IS NULL ORDER BY number DESC");
        let matching = matching.bind(job).bind(one.as_str()).bind(other.as_str());
        let rows = matching.all(&mut self.database.read().await?).await?;
        rows.iter().map(|row| row.get("id")).collect()
    }

    /// The newest `limit` runs, or replays of `original`.
    pub async fn list(&self, original: Option<&str>, limit: u32) -> Result<Vec<Listed>> {
        let newest = sql(
            "SELECT id, job, original, state, created_at FROM ballast_runs
             WHERE $1 IS NULL OR original = $1 ORDER BY number DESC LIMIT $2",
        );
        let rows = newest
            .bind(original)
            .bind(limit)
            .all(&mut self.database.read().await?)
            .await?;
        let listed = rows.iter().map(|row| {
            Ok(Listed {
                id: row.get("id")?,
                job: row.get("job")?,
                original: row.get("original")?,
                state: row.get("state")?,
                created_at: time(row.get("created_at")?),
            })
        });
        listed.collect()
    }
}

async fn add_entry(conn: &mut Conn, id: &str, seq: usize, entry: &str) -> Result<()> {
    let insert = sql("INSERT INTO ballast_run_entries (run_id, seq, entry) VALUES ($1, $2, $3)");
    insert
        .bind(id)
        .bind(seq as i64)
        .bind(entry)
        .execute(conn)
        .await
        .map(drop)
}
