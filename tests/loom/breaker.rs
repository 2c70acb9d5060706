//! Loom's models of breakers that threads share. `tests/loom` runs them.

use std::sync::Arc;

use super::circuit::Circuit;
use super::machine::Machine;
use super::{Breaker, BreakerSettings, BreakerState, Chain, OpenNodes, Permit, Table};
use crate::event::DEFAULT_BREAKER;
use crate::models::{explore, long_ago, race, spawn};
use crate::outcome::Failure;
use crate::policy::{BrakeMode, ClusterSettings};
use crate::protocol::Names;
use crate::telemetry::Events;

/// One section's breakers, of which most models use only the one for node `a`.
#[derive(Clone)]
struct Rig {
    chain: Arc<Chain>,
    breaker: Breaker,
}

impl Rig {
    fn new(settings: BreakerSettings) -> Self {
        Self::with_table(settings, Table::default())
    }

    fn with_table(settings: BreakerSettings, table: Table) -> Self {
        let chain = Arc::new(Chain::new(settings, Arc::new(table), Events::default()));
        let breaker = Breaker::of(chain.clone());
        Self { chain, breaker }
    }

    fn acquire(&self) -> Option<Permit> {
        self.breaker.acquire(node("a")).ok()
    }

    fn succeed(&self) {
        self.acquire().into_iter().for_each(Permit::succeed);
    }

    fn fail(&self) {
        self.fail_at("a");
    }

    fn fail_at(&self, name: &str) {
        self.breaker.acquire(node(name)).into_iter().for_each(fail);
    }

    /// Opens the breaker so long ago that the next call is a probe.
    fn make_probe_due(&self) {
        self.succeed();
        self.circuit()
            .change(&self.chain.settings, &self.chain.events, |machine| {
                machine.follow(true, long_ago())
            });
    }

    fn circuit(&self) -> Arc<Circuit> {
        self.chain.table.find(node("a")).unwrap()
    }

    fn state(&self) -> BreakerState {
        self.circuit().read(Machine::state)
    }
}

fn node(name: &str) -> Names<'_> {
    Names::new().with_node(name)
}

fn fail(permit: Permit) {
    permit.fail(&Failure::from_code(Failure::CONNECTION_REFUSED));
}

/// One probe at a time, and one success closes.
fn opening_after(failure_threshold: u32) -> BreakerSettings {
    BreakerSettings {
        failure_threshold,
        half_open_max_calls: 1,
        success_threshold: 1,
        ..BreakerSettings::timed()
    }
}

#[test]
fn there_are_never_more_probes_than_allowed() {
    explore(|| {
        let rig = Rig::new(BreakerSettings {
            half_open_max_calls: 2,
            ..opening_after(1)
        });
        rig.make_probe_due();
        let _first = rig.acquire().unwrap();
        let permits = race(&rig, [Rig::acquire; 2]);
        assert_eq!(permits.iter().flatten().count(), 1);
    });
}

#[test]
fn one_of_the_calls_that_end_the_wait_is_the_probe() {
    explore(|| {
        let rig = Rig::new(opening_after(1));
        rig.make_probe_due();
        let permits = race(&rig, [Rig::acquire; 2]);
        assert_eq!(permits.iter().flatten().count(), 1);
    });
}

#[test]
fn a_dropped_probe_frees_its_own_slot_and_no_other() {
    explore(|| {
        let rig = Rig::new(opening_after(1));
        rig.make_probe_due();
        let hang_up = |rig: &Rig| rig.acquire().and(None);
        let [_, held] = race(&rig, [hang_up, Rig::acquire]);
        assert_eq!(rig.acquire().is_some(), held.is_none());
    });
}

#[test]
fn a_late_result_does_not_pass_for_the_probe() {
    for end in [Permit::succeed, fail] {
        explore(move || {
            let rig = Rig::new(opening_after(1));
            rig.succeed();
            let open_and_probe = |rig: &Rig| {
                rig.make_probe_due();
                rig.acquire()
            };
            // There is one slot, so if both are admitted, the first was before the opening.
            if let [Some(late), Some(_probe)] = race(&rig, [Rig::acquire, open_and_probe]) {
                end(late);
                assert!(rig.acquire().is_none());
                assert_eq!(rig.state(), BreakerState::HalfOpen);
            }
        });
    }
}

#[test]
fn a_call_admitted_before_an_opening_counts_for_nothing_after_it() {
    explore(|| {
        let rig = Rig::new(opening_after(1));
        rig.succeed();
        let open = |rig: &Rig| {
            rig.breaker.force_open(node("a"));
            None
        };
        let [late, _] = race(&rig, [Rig::acquire, open]);
        rig.breaker.reset(node("a"));
        late.into_iter().for_each(fail);
        assert_eq!(rig.state(), BreakerState::Closed);
    });
}

