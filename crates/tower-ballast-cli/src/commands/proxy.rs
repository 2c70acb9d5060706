//! `ballast proxy`

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tower_ballast::Policies;
use tower_ballast::http::Admin;
use tower_ballast::policy::reading::parse_duration;
use tower_ballast_store::{ConsentStore, KeyStore, LedgerStore};
use tracing::level_filters::LevelFilter;

use crate::admin::{self, TokenArg};
use crate::output::WrongCall;
use crate::policy_file;
use crate::proxy::{self, Forwarder, StopSignals, Upstream};
use crate::store::StoreArg;
use crate::telemetry;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The upstream's policy file. Changes to it take effect without a restart
    file: PathBuf,
    /// Where callers connect, such as 127.0.0.1:8080
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    listen: String,
    /// Where requests go, such as https://api.example.com
    #[arg(long, value_name = "URL")]
    // Parsed later, because clap would print a password in a URL that it refuses.
    upstream: String,
    /// Send the caller's Host header, as a SigV4 signature needs
    #[arg(long)]
    preserve_host: bool,
    /// Trust these PEM certificates instead of the system's
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// Speak only HTTP/2 to the upstream, even without TLS
    #[arg(long)]
    http2: bool,
    /// Threads that serve requests [default: one for each core]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// How long requests in flight may take to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    drain: Duration,
    /// Keep the policy as it was at the start
    #[arg(long)]
    no_reload: bool,
    /// Serve /metrics, /breakers and /healthz here, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    admin: Option<String>,
    #[command(flatten)]
    token: TokenArg,
    #[command(flatten)]
    store: StoreArg,
    /// Write a JSON summary of retries, timeouts and breaker trips here on exit
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
}

fn host_and_port(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok() =>
        {
            Ok(text.to_owned())
        }
        _ => Err("expected HOST:PORT, such as 127.0.0.1:8080"),
    }
}

/// Refuses a scope that no request could give, which would turn every keyed one away.
fn check_scopes(explained: &serde_json::Value) -> anyhow::Result<()> {
    let operations = explained["operations"].as_array().into_iter().flatten();
    for part in operations.chain([explained]) {
        let why = match part["settings"]["idempotency.scope"]["value"].as_str() {
            Some("code") => "the proxy has no code to find a scope",
            Some(scope) if scope.starts_with("header:ballast-") => {
                "the proxy keeps `ballast-` headers for itself"
            }
            _ => continue,
        };
        anyhow::bail!("{why}: set idempotency.scope to \"none\", or name a header of your own");
    }
    Ok(())
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut builder = match args.threads {
        Some(1) => Builder::new_current_thread(),
        _ => Builder::new_multi_thread(),
    };
    if let Some(threads) = args.threads {
        builder.worker_threads(threads.into());
    }
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(crate::store::closing(serve(args)));
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    result.map(|()| ExitCode::SUCCESS)
}

async fn serve(args: Args) -> anyhow::Result<()> {
    let upstream: Upstream = args
        .upstream
        .parse()
        .map_err(|why: &str| WrongCall(why.to_owned()))?;
    let (set, policy) = policy_file::load(&args.file)?;
    // `load` has printed the warnings, so logging starts after they would be logged again.
    let mut policies = Policies::from(set);
    let observed = telemetry::start(LevelFilter::INFO, args.admin.is_some())?;
    check_scopes(&serde_json::to_value(policy.explain())?)?;
    if policy.uses_keys() || policy.uses_ledger_or_consents() {
        let database = args.store.open().await?;
        policies = policies
            .with_store(KeyStore::new(&database))
            .with_ledger(LedgerStore::new(&database))
            .with_consents(ConsentStore::new(&database));
    }
    let summary = args.summary.as_deref().map(|path| (path, policies.tally()));
    let write_summary = || match &summary {
        Some((path, tally)) => telemetry::write_summary(path, tally, policy.name()),
        None => Ok(()),
    };
    // Now as well as at the end, so that a bad path is found before there is anything to lose.
    write_summary()?;

    let service = policies.service(policy.name())?;
    let transport = upstream.transport(args.ca_file.as_deref(), args.http2)?;
    let forwarder = Forwarder::new(&service, transport, upstream, args.preserve_host);
    // A pipe cannot be read a second time.
    let _watch = (!args.no_reload && args.file.is_file())
        .then(|| {
            policies.watch_with(|set| {
                set.iter().try_for_each(|policy| {
                    Ok(check_scopes(&serde_json::to_value(policy.explain())?)?)
                })
            })
        })
        .transpose()?;

    if let Some(addr) = &args.admin {
        let routes = Admin::new(&policies).metrics(observed.metrics_renderer());
        admin::serve(addr, routes, &args.token).await?;
    }

    let mut signals = StopSignals::catch()?;
    let listener = TcpListener::bind(&args.listen)
        .await
        .with_context(|| format!("cannot listen on {}", args.listen))?;
    eprintln!(
        "listening on http://{} for {}",
        listener.local_addr()?,
        args.upstream
    );
    let connections = proxy::serve(listener, forwarder, &mut signals).await;

    tracing::info!(connections = connections.count(), "draining");
    let drained = async {
        connections.shutdown().await;
        policies.shutdown().await;
    };
    let ended = tokio::select! {
        () = drained => Ok(()),
        () = tokio::time::sleep(args.drain) => Err(anyhow!("requests were still in flight when --drain ran out")),
        () = signals.next() => Err(anyhow!("requests were still in flight at the second signal")),
    };
    write_summary().and(ended)
}
