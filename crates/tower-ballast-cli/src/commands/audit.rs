//! `ballast audit`

use std::fmt;
use std::io::{self, BufWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use tower_ballast::policy::reading::parse_duration;
use tower_ballast_store::LedgerStore;
use tower_ballast_store::ledger::{Damage, Fault, Head, Record};

use crate::output;
use crate::store::StoreArg;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    store: StoreArg,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the ledger's entries, oldest first
    Export(Filter),
    /// Check the hash chain, and name the first entry that was changed, removed or reordered
    Verify {
        /// A head that an earlier verification printed. Without one, a cut tail goes unnoticed
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<Head>,
    },
    /// Verify the ledger, then delete its old entries. The rest can still be verified
    Prune {
        /// Their least age, such as 365d
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        older_than: Duration,
        /// A head that an earlier verification printed, to check before anything is deleted
        #[arg(long, value_name = "NUMBER:HASH")]
        head: Option<Head>,
    },
}

#[derive(Debug, clap::Args)]
struct Filter {
    /// Only the entries after this one
    #[arg(long, value_name = "NUMBER", default_value_t = 0, value_parser = clap::value_parser!(i64).range(0..))]
    after: i64,
    /// Only this subject's entries
    #[arg(long)]
    subject: Option<String>,
    /// Only this run's entries
    #[arg(long, value_name = "RUN_ID")]
    run: Option<String>,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let ledger = LedgerStore::new(&args.store.open_existing().await?);
    match args.action {
        Action::Export(filter) => {
            let had_enough = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
            match export(&ledger, filter, args.json).await {
                Err(error) if !error.downcast_ref().is_some_and(had_enough) => Err(error),
                _ => Ok(ExitCode::SUCCESS),
            }
        }
        Action::Verify { head } => {
            let found = ledger.verify(head.as_ref()).await?;
            report(&ledger, found, None, args.json).await
        }
        Action::Prune { older_than, head } => {
            let pruned = ledger.prune(older_than, head.as_ref()).await?;
            let found = match pruned {
                Ok(_) => ledger.verify(None).await?,
                Err(damage) => Err(damage),
            };
            report(&ledger, found, Some(pruned.unwrap_or(0)), args.json).await
        }
    }
}

async fn report(
    ledger: &LedgerStore,
    found: Result<Head, Damage>,
    pruned: Option<u64>,
    json: bool,
) -> anyhow::Result<ExitCode> {
    let report = Verification {
        ok: found.is_ok(),
        entries: found.as_ref().ok().map(Head::entries),
        head: found.as_ref().ok().map(Head::to_string),
        damage: found.err(),
        pruned_through: ledger.pruned().await?.as_ref().map(Head::entries),
        pruned,
    };
    output::print_report(&report, json)?;
    Ok(if report.ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// One page at a time, because a ledger may be larger than memory.
async fn export(ledger: &LedgerStore, filter: Filter, json: bool) -> anyhow::Result<()> {
    let digests = match &filter.subject {
        Some(subject) => ledger.digests_of(subject).await?,
        None => Vec::new(),
    };
    let wanted = |record: &&Record| {
        (digests.is_empty() || record.entry.subject.is_some_and(|it| digests.contains(&it)))
            && (filter.run.is_none() || record.entry.run_id == filter.run)
    };
    let mut out = BufWriter::new(io::stdout());
    let (mut page, mut any) = (ledger.page(filter.after).await?, false);
    while let Some(last) = page.last() {
        for record in page.iter().filter(wanted) {
            if json {
                write!(
                    out,
                    "{}\n{}",
                    if any { "," } else { "[" },
                    serde_json::to_string(record)?
                )?;
            } else {
                writeln!(out, "{}", line(record))?;
            }
            any = true;
        }
        page = ledger.page(last.seq).await?;
    }
    match (json, any) {
        (true, true) => writeln!(out, "\n]")?,
        (true, false) => writeln!(out, "[]")?,
        (false, true) => {}
        (false, false) => writeln!(out, "no entries")?,
    }
    Ok(out.flush()?)
}

fn line(
    Record {
        seq, time, entry, ..
    }: &Record,
) -> String {
    let attempt = entry.attempt.map(|number| number.to_string());
    let fields = [
        ("service", &entry.service),
        ("operation", &entry.operation),
        ("run", &entry.run_id),
        ("purpose", &entry.purpose),
        ("attempt", &attempt),
        ("code", &entry.code),
        ("actor", &entry.actor),
        ("detail", &entry.detail),
    ];
    // Escaped, because the values hold callers' text and go to a terminal.
    let fields = fields
        .into_iter()
        .filter_map(|(name, value)| Some(format!(" {name}={:?}", value.as_ref()?)));
    format!(
        "{seq} {} {}{}",
        time.escape_debug(),
        entry.event.escape_debug(),
        fields.collect::<String>()
    )
}

#[derive(Debug, Serialize)]
struct Verification {
    ok: bool,
    entries: Option<i64>,
    head: Option<String>,
    damage: Option<Damage>,
    /// The number of the last entry that was ever pruned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pruned_through: Option<i64>,
    /// How many this command pruned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pruned: Option<u64>,
}

impl fmt::Display for Verification {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(pruned) = self.pruned {
            writeln!(f, "entries pruned: {pruned}")?;
        }
        match (&self.damage, self.pruned_through) {
            (Some(damage), _) if damage.fault == Fault::Pruned => return damage.fmt(f),
            (Some(damage), _) => return write!(f, "the ledger is damaged: {damage}"),
            (None, Some(last)) => writeln!(
                f,
                "the ledger is intact after entry {last}, up to which it was pruned"
            )?,
            (None, None) => writeln!(f, "the ledger is intact")?,
        }
        write!(f, "head {}", self.head.as_deref().unwrap_or_default())
    }
}
