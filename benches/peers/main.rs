//! The cost of one successful call through our layers and through their peers, in one run.
//!
//! Rounds are interleaved, so that a noisy moment on the machine touches every stack alike.

mod harness;
mod ours;
mod peers;

use harness::{Row, Runtimes, Scenario};

const ROUNDS: usize = 31;

fn main() {
    // `cargo test --benches` passes no `--bench`, and only wants to see that this runs.
    let is_benchmark = std::env::args().any(|argument| argument == "--bench");
    let (rounds, calls) = if is_benchmark {
        (ROUNDS, 64_000)
    } else {
        (1, 64)
    };

    let runtimes = Runtimes::new();
    let rows = [
        Row::new("no middleware", |backend| backend),
        Row::new(
            "tower retry, budget, timeout + recloser",
            peers::with_recloser,
        ),
        Row::new(
            "tower retry, budget, timeout + failsafe",
            peers::with_failsafe,
        ),
        Row::new("tower-resilience", peers::tower_resilience),
        Row::new("ballast: three layers", ours::three_layers),
        Row::new("ballast: three layers, 10,000 nodes", ours::keyed_layers),
        Row::new("ballast: the stack from a policy", ours::assembled),
    ];
    const FASTEST_PEER: usize = 1;

    let mut samples = rows.each_ref().map(|_| Scenario::ALL.map(|_| Vec::new()));
    for _ in 0..rounds {
        for (row, samples) in rows.iter().zip(&mut samples) {
            for (scenario, samples) in Scenario::ALL.into_iter().zip(samples) {
                samples.push(row.nanos_per_call(&runtimes, scenario, calls));
            }
        }
    }
    let medians = samples.map(|row| row.map(median));

    println!("ns per call (and the ratio to tower + recloser), median of {rounds} rounds\n");
    println!("| Stack | ready | yield | 64 tasks | Allocations |\n| --- | --- | --- | --- | --- |");
    for (row, times) in rows.iter().zip(&medians) {
        print!("| {} |", row.name);
        for (time, peer) in times.iter().zip(medians[FASTEST_PEER]) {
            print!(" {time:.0} ({:.2}) |", time / peer);
        }
        println!(" {:.0} |", row.allocations_per_call(&runtimes, calls));
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}
