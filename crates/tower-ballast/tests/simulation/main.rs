//! Drives whole stacks through seeded faults on paused time, and checks each promise against what
//! really happened. `docs/testing.md` describes it.

#[macro_use]
mod promises;

mod arrangements;
mod backend;
mod downloads;
mod parsers;
mod run;
mod scenario;
mod services;
mod stacks;
mod trace;
mod traffic;
mod wires;
mod world;

use std::fmt::{Debug, Display};
use std::ops::Range;
use std::panic::RefUnwindSafe;

use metrics_exporter_prometheus::PrometheusBuilder;
use promises::Promise;
use scenario::{CALLS, Scenario};

const REPLAY: &str = "SIMULATION_SEED";

const STACKS: Simulation<Scenario, trace::Trace> = Simulation {
    draw: Scenario::new,
    run: run::run,
    promises: &promises::PROMISES,
};

const ARRANGEMENTS: Simulation<arrangements::Plan, arrangements::Facts> = Simulation {
    draw: arrangements::Plan::new,
    run: arrangements::run,
    promises: &arrangements::PROMISES,
};

const DOWNLOADS: Simulation<downloads::Plan, downloads::Facts> = Simulation {
    draw: downloads::Plan::new,
    run: downloads::run,
    promises: &downloads::PROMISES,
};

const TRAFFIC: Simulation<traffic::Plan, traffic::Facts> = Simulation {
    draw: traffic::Plan::new,
    run: traffic::run,
    promises: &traffic::PROMISES,
};

#[test]
fn the_promises_hold_in_heavy_traffic() {
    TRAFFIC.explore_or_replay(0..100);
}

#[test]
#[ignore = "takes ten times as long"]
fn the_promises_hold_in_heavy_traffic_of_many_kinds() {
    TRAFFIC.explore(1_000..2_000);
}

#[test]
fn the_promises_hold_for_downloads() {
    DOWNLOADS.explore_or_replay(0..300);
}

#[test]
fn the_promises_hold() {
    STACKS.explore_or_replay(0..40);
}

/// In these a reload comes while a call waits for its key, and for consent.
#[test]
fn a_breaker_admits_probes_by_the_settings_in_force() {
    for seed in [1_029, 1_376] {
        STACKS.replay(seed);
    }
}

#[test]
fn the_promises_hold_among_foreign_services() {
    ARRANGEMENTS.explore_or_replay(0..400);
}

#[test]
#[ignore = "takes ten times as long"]
fn the_promises_hold_among_foreign_services_in_many_arrangements() {
    ARRANGEMENTS.explore(1_000..5_000);
}

#[test]
#[ignore = "takes minutes"]
fn the_promises_hold_over_a_million_calls() {
    STACKS.explore(1_000..1_000 + 1_000_000 / CALLS);
}

#[test]
fn a_seed_gives_the_same_trace_each_time() {
    for seed in 0..8 {
        let [first, second] = [(); 2].map(|()| run::run(&Scenario::new(seed)));
        assert!(first == second, "seed {seed} does not replay");
        let [first, second] = [(); 2].map(|()| arrangements::run(&arrangements::Plan::new(seed)));
        assert!(first == second, "arrangement {seed} does not replay");
        let [first, second] = [(); 2].map(|()| downloads::run(&downloads::Plan::new(seed)));
        assert!(first == second, "download {seed} does not replay");
        let [first, second] = [(); 2].map(|()| traffic::run(&traffic::Plan::new(seed)));
        assert!(first == second, "traffic {seed} does not replay");
    }
}

/// The layers take another path for a call that is watched, and the other tests watch none.
#[test]
fn a_seed_gives_the_same_trace_when_its_calls_are_watched() {
    // A recorder can be kept to this thread. A subscriber would turn the other tests' path too.
    let recorder = PrometheusBuilder::new().build_recorder();
    for seed in 0..16 {
        let run = || run::run(&Scenario::new(seed));
        let watched = metrics::with_local_recorder(&recorder, run);
        assert!(watched == run(), "watching changes seed {seed}");
    }
    assert!(recorder.handle().render().contains("ballast_attempts"));
}

/// A kind of scenario: how a seed draws it, how it runs, and what must hold afterwards.
struct Simulation<S: 'static, T: 'static> {
    draw: fn(u64) -> S,
    run: fn(&S) -> T,
    promises: &'static [Promise<S, T>],
}

impl<S: Debug + RefUnwindSafe, T: Display> Simulation<S, T> {
    fn explore_or_replay(&self, seeds: Range<u64>) {
        match std::env::var(REPLAY) {
            Ok(seed) => self.replay(seed.parse().expect("the seed is a whole number")),
            Err(_) => self.explore(seeds),
        }
    }

    /// Runs every seed, and then names the first to break each promise.
    fn explore(&self, seeds: Range<u64>) {
        let mut cases = vec![0; self.promises.len()];
        let mut breaches = vec![Vec::new(); self.promises.len()];
        for seed in seeds {
            let (scenario, run) = ((self.draw)(seed), self.run);
            let trace = std::panic::catch_unwind(|| run(&scenario))
                .unwrap_or_else(|_| panic!("replay the panic above with {REPLAY}={seed}"));
            for (index, (_, check)) in self.promises.iter().enumerate() {
                match check(&scenario, &trace) {
                    Ok(checked) => cases[index] += checked,
                    Err(breach) => breaches[index].push((seed, breach)),
                }
            }
        }
        for (((promise, _), cases), breaches) in self.promises.iter().zip(&cases).zip(&breaches) {
            match breaches.first() {
                None => println!("held in {cases} cases: {promise}"),
                Some((seed, breach)) => println!(
                    "BROKEN by {} seeds: {promise}\n  {REPLAY}={seed}: {breach}",
                    breaches.len()
                ),
            }
        }
        assert!(breaches.iter().all(Vec::is_empty), "a promise was broken");
        assert!(!cases.contains(&0), "a promise was never put to the test");
    }

    /// Prints one seed's scenario and all that happened in it.
    fn replay(&self, seed: u64) {
        let scenario = (self.draw)(seed);
        println!("{scenario:?}");
        let trace = (self.run)(&scenario);
        println!("{trace}");
        let breaches: Vec<_> = self
            .promises
            .iter()
            .filter_map(|(promise, check)| Some((promise, check(&scenario, &trace).err()?)))
            .collect();
        assert!(breaches.is_empty(), "{breaches:#?}");
    }
}
