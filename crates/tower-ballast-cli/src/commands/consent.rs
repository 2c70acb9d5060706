//! `ballast consent`

use std::fmt;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use tower_ballast::policy::reading::parse_duration;
use tower_ballast_store::{ConsentStore, Error, ErrorKind};

use crate::output::{self, WrongCall};
use crate::store::StoreArg;
use crate::table;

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
    /// Record a subject's consent
    Grant {
        /// The person or community, as calls name them
        subject: String,
        /// Only to this purpose [default: every purpose that was not withdrawn by name]
        #[arg(long)]
        purpose: Option<String>,
        /// How long it lasts, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = parse_duration)]
        expires_in: Option<Duration>,
    },
    /// Withdraw a subject's consent, and purge their stored results and that purpose's undelivered messages
    Revoke {
        /// The person or community, as calls name them
        subject: String,
        /// Only to this purpose [default: to everything]
        #[arg(long)]
        purpose: Option<String>,
    },
}

#[derive(Debug, Serialize)]
struct Change {
    subject: String,
    purpose: Option<String>,
    granted: bool,
    expires: Option<String>,
    purged: u64,
    purged_messages: u64,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let change = match args.action {
        Action::Grant {
            subject,
            purpose,
            expires_in,
        } => {
            let consents = ConsentStore::new(&args.store.open().await?);
            let expires = consents
                .grant(&subject, purpose.as_deref(), expires_in)
                .await;
            let expires = expires.map_err(explain)?.map(table::time);
            Change {
                subject,
                purpose,
                granted: true,
                expires,
                purged: 0,
                purged_messages: 0,
            }
        }
        Action::Revoke { subject, purpose } => {
            // A withdrawal that went into a new, empty file would stop nothing.
            let consents = ConsentStore::new(&args.store.open_existing().await?);
            let known = consents.knows(&subject).await?;
            let purged = consents
                .withdraw(&subject, purpose.as_deref())
                .await
                .map_err(explain)?;
            if !known {
                eprintln!(
                    "warning: {subject:?} had no consent on record; names are compared exactly"
                );
            }
            Change {
                subject,
                purpose,
                granted: false,
                expires: None,
                purged: purged.results,
                purged_messages: purged.messages,
            }
        }
    };
    output::print_report(&change, args.json)?;
    Ok(ExitCode::SUCCESS)
}

fn explain(error: Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::Invalid => WrongCall(error.to_string()).into(),
        _ => error.into(),
    }
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            subject,
            purged,
            purged_messages,
            ..
        } = self;
        let purpose = match (&self.purpose, self.granted) {
            (Some(purpose), _) => purpose,
            (None, true) => "every purpose that was not withdrawn by name",
            (None, false) => "every purpose",
        };
        if self.granted {
            let end = self.expires.as_deref().unwrap_or("revoked");
            write!(f, "{subject}: consent granted to {purpose}, until {end}")
        } else {
            write!(
                f,
                "{subject}: consent withdrawn from {purpose}; stored results purged: {purged}; messages purged: {purged_messages}"
            )
        }
    }
}
