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
/// The most that one statement adds. Each count is a prepared statement of its own.
const ROWS: usize = 16;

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
    /// Its place among the store's runs, which are numbered as they are created.
    pub number: i64,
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
    /// Who has a lease on it that has not ended.
    pub holder: Option<String>,
}

/// Which runs to list. Each field that is set must hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter<'a> {
    /// How the id starts.
    pub prefix: Option<&'a str>,
    /// The job's name.
    pub job: Option<&'a str>,
    /// Whether it is a replay.
    pub is_replay: Option<bool>,
    /// The run that it replays.
    pub original: Option<&'a str>,
    /// Its states, with a space between each two.
    pub states: Option<&'a str>,
    /// Somebody has had a lease on it since then.
    pub held_since: Option<SystemTime>,
    /// Its number is greater.
    pub after: Option<i64>,
    /// Its number is less.
    pub before: Option<i64>,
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
            add_entries(&mut conn, id, 0, &[first.to_owned()]).await?;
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
        add_entries(conn, &lease.id, first, entries).await?;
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

    /// The first entry of a run that exists.
    pub async fn first_entry(&self, id: &str) -> Result<String> {
        let first = sql("SELECT entry FROM ballast_run_entries WHERE run_id = $1 AND seq = 0");
        let row = first.bind(id).one(&mut self.database.read().await?).await?;
        row.get("entry")
    }

    /// The newest `limit` runs that pass the filter.
    pub async fn list(&self, filter: Filter<'_>, limit: u32) -> Result<Vec<Listed>> {
        let newest = sql("SELECT number, id, job, original, state, created_at,
                    CASE WHEN lease_until > {now} THEN holder END AS holder
             FROM ballast_runs
             WHERE ($1 IS NULL OR substr(id, 1, length($1)) = $1)
               AND ($2 IS NULL OR job = $2)
               AND ($3 IS NULL OR ($3 = 1) = (original IS NOT NULL))
               AND ($4 IS NULL OR original = $4)
               AND ($5 IS NULL OR (' ' || $5 || ' ') LIKE ('% ' || state || ' %'))
               AND lease_until >= $6 AND number > $7 AND number < $8
             ORDER BY number DESC LIMIT $9");
        let since = filter.held_since.unwrap_or(SystemTime::UNIX_EPOCH);
        let since = since.duration_since(SystemTime::UNIX_EPOCH);
        let rows = newest
            .bind(filter.prefix)
            .bind(filter.job)
            .bind(filter.is_replay)
            .bind(filter.original)
            .bind(filter.states)
            .bind(millis(since.unwrap_or_default()))
            .bind(filter.after.unwrap_or(0))
            .bind(filter.before.unwrap_or(i64::MAX))
            .bind(limit)
            .all(&mut self.database.read().await?)
            .await?;
        let listed = rows.iter().map(|row| {
            Ok(Listed {
                number: row.get("number")?,
                holder: row.get("holder")?,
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

async fn add_entries(conn: &mut Conn, id: &str, first: usize, entries: &[String]) -> Result<()> {
    for (chunk, first) in entries.chunks(ROWS).zip((first as i64..).step_by(ROWS)) {
        let rows =
            (chunk.iter().zip(first..)).map(|(entry, seq)| [id.into(), seq.into(), entry.into()]);
        let insert = sql("INSERT INTO ballast_run_entries (run_id, seq, entry) VALUES {rows}");
        insert.rows(rows).execute(conn).await?;
    }
    Ok(())
}