#[test]
fn no_failure_is_lost_even_on_a_new_key() {
    explore(|| {
        let rig = Rig::new(opening_after(2));
        race(&rig, [Rig::fail; 2]);
        assert_eq!(rig.state(), BreakerState::Open);
    });
}

#[test]
fn failures_that_race_open_the_breaker_once() {
    explore(|| {
        let rig = Rig::new(opening_after(1));
        race(&rig, [Rig::fail; 2]);
        assert_eq!(rig.circuit().read(Machine::epoch), 1);
        assert!(rig.acquire().is_none());
    });
}

#[test]
fn a_success_after_a_failure_always_ends_the_row() {
    explore(|| {
        let rig = Rig::new(opening_after(5));
        let fail_then_succeed = |rig: &Rig| {
            rig.fail();
            rig.succeed();
        };
        race(&rig, [fail_then_succeed, Rig::succeed]);
        assert_eq!(rig.circuit().read(Machine::failures), 0);
    });
}

#[test]
fn the_summary_agrees_with_the_machine_after_any_two_moves() {
    let starts: [fn(&Rig); 3] = [Rig::succeed, Rig::fail, Rig::make_probe_due];
    let moves: [fn(&Rig); 4] = [
        Rig::succeed,
        Rig::fail,
        |rig| drop(rig.breaker.force_open(node("a"))),
        |rig| drop(rig.breaker.reset(node("a"))),
    ];
    let pairs = (0..moves.len()).flat_map(|a| (a..moves.len()).map(move |b| [moves[a], moves[b]]));
    for (pair, start) in pairs.flat_map(|pair| starts.map(|start| (pair, start))) {
        explore(move || {
            let rig = Rig::new(opening_after(2));
            start(&rig);
            race(&rig, pair);
            let circuit = rig.circuit();
            let epoch = circuit.admit_if_closed().map(|ticket| ticket.epoch);
            let truth = circuit.read(|machine| {
                let closed = machine.state() == BreakerState::Closed;
                (closed.then_some(machine.epoch()), machine.is_clean())
            });
            assert_eq!((epoch, circuit.is_clean()), truth);
        });
    }
}

/// Breakers for nodes `a` and `b`, and a brake that trips when all nodes are open.
fn cluster(max_keys: usize) -> (Rig, Rig) {
    let open_nodes = Arc::<OpenNodes>::default();
    let table = |holds_nodes| Table::new(DEFAULT_BREAKER, 0, open_nodes.clone(), holds_nodes);
    let brake = BreakerSettings {
        key: Default::default(),
        cluster: Some(ClusterSettings {
            open_share: 1.0,
            min_nodes: 1,
            mode: BrakeMode::Block,
        }),
        ..BreakerSettings::timed()
    };
    let brake = Rig::with_table(brake, table(false));
    Chain::install_brakes(&open_nodes, std::slice::from_ref(&brake.chain));
    let nodes = BreakerSettings {
        max_keys,
        ..opening_after(1)
    };
    let nodes = Rig::with_table(nodes, table(true));
    for name in ["b", "a"] {
        nodes.breaker.acquire(node(name)).unwrap().succeed();
    }
    (nodes, brake)
}

fn assert_census_and_brake_are_true(nodes: &Rig, brake: &Rig) {
    let all = nodes.breaker.summary();
    let open = all.iter().filter(|s| s.state() != BreakerState::Closed);
    let count = nodes.chain.table.open_nodes.count();
    assert_eq!((count.open, count.nodes), (open.count(), all.len()));
    assert_eq!(brake.acquire().is_none(), count.open == count.nodes);
}

#[test]
fn the_brake_follows_nodes_that_open_and_close_at_once() {
    explore(|| {
        let (nodes, brake) = cluster(2);
        nodes.make_probe_due();
        race(&nodes, [Rig::succeed, |rig| rig.fail_at("b")]);
        assert_census_and_brake_are_true(&nodes, &brake);
    });
}

#[test]
fn a_node_that_is_opened_and_reset_at_once_is_counted_as_it_ends() {
    explore(|| {
        let (nodes, brake) = cluster(1);
        let reset = |rig: &Rig| drop(rig.breaker.reset(node("a")));
        race(&nodes, [Rig::fail, reset]);
        assert_census_and_brake_are_true(&nodes, &brake);
    });
}

#[test]
fn a_node_that_is_forgotten_as_it_opens_leaves_the_census() {
    explore(|| {
        let (nodes, brake) = cluster(1);
        let permit = nodes.acquire().unwrap();
        let newcomer = nodes.clone();
        let evicts = spawn(move || drop(newcomer.breaker.acquire(node("b"))));
        fail(permit);
        evicts.join().unwrap();
        assert_census_and_brake_are_true(&nodes, &brake);
    });
}
