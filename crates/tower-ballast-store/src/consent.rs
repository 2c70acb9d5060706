//! Consent records.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use tower_ballast::{
    BoxError,
    governance::{Consents, Digest, Entry},
};

use crate::{
    Database,
    db::{Batched, Batcher, Conn, ROWS_AT_ONCE, millis, sql, time},
    error::{Error, ErrorKind, Result},
    keys, ledger, outbox,
};

const EVERY_PURPOSE: &str = "*";
/// The purpose of a message that asks its receiver to forget the subject.
const ERASURE: &str = "erasure";
const MAX_NAME_CHARS: usize = 255;

/// The [`Consents`] in a [`Database`]. Each change is committed together with its ledger entry.
///
/// Subjects and purposes are compared exactly, and have 1 to 255 characters. Nothing is cached, so a
/// withdrawal holds in every process as soon as it returns.
#[derive(Clone, Debug)]
pub struct ConsentStore {
    database: Database,
    look_ups: Batcher<LookUp>,
}

/// What a withdrawal of consent deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Purged {
    /// Stored results, whose keys stay blocked.
    pub results: u64,
    /// Undelivered messages of the outbox.
    pub messages: u64,
}

impl ConsentStore {
    /// The consent records in `database`.
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            look_ups: Batcher::new(database.clone()),
        }
    }

    /// Records consent to `purpose`, or with `None` to every purpose that has not been withdrawn by
    /// name. It replaces an earlier grant for the same purpose, and gives the time when it expires.
    pub async fn grant(
        &self,
        subject: &str,
        purpose: Option<&str>,
        valid_for: Option<Duration>,
    ) -> Result<Option<SystemTime>> {
        let purpose = purpose.unwrap_or(EVERY_PURPOSE);
        let mut conn = self.begin_change(subject, purpose).await?;
        let expires_at = set(&mut conn, subject, purpose, true, valid_for).await?;
        let mut entry = entry("consent-granted", subject, purpose);
        entry.detail = expires_at.map(|at| format!("expires {}", ledger::timestamp(at)));
        ledger::append(&mut conn, &[&entry]).await?;
        conn.commit().await?;
        Ok(expires_at.map(time))
    }

    /// [`withdraw`](Self::withdraw), giving only the number of results that it purged.
    pub async fn revoke(&self, subject: &str, purpose: Option<&str>) -> Result<u64> {
        Ok(self.withdraw(subject, purpose).await?.results)
    }

    /// Withdraws consent to `purpose`, or with `None` to everything.
    ///
    /// Either way it purges all of the subject's stored results. Of their undelivered messages, it
    /// deletes those whose metadata gives this `purpose`, or with `None` all but those for `erasure`.
    ///
    /// # Errors
    ///
    /// Also if the withdrawal holds but SQLite's log could not be emptied. It is safe to repeat.
    pub async fn withdraw(&self, subject: &str, purpose: Option<&str>) -> Result<Purged> {
        let purpose = purpose.unwrap_or(EVERY_PURPOSE);
        let mut conn = self.begin_change(subject, purpose).await?;
        if purpose == EVERY_PURPOSE {
            sql("DELETE FROM ballast_consent WHERE subject = $1 AND granted = 1")
                .bind(subject)
                .execute(&mut conn)
                .await?;
        }
        set(&mut conn, subject, purpose, false, None).await?;
        let results = keys::purge(&mut conn, subject).await?;
        let is_withdrawn = |stated: Option<&str>| {
            stated != Some(ERASURE) && (purpose == EVERY_PURPOSE || stated == Some(purpose))
        };
        let messages = outbox::purge(&mut conn, subject, is_withdrawn).await?;
        let mut entry = entry("consent-revoked", subject, purpose);
        entry.detail = Some(match messages {
            0 => format!("stored results purged: {results}"),
            _ => format!("stored results purged: {results}; messages purged: {messages}"),
        });
        ledger::append(&mut conn, &[&entry]).await?;
        conn.commit().await?;
        self.database.erase_deleted().await?;
        Ok(Purged { results, messages })
    }

    /// Whether anything was ever granted or withdrawn under this exact name.
    pub async fn knows(&self, subject: &str) -> Result<bool> {
        let any =
            sql("SELECT granted FROM ballast_consent WHERE subject = $1 LIMIT 1").bind(subject);
        Ok(any
            .optional(&mut self.database.read().await?)
            .await?
            .is_some())
    }

    async fn begin_change(&self, subject: &str, purpose: &str) -> Result<Conn> {
        check_name("subject", subject)?;
        check_name("purpose", purpose)?;
        let mut conn = self.database.begin().await?;
        conn.lock(&format!("consent:{subject}")).await?;
        Ok(conn)
    }
}

