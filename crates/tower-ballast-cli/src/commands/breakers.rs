//! `ballast breakers`

use std::fmt;
use std::process::ExitCode;

use anyhow::Context;
use http::Method;
use serde::Deserialize;
use serde_json::Value;

use crate::admin::TokenArg;
use crate::admin_client::{AdminClient, NOT_ADMIN};
use crate::output;
use crate::table;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    admin: AdminClient,
    #[command(flatten)]
    token: TokenArg,
    /// The service, if the program has more than one
    #[arg(long, global = true, value_name = "NAME")]
    service: Option<String>,
    /// The NAME of [breakers.NAME]. Changes go to [breaker] without it
    #[arg(long, global = true, value_name = "NAME")]
    breaker: Option<String>,
    /// Only this node
    #[arg(long, global = true, value_name = "NAME")]
    node: Option<String>,
    /// Only this transport
    #[arg(long, global = true, value_name = "NAME")]
    transport: Option<String>,
    /// Only this pipeline stage
    #[arg(long, global = true, value_name = "NAME")]
    stage: Option<String>,
    /// Only this operation
    #[arg(long, global = true, value_name = "NAME")]
    operation: Option<String>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::Subcommand)]
enum Action {
    /// Show each breaker's state (the default)
    List,
    /// Say whether a call with these names would be admitted, and exit 1 if not
    Check,
    /// Refuse calls until a reset
    Open,
    /// Admit calls, whatever their results, until a reset
    Close,
    /// Close, forget failures and end any forcing
    Reset,
}

pub(super) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let action = args.action.unwrap_or(Action::List);
    let reply = ask(&args, action).await?;
    let (text, fine) = if action == Action::Check {
        let verdict = Verdict::deserialize(&reply).context(NOT_ADMIN)?;
        (verdict.to_string(), verdict.admitted)
    } else {
        (
            Listing::deserialize(&reply).context(NOT_ADMIN)?.to_string(),
            true,
        )
    };
    if args.json {
        output::print_json(&reply)?;
    } else {
        output::print(text.trim_end())?;
    }
    Ok(if fine {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

async fn ask(args: &Args, action: Action) -> anyhow::Result<Value> {
    let (method, route) = match action {
        Action::List => (Method::GET, ""),
        Action::Check => (Method::GET, "/check"),
        Action::Open => (Method::POST, "/open"),
        Action::Close => (Method::POST, "/close"),
        Action::Reset => (Method::POST, "/reset"),
    };
    let token = match method {
        Method::POST => args.token.read()?,
        _ => None,
    };
    let target = format!("/breakers{route}?{}", args.query());
    args.admin.ask(method, &target, token).await
}

impl Args {
    fn query(&self) -> String {
        let pairs = [
            ("service", &self.service),
            ("breaker", &self.breaker),
            ("node", &self.node),
            ("transport", &self.transport),
            ("stage", &self.stage),
            ("operation", &self.operation),
        ];
        let given = pairs
            .into_iter()
            .filter_map(|(name, value)| Some((name, value.as_ref()?)));
        url::form_urlencoded::Serializer::new(String::new())
            .extend_pairs(given)
            .finish()
    }
}

#[derive(Deserialize)]
struct Verdict {
    admitted: bool,
    reason: Option<String>,
    retry_after_ms: Option<u64>,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason.as_ref().zip(self.retry_after_ms) {
            Some((reason, wait)) => write!(
                f,
                "refused: {}; retry in {}",
                reason.escape_debug(),
                seconds(wait)
            ),
            None => f.write_str("admitted"),
        }
    }
}

#[derive(Deserialize)]
struct Listing {
    breakers: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    service: String,
    breaker: String,
    node: Option<String>,
    transport: Option<String>,
    stage: Option<String>,
    operation: Option<String>,
    state: String,
    forced: bool,
    failures: u32,
    threshold: u32,
    cause: Option<String>,
    retry_after_ms: Option<u64>,
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = self.breakers.iter().map(|row| {
            let names = [&row.node, &row.transport, &row.stage, &row.operation];
            let key: Vec<_> = names.into_iter().filter_map(Option::as_deref).collect();
            let forced = if row.forced { " (forced)" } else { "" };
            let counting = row.state == "closed" || row.failures > 0;
            let failures = counting.then(|| format!("{}/{}", row.failures, row.threshold));
            let wait = row.retry_after_ms.filter(|_| !row.forced).map(seconds);
            [
                row.service.clone(),
                row.breaker.clone(),
                key.join(" "),
                format!("{}{forced}", row.state),
                failures.unwrap_or_default(),
                wait.unwrap_or_default(),
                row.cause.clone().unwrap_or_default(),
            ]
        });
        let heads = [
            "SERVICE", "BREAKER", "KEY", "STATE", "FAILURES", "RETRY IN", "CAUSE",
        ];
        table::write(
            f,
            heads,
            rows,
            "no breakers: one is listed once a call has used it",
        )
    }
}

fn seconds(millis: u64) -> String {
    format!("{}s", millis.div_ceil(1_000))
}
