//! The running proxy: its listeners, and the TLS files that they and the transports follow.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::Context;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tower_ballast::Policies;

use super::forward::Forwarder;
use super::routes::Routes;
use super::upstream::{Connector, Transport};
use super::{AccessLog, Limits, ServicePlan, tls};
use crate::error::{BadOption, Error};
use crate::listener::Listener;

const TLS_INTERVAL: Duration = Duration::from_secs(1);

/// A running proxy. Dropping it closes its ports.
#[derive(Debug)]
pub struct Server {
    announcements: Vec<String>,
    listeners: JoinSet<()>,
    stop: CancellationToken,
    limits: Arc<Limits>,
    /// The thread that follows the TLS files ends when this is dropped.
    _following: mpsc::Sender<()>,
}

impl Server {
    /// Serves nothing unless it can serve everything.
    pub async fn start(
        plans: &[ServicePlan],
        policies: &Policies,
        limits: &Arc<Limits>,
        access_log: Option<&AccessLog>,
    ) -> Result<Self, Error> {
        Self::bind(plans, policies, limits, access_log)
            .await
            .map_err(Error)
    }

    async fn bind(
        plans: &[ServicePlan],
        policies: &Policies,
        limits: &Arc<Limits>,
        access_log: Option<&AccessLog>,
    ) -> anyhow::Result<Self> {
        let mut by_address = BTreeMap::<&str, Vec<&ServicePlan>>::new();
        for plan in plans {
            let nowhere = || {
                BadOption(format!(
                    "`{}` needs --listen ADDR, or proxy.listen",
                    plan.name
                ))
            };
            by_address
                .entry(plan.listen.as_deref().ok_or_else(nowhere)?)
                .or_default()
                .push(plan);
        }
        let (mut transports, mut certificates) = (Vec::new(), Vec::new());
        let (mut bound, mut announcements) = (Vec::new(), Vec::new());
        for (address, plans) in by_address {
            let mut routes = Routes::default();
            for plan in &plans {
                let transport = transport(plan, limits)
                    .with_context(|| format!("cannot serve `{}`", plan.name))?;
                routes.add(plan, &policies.service(&plan.name)?, transport.clone());
                transports.push(transport);
            }
            let tls = plans[0]
                .tls
                .as_ref()
                .map(tls::server)
                .transpose()?
                .map(Arc::new);
            certificates.extend(tls.clone());
            let listener = Listener::bind(address, tls, limits.clone()).await?;
            let url = listener.url()?;
            announcements.extend(plans.iter().map(|plan| announce(plan, &url)));
            let (address, limits) = (listener.address()?, limits.clone());
            let forwarder = Forwarder::new(routes, address, limits, access_log.cloned());
            bound.push((listener, forwarder));
        }

        let (following, dropped) = mpsc::channel();
        let runtime = tokio::runtime::Handle::current();
        std::thread::Builder::new()
            .name("tls files".to_owned())
            .spawn(move || {
                let _runtime = runtime.enter();
                while dropped.recv_timeout(TLS_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    transports.iter().for_each(Transport::refresh_tls);
                    for certificate in &certificates {
                        certificate.refresh();
                    }
                }
            })?;
        let stop = CancellationToken::new();
        let serving = bound
            .into_iter()
            .map(|(listener, forwarder)| listener.serve(forwarder, stop.clone()));
        Ok(Server {
            announcements,
            listeners: serving.collect(),
            stop,
            limits: limits.clone(),
            _following: following,
        })
    }

    /// A line for each service, which says where it is served.
    pub fn announcements(&self) -> &[String] {
        &self.announcements
    }

    /// Closes the ports, and gives the number of connections that are left.
    pub async fn close(&mut self) -> usize {
        self.stop.cancel();
        while self.listeners.join_next().await.is_some() {}
        self.limits.connections.in_use()
    }

    /// Waits for those connections to end.
    pub async fn drained(&self) {
        self.limits.connections.all_free().await;
        self.limits.requests.all_free().await;
    }
}

fn transport(plan: &ServicePlan, limits: &Arc<Limits>) -> anyhow::Result<Transport> {
    let tls = tls::Client::load(plan.ca_file.as_deref(), plan.identity.as_ref())?;
    if plan.upstreams.first.has_tls() && plan.ca_file.is_none() {
        tls::system_roots()?;
    }
    let connector = Connector {
        tls,
        timeout: plan.connect_timeout,
        limits: limits.clone(),
    };
    Ok(Transport::new(connector, plan.http2))
}

fn announce(plan: &ServicePlan, url: &str) -> String {
    let ServicePlan {
        name,
        upstreams,
        path_prefix,
        hosts,
        ..
    } = plan;
    let route = [hosts.join(", "), path_prefix.clone()].join(" ");
    let route = format!("{name} {}", route.trim());
    let upstream = match &upstreams.replicas[..] {
        [] => upstreams.first.to_string(),
        replicas => Vec::from_iter(replicas.iter().map(|replica| replica.url())).join(", "),
    };
    format!("listening on {url} for {upstream} ({})", route.trim_end())
}
