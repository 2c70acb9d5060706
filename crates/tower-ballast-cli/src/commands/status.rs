//! `ballast status`

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use http::Method;
use serde::Deserialize;
use tower_ballast::status::Snapshot;

use crate::admin_client::{AdminClient, NOT_ADMIN};
use crate::output::{self, WrongCall};
use crate::table;

const INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    admin: AdminClient,
    /// Show it again every two seconds, until interrupted
    #[arg(long)]
    watch: bool,
    /// Print JSON, on one line
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    if args.watch {
        return watch(&args).await;
    }
    output::print(read(&args).await?)?;
    Ok(ExitCode::SUCCESS)
}

async fn read(args: &Args) -> anyhow::Result<String> {
    let reply = args.admin.ask(Method::GET, "/status", None).await?;
    let snapshot = Snapshot::deserialize(&reply).context(NOT_ADMIN)?;
    Ok(match args.json {
        true => reply.to_string(),
        false => snapshot.to_string().trim_end().to_owned(),
    })
}

/// Outlasts a restart of the program. It ends when nobody reads the output.
async fn watch(args: &Args) -> anyhow::Result<ExitCode> {
    let clear = if io::stdout().is_terminal() {
        CLEAR_SCREEN
    } else {
        ""
    };
    loop {
        let (reading, time) = (read(args).await, table::time(SystemTime::now()));
        let frame = match reading {
            Err(error) if error.is::<WrongCall>() => return Err(error),
            Ok(line) if args.json => line,
            Err(error) if args.json => {
                serde_json::json!({ "error": format!("{error:#}") }).to_string()
            }
            Ok(text) => format!("{clear}{time}\n{text}\n"),
            Err(error) => format!("{clear}{time}\nerror: {error:#}\n"),
        };
        let written = writeln!(io::stdout(), "{frame}");
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                return Ok(ExitCode::SUCCESS);
            }
            written => written?,
        }
        tokio::time::sleep(INTERVAL).await;
    }
}