#[async_trait]
impl Consents for ConsentStore {
    async fn in_force(&self, subject: &str, purpose: &str) -> Result<bool, BoxError> {
        let (subject, purpose) = (subject.to_owned(), purpose.to_owned());
        Ok(self.look_ups.run(LookUp { subject, purpose }).await?)
    }
}

struct LookUp {
    subject: String,
    purpose: String,
}

// Each look-up has a bit of its own, and one row has the answers, since a row costs more than a search.
const IN_FORCE: &str = "
    SELECT CAST(coalesce(sum(column1), 0) AS BIGINT) AS bits FROM (VALUES {rows}) AS asked
    LEFT JOIN ballast_consent AS named ON named.subject = column2 AND named.purpose = column3
    LEFT JOIN ballast_consent AS general ON general.subject = column2 AND general.purpose = '*'
    WHERE coalesce(named.granted, 1) = 1
      AND ((named.granted = 1 AND (named.expires_at IS NULL OR named.expires_at > {now}))
        OR (general.granted = 1 AND (general.expires_at IS NULL OR general.expires_at > {now})))";

impl Batched for LookUp {
    type Output = bool;
    const ONLY_READS: bool = true;

    async fn apply(conn: &mut Conn, batch: &[Self]) -> Result<Vec<bool>> {
        let mut answers = Vec::with_capacity(batch.len());
        for asked in batch.chunks(ROWS_AT_ONCE) {
            let rows = asked
                .iter()
                .enumerate()
                .map(|(place, Self { subject, purpose })| {
                    [(1_i64 << place).into(), subject.into(), purpose.into()]
                });
            let query = sql(IN_FORCE).rows(rows);
            let bits: i64 = query.one(conn).await?.get("bits")?;
            answers.extend((0..asked.len()).map(|place| bits >> place & 1 == 1));
        }
        Ok(answers)
    }
}

/// Whether `purpose` was withdrawn, by name or with everything, and has not been granted since.
pub(crate) async fn is_withdrawn(conn: &mut Conn, subject: &str, purpose: &str) -> Result<bool> {
    let closest = sql(
        "SELECT granted FROM ballast_consent WHERE subject = $1 AND purpose IN ($2, '*')
         ORDER BY purpose = '*' LIMIT 1",
    );
    let row = closest.bind(subject).bind(purpose).optional(conn).await?;
    let granted = row.map(|row| row.get::<i64>("granted")).transpose()?;
    Ok(purpose != ERASURE && granted == Some(0))
}

async fn set(
    conn: &mut Conn,
    subject: &str,
    purpose: &str,
    granted: bool,
    valid_for: Option<Duration>,
) -> Result<Option<i64>> {
    sql("INSERT INTO ballast_consent (subject, purpose, granted, expires_at) VALUES ($1, $2, $3, {now} + $4)
         ON CONFLICT (subject, purpose) DO UPDATE SET granted = excluded.granted, expires_at = excluded.expires_at
         RETURNING expires_at")
    .bind(subject)
    .bind(purpose)
    .bind(granted)
    .bind(valid_for.map(millis))
    .one(conn)
    .await?
    .get("expires_at")
}

fn entry(event: &str, subject: &str, purpose: &str) -> Entry {
    let mut entry = Entry::new(event);
    entry.subject = Some(Digest::of(subject));
    entry.purpose = Some(purpose.to_owned());
    entry
}

/// A stray space or line ending would otherwise withdraw the consent of nobody.
fn check_name(what: &str, name: &str) -> Result<()> {
    let fault = if name.is_empty() {
        "is empty"
    } else if name.chars().count() > MAX_NAME_CHARS {
        "is longer than 255 characters"
    } else if name.contains(|c: char| c.is_control() || c == '\u{feff}') {
        "holds a control character, such as a line ending"
    } else if name.trim() != name {
        "starts or ends with a space"
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Invalid,
        format_args!("the {what} {fault}"),
    ))
}
