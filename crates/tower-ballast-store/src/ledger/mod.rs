//! The hash-chained ledger.
//!
//! An entry is stored as compact JSON with sorted keys. It holds its own number and the hash of the
//! entry before it, and its hash is the SHA-256 of that text.

mod prune;
mod subject;
mod verify;

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tower_ballast::{
    BoxError,
    governance::{Digest, Entry, Ledger},
};

use self::subject::Secret;
pub use self::verify::{Damage, Fault, Head};
use crate::{
    Database,
    db::{Batched, Batcher, Conn, ROWS_AT_ONCE, sql},
    error::{Error, ErrorKind, Result},
};

const FORMAT: u32 = 1;
const MAX_ENTRY_BYTES: usize = 64 << 10;
const PAGE: u32 = 1000;

/// The [`Ledger`] in a [`Database`]. Any number of processes may append to it at once, and
/// concurrent calls share commits; so do clones. An entry may be 64 KiB long.
#[derive(Clone, Debug)]
pub struct LedgerStore {
    database: Database,
    writer: Batcher<Append>,
}

/// An [`Entry`] in its place in the ledger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    /// The version of the format.
    pub version: u32,
    /// Its number, from 1.
    pub seq: i64,
    /// When it was appended, by the database's clock, in RFC 3339.
    pub time: String,
    /// What happened.
    #[serde(flatten)]
    pub entry: Entry,
    /// The hash of the record before it; 64 zeros for the first.
    pub prev: String,
    /// Its own hash.
    #[serde(default)]
    pub hash: String,
}

/// A row as it is found, which may have been tampered with.
struct Stored {
    seq: i64,
    body: String,
    hash: String,
}

impl LedgerStore {
    /// The ledger in `database`.
    pub fn new(database: &Database) -> Self {
        Self {
            database: database.clone(),
            writer: Batcher::new(database.clone()),
        }
    }

    /// Up to 1,000 records that follow number `after`, in order. Start from 0, and stop at an empty
    /// page. They are not [verified](Self::verify).
    pub async fn page(&self, after: i64) -> Result<Vec<Record>> {
        let read = |row: Stored| {
            let record = row.parse()?.ok_or_else(|| {
                let message = format!(
                    "the database is damaged: ledger entry {} cannot be read",
                    row.seq
                );
                Error::new(ErrorKind::Corrupt, message)
            })?;
            Ok(Record {
                seq: row.seq,
                hash: row.hash,
                ..record
            })
        };
        self.rows(after).await?.into_iter().map(read).collect()
    }

    async fn rows(&self, after: i64) -> Result<Vec<Stored>> {
        let page =
            sql("SELECT seq, body, hash FROM ballast_ledger WHERE seq > $1 ORDER BY seq LIMIT $2");
        let rows = page
            .bind(after)
            .bind(PAGE)
            .all(&mut self.database.read().await?)
            .await?;
        rows.iter()
            .map(|row| {
                // SQLite lets any value into any column. What is not text matches no hash.
                let text = |column| row.get::<String>(column).unwrap_or_default();
                Ok(Stored {
                    seq: row.get("seq")?,
                    body: text("body"),
                    hash: text("hash"),
                })
            })
            .collect()
    }
}

#[async_trait]
impl Ledger for LedgerStore {
    async fn append(&self, entry: Entry) -> Result<(), BoxError> {
        Ok(self.writer.run(Append(entry)).await?)
    }

    fn location(&self) -> String {
        self.database.to_string()
    }
}

impl Stored {
    /// `None` if the text is not a record.
    fn parse(&self) -> Result<Option<Record>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        match serde_json::from_str(&self.body) {
            Ok(Versioned { version }) if version > FORMAT => Err(Error::new(
                ErrorKind::NewerFormat,
                format_args!(
                    "ledger entry {} is in format {version}, and this release reads up to {FORMAT}; \
                     upgrade tower-ballast",
                    self.seq
                ),
            )),
            _ => Ok(serde_json::from_str(&self.body).ok()),
        }
    }
}

struct Append(Entry);

impl Batched for Append {
    type Output = ();

    async fn apply(conn: &mut Conn, batch: &[Self]) -> Result<Vec<()>> {
        let entries: Vec<_> = batch.iter().map(|append| &append.0).collect();
        append(conn, &entries).await?;
        Ok(vec![(); batch.len()])
    }
}

/// Appends as part of a larger transaction. Do it last: it holds up every other writer until the commit.
pub(crate) async fn append(conn: &mut Conn, entries: &[&Entry]) -> Result<()> {
    conn.lock("ledger").await?;
    let last = sql(
        "SELECT {now} AS now, (SELECT max(seq) FROM ballast_ledger) AS seq,
                (SELECT hash FROM ballast_ledger ORDER BY seq DESC LIMIT 1) AS hash",
    )
    .one(conn)
    .await?;
    let time = timestamp(last.get("now")?);
    let mut seq = last.get::<Option<i64>>("seq")?.unwrap_or(0);
    let mut prev = last
        .get::<Option<String>>("hash")?
        .unwrap_or_else(|| Head::EMPTY_HASH.to_owned());
    let secret = match entries.iter().any(|entry| entry.subject.is_some()) {
        true => Some(Secret::read_or_draw(conn).await?),
        false => None,
    };
    for entries in entries.chunks(ROWS_AT_ONCE) {
        let mut insert = sql("INSERT INTO ballast_ledger (seq, body, hash) VALUES {rows}");
        for &entry in entries {
            seq = seq.saturating_add(1);
            let (time, mut entry, hash) = (time.clone(), entry.clone(), String::new());
            entry.subject = entry
                .subject
                .zip(secret.as_ref())
                .map(|(bare, secret)| secret.conceal(bare));
            let body = body(&Record {
                version: FORMAT,
                seq,
                time,
                entry,
                prev,
                hash,
            })?;
            prev = Digest::of(&body).to_string();
            insert = insert.row([seq.into(), body.into(), prev.clone().into()]);
        }
        insert.execute(conn).await?;
    }
    Ok(())
}

/// The text that is stored and hashed.
fn body(record: &Record) -> Result<String> {
    let text = serde_json::to_value(record)
        .and_then(serde_json::from_value::<BTreeMap<String, serde_json::Value>>)
        .and_then(|mut sorted| {
            sorted.remove("hash");
            serde_json::to_string(&sorted)
        })
        .map_err(|error| Error::new(ErrorKind::Invalid, error))?;
    if text.len() > MAX_ENTRY_BYTES {
        return Err(Error::new(
            ErrorKind::Invalid,
            "a ledger entry is longer than 64 KiB",
        ));
    }
    Ok(text)
}

/// RFC 3339, in UTC, to the millisecond.
pub(crate) fn timestamp(unix_millis: i64) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_millis).unwrap_or(jiff::Timestamp::MAX);
    format!("{time:.3}")
}
