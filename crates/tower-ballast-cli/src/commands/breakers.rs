//! `ballast breakers`

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use http::header::AUTHORIZATION;
use http::{Method, Request, StatusCode};
use serde::Deserialize;
use serde_json::Value;
use tower_ballast::http::Body;
use tower_ballast_proxy::Upstream;

use crate::admin::TokenArg;
use crate::output::{self, WrongCall};
use crate::table;

const TIME_LIMIT: Duration = Duration::from_secs(30);
/// Room for about a million breakers.
const MAX_REPLY: usize = 256 << 20;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Where the admin router is: HOST:PORT, or a URL with the path that it is mounted at
    #[arg(
        long,
        global = true,
        value_name = "URL",
        env = "BALLAST_ADMIN",
        hide_env_values = true
    )]
    admin: Option<String>,
    #[command(flatten)]
    token: TokenArg,
    /// Trust these PEM certificates instead of the system's
    #[arg(long, global = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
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
    let reply = tokio::time::timeout(TIME_LIMIT, ask(&args, action))
        .await
        .map_err(|_| anyhow!("the admin router did not answer within {TIME_LIMIT:?}"))??;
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

const NOT_ADMIN: &str = "the reply is not an admin router's; check the port and path in --admin";

async fn ask(args: &Args, action: Action) -> anyhow::Result<Value> {
    let (method, route) = match action {
        Action::List => (Method::GET, ""),
        Action::Check => (Method::GET, "/check"),
        Action::Open => (Method::POST, "/open"),
        Action::Close => (Method::POST, "/close"),
        Action::Reset => (Method::POST, "/reset"),
    };
    let server = locate(args.admin.as_deref())?;
    let mut request = Request::builder()
        .method(&method)
        .uri(format!("/breakers{route}?{}", args.query()));
    if method == Method::POST
        && let Some(token) = args.token.read()?
    {
        request = request.header(AUTHORIZATION, format!("Bearer {token}"));
    }

    let request = request.body(Body::empty())?;
    let response = server.send(request, args.ca_file.as_deref()).await;
    let response = response.map_err(anyhow::Error::from_boxed);
    let response = response.with_context(|| format!("cannot reach {server}"))?;
    let status = response.status();
    let body = response.into_body().bytes(MAX_REPLY).await;
    let body = body.map_err(|error| anyhow!("cannot read the reply: {error}"))?;
    let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
    match (status, reply["title"].as_str()) {
        (StatusCode::OK, _) => Ok(reply),
        (StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND, Some(why)) => {
            Err(WrongCall(why.to_owned()).into())
        }
        (StatusCode::UNAUTHORIZED, Some(why)) => {
            bail!("{why}; set BALLAST_ADMIN_TOKEN or --admin-token-file")
        }
        (_, Some(why)) => bail!("{why}"),
        (_, None) => bail!("{status}: {NOT_ADMIN}"),
    }
}

/// The server, and the path that the router is mounted at. Errors leave out the text, which may
/// hold a password.
fn locate(admin: Option<&str>) -> Result<Upstream, WrongCall> {
    let wrong = || {
        WrongCall(
            "--admin (or BALLAST_ADMIN) takes HOST:PORT or http[s]://HOST[:PORT][/PATH]".into(),
        )
    };
    let admin = admin.ok_or_else(wrong)?.trim();
    let scheme = if admin.contains("://") { "" } else { "http://" };
    format!("{scheme}{admin}").parse().map_err(|_| wrong())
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
            ]
        });
        let heads = ["SERVICE", "BREAKER", "KEY", "STATE", "FAILURES", "RETRY IN"];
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
