//! Drives whole stacks through seeded faults on paused time, and checks each promise against what
//! really happened. `docs/testing.md` describes it.

mod backend;
mod parsers;
mod promises;
mod run;
mod scenario;
mod services;
mod stacks;
mod trace;
mod wires;
mod world;

use std::ops::Range;

use metrics_exporter_prometheus::PrometheusBuilder;
use promises::PROMISES;
use scenario::{CALLS, Scenario};

const REPLAY: &str = "SIMULATION_SEED";

#[test]
fn the_promises_hold() {
    match std::env::var(REPLAY) {
        Ok(seed) => replay(seed.parse().expect("the seed is a whole number")),
        Err(_) => explore(0..40),
    }
}

#[test]
#[ignore = "takes minutes"]
fn the_promises_hold_over_a_million_calls() {
    explore(1_000..1_000 + 1_000_000 / CALLS);
}

#[test]
fn a_seed_gives_the_same_trace_each_time() {
    for seed in 0..8 {
        let [first, second] = [(); 2].map(|()| run::run(&Scenario::new(seed)));
        assert!(first == second, "seed {seed} does not replay");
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

/// Runs every seed, and then names the first to break each promise.
fn explore(seeds: Range<u64>) {
    let mut cases = [0; PROMISES.len()];
    let mut breaches = PROMISES.map(|_| Vec::new());
    for seed in seeds {
        let scenario = Scenario::new(seed);
        let trace = std::panic::catch_unwind(|| run::run(&scenario))
            .unwrap_or_else(|_| panic!("replay the panic above with {REPLAY}={seed}"));
        for (index, (_, check)) in PROMISES.iter().enumerate() {
            match check(&scenario, &trace) {
                Ok(checked) => cases[index] += checked,
                Err(breach) => breaches[index].push((seed, breach)),
            }
        }
    }
    for (((promise, _), cases), breaches) in PROMISES.iter().zip(cases).zip(&breaches) {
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
fn replay(seed: u64) {
    let scenario = Scenario::new(seed);
    println!("{scenario:?}");
    let trace = run::run(&scenario);
    println!("{trace}");
    let breaches: Vec<_> = PROMISES
        .iter()
        .filter_map(|(promise, check)| Some((promise, check(&scenario, &trace).err()?)))
        .collect();
    assert!(breaches.is_empty(), "{breaches:#?}");
}
