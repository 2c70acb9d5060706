//! Keys as lines of a table or of JSON, printed a page at a time.

use std::fmt;
use std::io::{self, BufWriter, Write};

use serde::Serialize;
use tower_ballast::idempotency::{Filter, Record};
use tower_ballast_store::KeyStore;

use crate::table;

/// The keys in memory at once. Each page searches the whole table, so pages are large.
const PAGE: u64 = 20_000;

/// Prints the oldest `limit` keys that `filter` takes.
pub(super) async fn print(
    store: &KeyStore,
    filter: Filter,
    limit: u64,
    json: bool,
) -> anyhow::Result<()> {
    let printed = print_pages(store, filter, limit, json).await;
    // A reader that has had enough, such as `head`, is not an error.
    printed.or_else(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(io::ErrorKind::BrokenPipe) => Ok(()),
        _ => Err(error),
    })
}

async fn print_pages(
    store: &KeyStore,
    mut filter: Filter,
    limit: u64,
    json: bool,
) -> anyhow::Result<()> {
    let (mut out, mut last, mut printed) = (BufWriter::new(io::stdout()), None, 0);
    let has_more = loop {
        let size = PAGE.min(limit - printed) as usize;
        filter.limit = size as u32 + 1;
        let mut records = store.list_after(&filter, last.as_ref()).await?;
        let has_more = records.len() > size;
        records.truncate(size);
        let lines = records.iter().map(Line::from);
        if json {
            for (line, number) in lines.zip(printed..) {
                let before = if number == 0 { '[' } else { ',' };
                write!(out, "{before}\n  {}", serde_json::to_string(&line)?)?;
            }
        } else if printed == 0 || !records.is_empty() {
            writeln!(out, "{}", Listing(lines.collect()).to_string().trim_end())?;
        }
        printed += records.len() as u64;
        last = records.pop();
        if !has_more || printed == limit {
            break has_more;
        }
    };
    if json {
        writeln!(out, "{}]", if printed == 0 { '[' } else { '\n' })?;
    }
    out.flush()?;
    if has_more {
        eprintln!("only the oldest {limit} are listed; raise --limit, or use --all");
    }
    Ok(())
}

#[derive(Serialize)]
pub(super) struct Line {
    service: String,
    scope: String,
    key: String,
    pub(super) state: &'static str,
    claimed_at: String,
    path: Option<String>,
    sent_to: Option<String>,
    upstream_key: String,
    cause: Option<String>,
    run_id: Option<String>,
}

impl From<&Record> for Line {
    fn from(record: &Record) -> Self {
        Self {
            service: record.key.service().into(),
            scope: record.key.scope().into(),
            key: record.key.name().into(),
            state: record.state.as_str(),
            claimed_at: table::time(record.claimed_at),
            path: record.path(),
            sent_to: record.sent_to(),
            upstream_key: record.upstream_key(),
            cause: record.cause(),
            run_id: record.run_id(),
        }
    }
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "the key {:?} of {} is now {}",
            self.key, self.service, self.state
        )
    }
}

pub(super) struct Listing(pub(super) Vec<Line>);

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.0.iter().map(|line| {
            [
                line.service.as_str(),
                &line.scope,
                &line.key,
                line.state,
                &line.claimed_at,
                line.path.as_deref().unwrap_or_default(),
                line.sent_to.as_deref().unwrap_or_default(),
                if line.upstream_key == line.key {
                    ""
                } else {
                    &line.upstream_key
                },
                line.cause.as_deref().unwrap_or_default(),
                line.run_id.as_deref().unwrap_or_default(),
            ]
        });
        table::write(
            f,
            [
                "SERVICE", "SCOPE", "KEY", "STATE", "CLAIMED", "PATH", "SENT TO", "SENT AS",
                "CAUSE", "RUN",
            ],
            rows,
            "no keys",
        )
    }
}
