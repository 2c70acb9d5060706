//! Endpoints that do the same work, and the choice of one.

use std::collections::HashMap;
use std::net::ToSocketAddrs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use arc_swap::ArcSwap;
use rand::RngExt;
use tokio::time::Instant;

use super::Load;
use crate::node::Nodes;
use crate::protocol::{Endpoint, PossibleCredential};
use crate::support::lock;

/// Further endpoints of one set are left out.
const MAX_MEMBERS: usize = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) load: Arc<Load>,
    /// A name whose addresses are not known yet, so each request may reach another.
    pub(crate) is_unresolved: bool,
}

#[derive(Debug, Default)]
pub(crate) struct EndpointSet {
    members: ArcSwap<Vec<Member>>,
    /// It has been given endpoints, even if none is left.
    is_given: AtomicBool,
    dns: Option<Dns>,
}

#[derive(Debug)]
struct Dns {
    name: Endpoint,
    refresh: Duration,
    /// The client checks a certificate against the name, and not against the address.
    balances_over_tls: Arc<AtomicBool>,
    asked: Mutex<Option<Instant>>,
}

impl EndpointSet {
    /// The addresses of `name`. Until they are known the name stands for them, so no call waits.
    pub(crate) fn from_dns(
        name: Endpoint,
        refresh: Duration,
        balances_over_tls: Arc<AtomicBool>,
    ) -> Self {
        let dns = Some(Dns {
            name: name.clone(),
            refresh,
            balances_over_tls,
            asked: Mutex::default(),
        });
        let set = Self {
            dns,
            ..Self::default()
        };
        set.replace([name]);
        set
    }

    #[inline]
    pub(crate) fn is_given(&self) -> bool {
        self.is_given.load(Ordering::Acquire)
    }

    /// An endpoint that stays keeps its load. One that leaves finishes its calls.
    pub(crate) fn replace(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        let old = self.members.load();
        let mut loads: HashMap<_, _> = old
            .iter()
            .map(|it| (it.endpoint.url().to_owned(), it.load.clone()))
            .collect();
        let members = endpoints
            .into_iter()
            .take(MAX_MEMBERS)
            .map(|endpoint| Member {
                load: loads.entry(endpoint.url().to_owned()).or_default().clone(),
                is_unresolved: self.dns.as_ref().is_some_and(|dns| dns.name == endpoint),
                endpoint,
            });
        self.members.store(Arc::new(members.collect()));
        self.is_given.store(true, Ordering::Release);
    }

    pub(crate) fn member(&self, url: &str) -> Option<Member> {
        self.members
            .load()
            .iter()
            .find(|member| member.endpoint.url() == url)
            .cloned()
    }

    /// Logs why a request with these possible credentials cannot come to this set, if it is a fallback's.
    pub(crate) fn log_unsettled(&self, possible_credentials: &[PossibleCredential], service: &str) {
        if let Some(Member { endpoint, .. }) = self.members.load().first()
            && let Some(group) = endpoint.fallback_group()
        {
            group.log_unsettled(possible_credentials, service, endpoint.url());
        }
    }

    /// The less loaded of two members, drawn at random among those that `is_fit` takes.
    pub(crate) fn pick(
        self: &Arc<Self>,
        nodes: &Nodes,
        now: Instant,
        is_fit: impl Fn(&Endpoint) -> bool,
    ) -> Option<Member> {
        self.refresh_if_due(now);
        let members = self.members.load();
        let count = Some(members.len()).filter(|count| *count > 0)?;
        let (start, stride) = nodes.draw(|rng| {
            (
                rng.random_range(0..count),
                rng.random_range(1..count.max(2)),
            )
        });
        let from = |start| (start..start + count).map(|at| at % count);
        let first = from(start).find(|at| is_fit(&members[*at].endpoint))?;
        let second = from(first + stride).find(|at| *at != first && is_fit(&members[*at].endpoint));
        // An endpoint that rejects its requests gets no more than the draws in which it comes first.
        let better = second.filter(|second| {
            let (first, second) = (&members[first].load, &members[*second].load);
            second.is_below(first, now) && !second.rejects_more_than(first)
        });

        Some(members[better.unwrap_or(first)].clone())
    }

    /// Calls start the lookups, so that a set which nobody uses has no task.
    fn refresh_if_due(self: &Arc<Self>, now: Instant) {
        let Some(dns) = &self.dns else { return };
        if dns.name.scheme() == "https" && !dns.balances_over_tls.load(Ordering::Relaxed) {
            return;
        }
        let mut asked = lock(&dns.asked);
        if asked.is_some_and(|asked| now - asked < dns.refresh) {
            return;
        }
        *asked = Some(now);
        let (set, name) = (self.clone(), dns.name.clone());
        tokio::task::spawn_blocking(move || {
            let found = name.host_and_port().to_socket_addrs();
            let mut found = Vec::from_iter(found.into_iter().flatten());
            found.sort();
            found.dedup();
            if found.is_empty() {
                tracing::warn!(
                    name = name.node(),
                    "the name has no address; keeping the last endpoints"
                );
            } else {
                set.replace(
                    found
                        .into_iter()
                        .filter_map(|address| name.at_address(address)),
                );
            }
        });
    }
}
