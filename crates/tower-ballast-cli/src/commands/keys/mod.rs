//! `ballast keys`

mod list;

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use serde::Serialize;
use tower_ballast::idempotency::{Ending, Filter, Record, State, Store};
use tower_ballast_store::{Decision, KeyStore};

use self::list::{Line, Listing};
use crate::output::{self, WrongCall};
use crate::store::StoreArg;

/// A result given by hand is read whole.
const MAX_BODY: u64 = 64 << 20;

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
    /// List keys, oldest first
    List {
        #[command(flatten)]
        owner: Owner,
        /// Only keys in this state
        #[arg(long, value_parser = state_parser())]
        state: Option<State>,
        /// The most keys to list
        #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(u64).range(1..))]
        limit: u64,
        /// List every key, however many there are
        #[arg(long, conflicts_with = "limit")]
        all: bool,
    },
    /// Say what became of a key whose outcome is unknown
    Resolve(Resolve),
    /// Delete a key and its result, so that the next repeat runs the work again
    Forget {
        #[command(flatten)]
        change: Change,
        /// Even if its work is still running
        #[arg(long)]
        force: bool,
    },
    /// Delete expired keys now. A service in use does this by itself
    Sweep,
}

#[derive(Debug, clap::Args)]
struct Owner {
    /// Only this service's keys
    #[arg(long)]
    service: Option<String>,
    /// Only this scope's keys, such as one tenant's
    #[arg(long)]
    scope: Option<String>,
}

/// Which key a person changes, and what the ledger is told of it.
#[derive(Debug, clap::Args)]
struct Change {
    /// The key, as `keys list` shows it
    key: String,
    #[command(flatten)]
    owner: Owner,
    /// Who decides, for the ledger [default: your login name]
    #[arg(long, value_name = "NAME")]
    by: Option<String>,
    /// Why, for the ledger
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("verdict").required(true))]
struct Resolve {
    #[command(flatten)]
    change: Change,
    /// The work happened. Repeats are told so, or get the result that you give
    #[arg(long, group = "verdict")]
    applied: bool,
    /// The work did not happen. The next repeat runs it
    #[arg(long, group = "verdict")]
    not_applied: bool,
    /// The HTTP status that repeats get
    #[arg(long, conflicts_with = "not_applied", value_parser = clap::value_parser!(u16).range(200..600))]
    status: Option<u16>,
    /// A file with the HTTP body that repeats get
    #[arg(long, value_name = "FILE", requires = "status", conflicts_with_all = ["not_applied", "value"])]
    body: Option<PathBuf>,
    /// That body's type
    #[arg(long, default_value = "application/json")]
    content_type: http::HeaderValue,
    /// The value that repeats of `run_once` get
    #[arg(long, value_name = "JSON", conflicts_with_all = ["not_applied", "status"])]
    #[arg(value_parser = |text: &str| text.parse::<serde_json::Value>())]
    value: Option<serde_json::Value>,
}

fn state_parser() -> impl TypedValueParser<Value = State> {
    PossibleValuesParser::new(State::ALL.iter().map(|state| state.as_str()))
        .try_map(|name| State::from_name(&name).ok_or("no such state"))
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let store = KeyStore::new(&args.store.open_existing().await?);
    match args.action {
        Action::List {
            owner,
            state,
            limit,
            all,
        } => {
            let mut filter = owner.filter();
            filter.state = state;
            list::print(
                &store,
                filter,
                if all { u64::MAX } else { limit },
                args.json,
            )
            .await?;
        }
        Action::Resolve(resolve) => {
            let line = resolve.apply(&store).await?;
            output::print_report(&line, args.json)?;
        }
        Action::Forget { change, force } => {
            output::print_report(&change.forget(&store, force).await?, args.json)?;
        }
        Action::Sweep => {
            let deleted = store.sweep().await.map_err(anyhow::Error::from_boxed)?;
            output::print_report(&Swept { deleted }, args.json)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

impl Owner {
    fn filter(&self) -> Filter {
        let mut filter = Filter::default();
        (filter.service, filter.scope) = (self.service.clone(), self.scope.clone());
        filter
    }
}

impl Change {
    async fn find(&self, store: &KeyStore) -> anyhow::Result<Record> {
        let mut filter = self.owner.filter();
        filter.name = Some(self.key.clone());
        let records = store
            .list(&filter)
            .await
            .map_err(anyhow::Error::from_boxed)?;
        match &records[..] {
            [] => bail!("there is no key {:?}; see `ballast keys list`", self.key),
            [record] => Ok(record.clone()),
            several => {
                let several = Listing(several.iter().map(Line::from).collect());
                bail!(WrongCall(format!(
                    "several keys have this name; add --service or --scope\n{several}"
                )))
            }
        }
    }

    fn decision(&self) -> Decision {
        let login = || {
            ["SUDO_USER", "USER", "USERNAME"]
                .iter()
                .find_map(|name| std::env::var(name).ok())
        };
        Decision {
            by: self.by.clone().or_else(login).unwrap_or("unknown".into()),
            reason: self.reason.clone(),
        }
    }

    async fn forget(&self, store: &KeyStore, force: bool) -> anyhow::Result<Line> {
        let record = self.find(store).await?;
        if record.state == State::Running && !force {
            bail!(
                "the key {:?} is running, and a repeat would run beside it; wait, or add --force",
                self.key
            );
        }
        changed(
            &record,
            store.forget(&record, &self.decision()).await?,
            "forgotten",
        )
    }
}

fn changed(record: &Record, was_changed: bool, state: &'static str) -> anyhow::Result<Line> {
    let key = record.key.name();
    anyhow::ensure!(
        was_changed,
        "the key {key:?} changed just now, and was left as it is; list it again"
    );
    let mut line = Line::from(record);
    line.state = state;
    Ok(line)
}

impl Resolve {
    async fn apply(&self, store: &KeyStore) -> anyhow::Result<Line> {
        let (change, ending) = (&self.change, self.ending()?);
        let record = change.find(store).await?;
        if record.state != State::Unknown {
            bail!(
                "the key {:?} is {}; only an unknown key can be resolved",
                change.key,
                record.state.as_str()
            );
        }
        let state = ending.state().map_or("released", State::as_str);
        let was_changed = store
            .resolve_by(&record, ending, &change.decision())
            .await?;
        changed(&record, was_changed, state)
    }

    fn ending(&self) -> anyhow::Result<Ending> {
        let Some(status) = self.status else {
            let applied = self.value.as_ref().map_or(Ending::NoResult, Ending::json);
            return Ok(if self.applied {
                applied
            } else {
                Ending::Released
            });
        };
        let (mut response, mut body) = (http::Response::builder().status(status), Vec::new());
        if let Some(path) = &self.body {
            use std::io::Read;
            std::fs::File::open(path)
                .and_then(|file| file.take(MAX_BODY + 1).read_to_end(&mut body))
                .with_context(|| format!("cannot read {}", path.display()))?;
            anyhow::ensure!(
                body.len() as u64 <= MAX_BODY,
                "{} is larger than 64 MiB",
                path.display()
            );
            response = response.header(http::header::CONTENT_TYPE, &self.content_type);
        }
        Ok(Ending::response(&response.body(body)?))
    }
}

#[derive(Serialize)]
struct Swept {
    deleted: u64,
}

impl fmt::Display for Swept {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "expired keys deleted: {}", self.deleted)
    }
}
