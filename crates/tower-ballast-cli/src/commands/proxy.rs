//! `ballast proxy`

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::anyhow;
use tokio::runtime::Builder;
use tower_ballast::Policies;
use tower_ballast::http::Admin;
use tower_ballast::policy::PolicySet;
use tower_ballast::policy::reading::parse_duration;
use tower_ballast_proxy::{
    AccessLog, LimitOptions, LogQueue, RouteOptions, Server, ServicePlan, host_and_port,
};
use tower_ballast_store::{ConsentStore, KeyStore, LedgerStore};

use crate::admin::{self, TokenArg};
use crate::output::{self, WrongCall};
use crate::policy_file;
use crate::signals::{Order, Signals};
use crate::store::StoreArg;
use crate::telemetry;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// A service's policy file, or a folder of them. Changes outside `[proxy]` take effect without a restart
    file: PathBuf,
    #[command(flatten)]
    routes: RouteOptions,
    /// How long requests in flight may take to finish after SIGTERM
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = parse_duration)]
    drain: Duration,
    /// Keep the policy as it was at the start
    #[arg(long)]
    no_reload: bool,
    /// Serve the status page, /metrics, /healthz and the other admin routes here, such as 127.0.0.1:9090
    #[arg(long, value_name = "ADDR", value_parser = host_and_port)]
    admin: Option<String>,
    #[command(flatten)]
    token: TokenArg,
    #[command(flatten)]
    store: StoreArg,
    /// Write a JSON summary of retries, timeouts and breaker trips here on exit
    #[arg(long, value_name = "FILE")]
    summary: Option<PathBuf>,
    /// Append a line of JSON for each request to this file, or to standard output for -
    #[arg(long, value_name = "FILE")]
    access_log: Option<PathBuf>,
    #[command(flatten)]
    limits: LimitOptions,
}

pub(super) fn run(args: Args) -> anyhow::Result<ExitCode> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let access_log = args
        .access_log
        .as_deref()
        .map(AccessLog::open)
        .transpose()?;
    // From here on all of standard error goes this way, since printing could block for ever.
    let log = LogQueue::start("log", std::io::stderr())?;
    let result = runtime.block_on(crate::store::closing(serve(
        args,
        &log,
        access_log.as_ref(),
    )));
    // A name look-up that hangs must not hold up the exit.
    runtime.shutdown_background();
    let code = result.map_or_else(
        |error| output::report_error_to(log.clone(), &error),
        |()| ExitCode::SUCCESS,
    );
    access_log.iter().for_each(AccessLog::finish);
    log.finish();
    Ok(code)
}

async fn serve(args: Args, log: &LogQueue, access_log: Option<&AccessLog>) -> anyhow::Result<()> {
    let mut signals = Signals::catch()?;
    policy_file::require_existing(&args.file)?;
    let set = PolicySet::load(&args.file)?;
    set.warnings().iter().for_each(|warning| log.say(warning));
    let plans = args.routes.plan(&set)?;
    let served = || {
        set.iter()
            .filter(|policy| plans.iter().any(|plan| plan.name() == policy.name()))
    };
    let name = served()
        .map(|policy| policy.name())
        .collect::<Vec<_>>()
        .join(",");
    if plans.is_empty() {
        let file = args.file.display();
        return Err(WrongCall(format!(
            "no service in {file} has an upstream: give --upstream URL, or set proxy.upstream or [endpoints]"
        ))
        .into());
    }
    // The warnings have been printed, so logging starts after they would be logged again.
    let mut policies = Policies::from(set.clone());
    let observed = telemetry::start_serving(log, args.admin.is_some())?;
    if served().any(|policy| {
        policy.uses_keys() || policy.shares_limits() || policy.uses_ledger_or_consents()
    }) {
        let database = args.store.open_named().await?;
        policies = policies
            .with_store(KeyStore::new(&database))
            .with_ledger(LedgerStore::new(&database))
            .with_consents(ConsentStore::new(&database));
    }
    let summary = args.summary.as_deref().map(|path| (path, policies.tally()));
    let write_summary = || match &summary {
        Some((path, tally)) => telemetry::write_summary(path, tally, &name),
        None => Ok(()),
    };
    // Now as well as at the end, so that a bad path is found before there is anything to lose.
    write_summary()?;

    let limits = args.limits.apply()?;
    let is_ready = Arc::new(AtomicBool::new(false));
    if let Some(addr) = &args.admin {
        let (calls, limits) = (observed.metrics_renderer(), limits.clone());
        let routes = Admin::new(&policies).metrics(move || calls() + &limits.render_metrics());
        log.say(admin::serve(addr, routes, &args.token, is_ready.clone()).await?);
    }
    let mut server = Server::start(&plans, &policies, &limits, access_log).await?;
    // A pipe cannot be read a second time.
    let watch = (!args.no_reload && (args.file.is_file() || args.file.is_dir()))
        .then(|| {
            let (routes, plans) = (args.routes.clone(), plans.clone());
            policies.watch_with(move |set| check_reload(set, &routes, &plans))
        })
        .transpose()?;
    is_ready.store(true, Ordering::Relaxed);
    log.say(server.announcements().join("\n"));

    while let order @ (Order::Reload | Order::ReopenLog) = signals.next().await {
        access_log.iter().for_each(|log| log.reopen());
        match &watch {
            _ if order == Order::ReopenLog => tracing::info!("asked to reopen the access log"),
            Some(watch) => watch.reload(),
            None => tracing::info!("the policy stays as it was at the start"),
        }
    }
    is_ready.store(false, Ordering::Relaxed);
    let connections = server.close().await;
    tracing::info!(connections, "draining");
    let drained = async {
        server.drained().await;
        policies.shutdown().await;
    };
    let ended = tokio::select! {
        () = drained => Ok(()),
        () = tokio::time::sleep(args.drain) => Err(anyhow!("requests were still in flight when --drain ran out")),
        () = signals.stop() => Err(anyhow!("requests were still in flight at the second signal")),
    };
    write_summary().and(ended)
}

/// Refuses what a start would refuse.
fn check_reload(
    set: &PolicySet,
    routes: &RouteOptions,
    running: &[ServicePlan],
) -> Result<(), tower::BoxError> {
    if routes.plan(set).map_err(|why| format!("{why:#}"))? != running {
        tracing::warn!("changes to [proxy] take effect at the next start");
    }
    Ok(())
}
