//! `ballast outbox`

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use tower_ballast::policy::reading::parse_duration;
use tower_ballast_store::outbox::{Entry, Outbox};

use crate::store::StoreArg;
use crate::{output, table};

const DEFAULT_LIMIT: u32 = 1000;
const MAX_LIMIT: u32 = 1_000_000;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    store: StoreArg,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List undelivered messages, oldest first. This is the default
    List {
        /// Only this topic's messages
        #[arg(long)]
        topic: Option<String>,
        /// Only dead messages
        #[arg(long)]
        dead: bool,
        /// The most messages to list
        #[arg(long, default_value_t = DEFAULT_LIMIT, value_parser = clap::value_parser!(u32).range(1..=MAX_LIMIT.into()))]
        limit: u32,
    },
    /// Have dead messages sent again, with the same keys
    Resend {
        /// Their ids
        #[arg(required_unless_present = "all", conflicts_with_all = ["all", "topic"])]
        ids: Vec<i64>,
        /// Every dead message
        #[arg(long)]
        all: bool,
        /// With --all: only this topic's
        #[arg(long)]
        topic: Option<String>,
        /// Let them go to another receiver than the one that they may already have reached
        #[arg(long)]
        anywhere: bool,
    },
    /// Delete dead messages for good, so that their partitions move on
    Discard {
        /// Their ids
        #[arg(required = true)]
        ids: Vec<i64>,
    },
    /// Delete old dead messages for good
    Prune {
        /// How long ago they were committed, such as 30d
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        older_than: Duration,
        /// Only this topic's messages
        #[arg(long)]
        topic: Option<String>,
        /// Also messages that are still waiting, which are then never delivered
        #[arg(long)]
        waiting: bool,
    },
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let outbox = Outbox::new(&args.store.open_existing().await?);
    let mut changes = Changes::default();
    match args.action.unwrap_or(Action::List {
        topic: None,
        dead: false,
        limit: DEFAULT_LIMIT,
    }) {
        Action::List { topic, dead, limit } => {
            let mut entries = match dead {
                true => outbox.list_dead(topic.as_deref(), limit + 1).await?,
                false => outbox.list(topic.as_deref(), limit + 1).await?,
            };
            table::cut(&mut entries, limit);
            output::print_report(
                &Listing(entries.into_iter().map(Line::from).collect()),
                args.json,
            )?;
            return Ok(ExitCode::SUCCESS);
        }
        Action::Prune {
            older_than,
            topic,
            waiting,
        } => {
            let pruned = match waiting {
                true => {
                    outbox
                        .prune_undelivered(topic.as_deref(), older_than)
                        .await?
                }
                false => outbox.prune_dead(topic.as_deref(), older_than).await?,
            };
            output::print_report(&Pruning { pruned }, args.json)?;
            return Ok(ExitCode::SUCCESS);
        }
        Action::Resend {
            mut ids,
            all,
            topic,
            anywhere,
        } => {
            if all {
                ids = outbox
                    .list_dead(topic.as_deref(), MAX_LIMIT)
                    .await?
                    .iter()
                    .map(|entry| entry.id)
                    .collect();
            }
            for id in ids {
                let was_dead = match anywhere {
                    true => outbox.resend_anywhere(id).await?,
                    false => outbox.resend(id).await?,
                };
                if was_dead {
                    &mut changes.resent
                } else {
                    &mut changes.not_dead
                }
                .push(id);
            }
        }
        Action::Discard { ids } => {
            for id in ids {
                if outbox.discard(id).await? {
                    &mut changes.discarded
                } else {
                    &mut changes.not_dead
                }
                .push(id);
            }
        }
    }
    output::print_report(&changes, args.json)?;
    Ok(if changes.not_dead.is_empty() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

#[derive(Serialize)]
struct Pruning {
    pruned: u64,
}

impl fmt::Display for Pruning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "messages pruned: {}", self.pruned)
    }
}

#[derive(Default, Serialize)]
struct Changes {
    resent: Vec<i64>,
    discarded: Vec<i64>,
    not_dead: Vec<i64>,
}

impl fmt::Display for Changes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = [
            (&self.resent, "will be sent again"),
            (&self.discarded, "was discarded"),
            (&self.not_dead, "is not a dead message, and was left alone"),
        ];
        if groups.iter().all(|(ids, _)| ids.is_empty()) {
            return f.write_str("no dead messages");
        }
        groups
            .iter()
            .try_for_each(|(ids, fate)| ids.iter().try_for_each(|id| writeln!(f, "{id} {fate}")))
    }
}

#[derive(Serialize)]
struct Line {
    id: i64,
    topic: String,
    partition: String,
    key: String,
    run_id: Option<String>,
    state: &'static str,
    created_at: String,
    failures: i64,
    last_error: Option<String>,
    sent_to: Option<String>,
}

impl From<Entry> for Line {
    fn from(entry: Entry) -> Self {
        let Entry {
            id,
            topic,
            partition,
            key,
            run_id,
            created_at,
            dead,
            failures,
            last_error,
            sent_to,
            ..
        } = entry;
        let (state, created_at) = (
            if dead { "dead" } else { "waiting" },
            table::time(created_at),
        );
        Self {
            id,
            topic,
            partition,
            key,
            run_id,
            state,
            created_at,
            failures,
            last_error,
            sent_to,
        }
    }
}

#[derive(Serialize)]
struct Listing(Vec<Line>);

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.0.iter().map(|line| {
            let error = line.last_error.as_deref().unwrap_or_default();
            let cells: [&dyn fmt::Display; 7] = [
                &line.id,
                &line.topic,
                &line.partition,
                &line.state,
                &line.created_at,
                &line.failures,
                &error,
            ];
            cells.map(ToString::to_string)
        });
        let heads = [
            "ID",
            "TOPIC",
            "PARTITION",
            "STATE",
            "CREATED",
            "FAILURES",
            "LAST ERROR",
        ];
        table::write(f, heads, rows, "no undelivered messages")
    }
}
