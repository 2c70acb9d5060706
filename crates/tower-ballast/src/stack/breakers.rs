//! Turns `[breaker]` and `[breakers.NAME]` into the chains of breakers that calls pass.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::sync::{Arc, Mutex, Weak};

use crate::breaker::{Chain, KeyPart, OpenNodes, Table};
use crate::event::{DEFAULT_BREAKER, Side};
use crate::policy::{BreakerKind, BreakerSettings, NamedBreaker, Settings};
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
        settings: &Settings,
        side: Side,
        asks_for_breaker: bool,
        tables: &Tables,
        events: &Events,
    ) -> Self {
        let stage = settings.stage.as_deref().map(Arc::from);
        let chain = |name: &str, settings: &BreakerSettings| {
            let table = tables.table(name, settings.kind, side);
            let mut chain = Chain::new(on_side(settings.clone(), side), table, events.clone());
            chain.stage.clone_from(&stage);
            chain
        };
        let has_default = settings.breaker.enabled && (side == Side::Client || asks_for_breaker);
        let default = has_default.then(|| chain(DEFAULT_BREAKER, &settings.breaker));
        let named = settings.breakers.iter().filter(|b| applies(b, side));
        let named = named.map(|breaker| chain(&breaker.name, &breaker.settings));
        let all: Vec<_> = default.clone().into_iter().chain(named).collect();

        let by_transport = |chain: &Chain| chain.settings.key.contains(&KeyPart::Transport);
        let (mut attempt, mut cascade) = (Vec::new(), Vec::new());
        for chain in &all {
            match chain.settings.kind {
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
        let stand_in = default.map(|mut chain| {
            chain.settings.key.push(KeyPart::Transport);
            chain
        });
        let transports = attempt.iter().copied().filter(|chain| by_transport(chain));
        let on_transport = Chain::link(transports, None).or(stand_in.map(Arc::new));
        Self {
            attempt: Chain::link(attempt.into_iter(), on_transport),
            cascade: Chain::link(cascade.into_iter(), None),
            each: all.into_iter().map(Arc::new).collect(),
        }
    }
}

/// A server has only the breakers that its own file asks for, and that make sense within one node.
fn applies(breaker: &NamedBreaker, side: Side) -> bool {
    use BreakerKind::{Component, Operation, Stage};
    let serves =
        !breaker.inherited && matches!(breaker.settings.kind, Operation | Stage | Component);
    breaker.settings.enabled && (side == Side::Client || serves)
}

/// A server is one node, so what tells its calls apart is the operation.
fn on_side(mut breaker: BreakerSettings, side: Side) -> BreakerSettings {
    for part in &mut breaker.key {
        if side == Side::Server && *part == KeyPart::Node {
            *part = KeyPart::Operation;
        }
    }
    breaker
}
