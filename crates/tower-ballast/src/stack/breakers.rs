//! Turns `[breaker]` and `[breakers.NAME]` into the chains of breakers that calls pass.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, Weak};

use crate::breaker::{self, Brake, Chain, KeyPart, OpenNodes, Restarts, Table};
use crate::event::{DEFAULT_BREAKER, Side};
use crate::policy::breakers::{BrakeMode, BreakerKind, NamedBreaker, OnOpen};
use crate::policy::{self, BreakerKeyPart, BreakerSettings};
use crate::support::lock;
use crate::telemetry::Events;

/// The state of one service's breakers.
#[derive(Debug)]
pub(super) struct Tables {
    seed: u64,
    pub(super) open_nodes: Arc<OpenNodes>,
    /// A table lives while some version of the policy has its name and kind.
    tables: Mutex<HashMap<(String, BreakerKind), Weak<Table>>>,
}

impl Tables {
    pub(super) fn new(seed: Option<u64>) -> Self {
        Self {
            seed: seed.unwrap_or_else(rand::random),
            open_nodes: Arc::default(),
            tables: Mutex::default(),
        }
    }

    fn table(&self, name: &str, kind: BreakerKind, side: Side) -> Arc<Table> {
        let name = match side {
            Side::Server => format!("server.{name}"),
            _ => name.to_owned(),
        };
        let key = (name, kind);
        let mut tables = lock(&self.tables);
        if let Some(table) = tables.get(&key).and_then(Weak::upgrade) {
            return table;
        }
        tables.retain(|_, table| table.strong_count() > 0);
        let seed = foldhash::quality::FixedState::with_seed(self.seed).hash_one(&key.0);
        let holds_nodes = matches!(kind, BreakerKind::Node | BreakerKind::CrossTransport);
        let table = Arc::new(Table::new(
            &key.0,
            seed,
            self.open_nodes.clone(),
            holds_nodes,
        ));
        tables.insert(key, Arc::downgrade(&table));
        table
    }
}

/// The breakers of one operation, at one end of a call.
#[derive(Debug)]
pub(super) struct Chains {
    /// What each attempt passes.
    pub(super) attempt: Option<Arc<Chain>>,
    /// What a failover passes once, around all of its transports.
    pub(super) cascade: Option<Arc<Chain>>,
    /// Each breaker alone.
    pub(super) each: Vec<Arc<Chain>>,
}

impl Chains {
    pub(super) fn new(
        settings: &policy::Settings,
        side: Side,
        asks_for_breaker: bool,
        tables: &Tables,
        events: &Events,
    ) -> Self {
        let chain = |name: &str, kind, settings| {
            let table = tables.table(name, kind, side);
            (kind, Chain::new(settings, table, events.clone()))
        };
        let has_default = settings.breaker.enabled && (side == Side::Client || asks_for_breaker);
        let default = has_default.then(|| {
            chain(
                DEFAULT_BREAKER,
                BreakerKind::Node,
                common(&settings.breaker, side),
            )
        });
        let named = settings.breakers.0.iter().filter(|b| applies(b, side));
        let named = named.map(|b| chain(&b.name, b.kind, of_kind(b, side)));
        let all: Vec<_> = default.clone().into_iter().chain(named).collect();

        let by_transport = |chain: &Chain| chain.settings.key.contains(KeyPart::Transport);
        let (mut attempt, mut cascade) = (Vec::new(), Vec::new());
        for (kind, chain) in &all {
            match kind {
                BreakerKind::Daemon | BreakerKind::Custom => {}
                _ if chain.settings.only_signals() => {}
                BreakerKind::CrossTransport => cascade.push(chain),
                _ => {
                    attempt.push(chain);
                    cascade.extend(Some(chain).filter(|chain| !by_transport(chain)));
                }
            }
        }
        // Without a breaker for each transport, every call would wait for the dead one first.
        let stand_in = default.map(|(_, mut chain)| {
            chain.settings.key = chain.settings.key.with(KeyPart::Transport);
            chain
        });
        let transports = attempt.iter().copied().filter(|chain| by_transport(chain));
        let on_transport = Chain::link(transports, None).or(stand_in.map(Arc::new));
        Self {
            attempt: Chain::link(attempt.into_iter(), on_transport),
            cascade: Chain::link(cascade.into_iter(), None),
            each: all.into_iter().map(|(_, chain)| Arc::new(chain)).collect(),
        }
    }
}

/// A server has only the breakers that its own file asks for, and that make sense within one node.
fn applies(breaker: &NamedBreaker, side: Side) -> bool {
    use BreakerKind::{Component, Operation, Stage};
    let serves = !breaker.inherited && matches!(breaker.kind, Operation | Stage | Component);
    breaker.common.enabled && (side == Side::Client || serves)
}

fn of_kind(breaker: &NamedBreaker, side: Side) -> breaker::BreakerSettings {
    let restarts = breaker.daemon.as_ref().map(|daemon| Restarts {
        delay: daemon.restart_delay,
        stable_after: daemon.stable_after,
    });
    breaker::BreakerSettings {
        kind: breaker.kind.as_str(),
        degraded_threshold: breaker.component.as_ref().map(|c| c.degraded_threshold),
        brake: breaker.cluster.as_ref().map(|cluster| Brake {
            open_share: cluster.open_share,
            min_nodes: cluster.min_nodes,
            blocks: cluster.mode == BrakeMode::Block,
        }),
        restarts: restarts.unwrap_or_default(),
        ..common(&breaker.common, side)
    }
}

fn common(breaker: &BreakerSettings, side: Side) -> breaker::BreakerSettings {
    let key = breaker.key.iter().map(|part| match part {
        // A server is one node, so what tells its calls apart is the operation.
        BreakerKeyPart::Node if side == Side::Server => KeyPart::Operation,
        BreakerKeyPart::Node => KeyPart::Node,
        BreakerKeyPart::Transport => KeyPart::Transport,
        BreakerKeyPart::Stage => KeyPart::Stage,
        BreakerKeyPart::Operation => KeyPart::Operation,
    });
    breaker::BreakerSettings {
        key: key.collect(),
        waits: breaker.on_open == OnOpen::Wait,
        failure_threshold: breaker.failure_threshold,
        failure_rate: breaker.failure_rate,
        window: breaker.window,
        recovery_timeout: breaker.recovery_timeout,
        recovery_jitter: breaker.recovery_jitter,
        half_open_max_calls: breaker.half_open_max_calls,
        success_threshold: breaker.success_threshold,
        slow_after: breaker.slow_after,
        max_keys: breaker.max_keys,
        ..breaker::BreakerSettings::default()
    }
}
