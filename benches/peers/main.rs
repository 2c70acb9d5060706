//! The cost of one successful call through our layers and through their peers, in one run.
//!
//! Rounds are interleaved, so that a noisy moment on the machine touches every stack alike.
//! `--check` also prints each target beside its figures, and exits with 1 if one is missed.

mod harness;
mod http_get;
mod ours;
mod peers;
mod seatbelt;
mod targets;

use std::process::ExitCode;

use harness::{Row, Scenario};
use metrics_exporter_prometheus::PrometheusBuilder;
use targets::Target;

const NOT_ADAPTIVE: &str = "adaptive = false";
const ALWAYS: &str = "telemetry.spans = 'always'";

struct Figures {
    name: &'static str,
    /// The median for each scenario.
    nanos: [f64; 3],
    allocations: f64,
}

fn main() -> ExitCode {
    let has_flag = |flag| std::env::args().any(|argument| argument == flag);
    // `cargo test --benches` passes no `--bench`, and only wants to see that this runs.
    let (rounds, calls) = if has_flag("--bench") {
        (31, 64_000)
    } else {
        (1, 64)
    };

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
        Row::new("seatbelt, as tower layers", seatbelt::as_tower_layers),
        Row::new("seatbelt, through its own trait", seatbelt::native),
        Row::new("ballast: three layers", ours::three_layers),
        Row::new("ballast: three layers, 10,000 nodes", ours::keyed_layers),
        Row::new("ballast: the stack from a policy", |it| {
            ours::assembled(NOT_ADAPTIVE, it)
        }),
        Row::new("ballast: the same, adaptive", |it| ours::assembled("", it)),
    ];
    let figures = measure(&rows, rounds, calls, || ());
    let [
        _,
        recloser,
        _,
        resilience,
        _,
        _,
        layers,
        keyed,
        stack,
        adaptive,
    ] = &figures;
    let rows = [
        Row::new("HTTP: tower + recloser", peers::http_with_recloser),
        Row::new("HTTP: ballast", |it| ours::http_client(NOT_ADAPTIVE, it)),
        Row::new("HTTP: ballast, adaptive", |it| ours::http_client("", it)),
    ];
    let http = measure(&rows, rounds, calls / 2, || ());
    let http_get = [
        ("no headers", &[][..]),
        ("two headers", &http_get::TWO_HEADERS),
    ]
    .map(|(name, headers)| (name, http_get::added_allocations(headers, calls.min(1000))));

    // Last, because neither can be taken away again.
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    let recorder = PrometheusBuilder::new()
        .set_buckets(&[0.001, 1.0])
        .and_then(PrometheusBuilder::install_recorder);
    let recorder = recorder.expect("the first recorder");
    let observe = |peer, ours: &dyn Fn(&'static str, &'static str) -> Row| {
        let rows = [
            peer,
            ours("ballast, spans auto", NOT_ADAPTIVE),
            ours("ballast, spans auto, adaptive", ""),
            ours("ballast, spans always", ALWAYS),
        ];
        measure(&rows, rounds, (calls / 8).max(64), || recorder.run_upkeep())
    };
    let observed = observe(
        Row::new("observed: tower + recloser", peers::with_recloser),
        &|name, keys| Row::new(name, |it| ours::assembled(keys, it)),
    );
    let observed_http = observe(
        Row::new("observed HTTP: tower + recloser", peers::http_with_recloser),
        &|name, keys| Row::new(name, |it| ours::http_client(keys, it)),
    );

    println!("ns per call (and the ratio to tower + recloser), median of {rounds} rounds\n");
    print(&figures, recloser);
    for table in [&http[..], &observed, &observed_http] {
        println!();
        print(table, &table[0]);
    }
    if !has_flag("--check") {
        return ExitCode::SUCCESS;
    }

    let allocations = [("layers", layers), ("keyed", keyed), ("stack", stack)]
        .map(|(name, row)| (name, row.allocations));
    let targets = [
        Target::time(
            "Three layers, against tower + recloser",
            layers,
            recloser,
            1.0,
        ),
        Target::time("The same, keyed over 10,000 nodes", keyed, recloser, 1.5),
        Target::time("The stack, against tower + recloser", stack, recloser, 0.9),
        Target::time("The same, HTTP", &http[1], &http[0], 1.2),
        Target::time("Observed, spans auto", &observed[1], &observed[0], 1.5),
        Target::time("The same, HTTP", &observed_http[1], &observed_http[0], 1.8),
        Target::time("Observed, spans always", &observed[3], &observed[0], 6.0),
        Target::time("The same, HTTP", &observed_http[3], &observed_http[0], 6.0),
        Target::time("Adaptive, against not", adaptive, stack, 1.1),
        Target::time("The same, HTTP", &http[2], &http[1], 1.1),
        Target::time("The same, observed", &observed[2], &observed[1], 1.1),
        Target::time(
            "The same, observed HTTP",
            &observed_http[2],
            &observed_http[1],
            1.1,
        ),
        Target::time(
            "The stack, against tower-resilience",
            stack,
            resilience,
            0.4,
        ),
        Target::new("Allocations without HTTP", allocations, 0.0),
        Target::new("Allocations added to an HTTP GET", http_get, 3.0),
    ];
    println!();
    targets::print(&targets);
    ExitCode::from(u8::from(!targets.iter().all(Target::is_met)))
}

fn measure<const N: usize>(
    rows: &[Row; N],
    rounds: usize,
    calls: u64,
    tidy: impl Fn(),
) -> [Figures; N] {
    let mut samples = rows
        .each_ref()
        .map(|row| (row, Scenario::ALL.map(|_| Vec::new())));
    for _ in 0..rounds {
        for (row, samples) in &mut samples {
            for (scenario, samples) in Scenario::ALL.into_iter().zip(samples) {
                samples.push(row.nanos_per_call(scenario, calls));
                tidy();
            }
        }
    }
    samples.map(|(row, samples)| Figures {
        name: row.name,
        nanos: samples.map(median),
        allocations: row.allocations_per_call(calls),
    })
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn print(rows: &[Figures], peer: &Figures) {
    let scenarios = Scenario::ALL.map(Scenario::name).join(" | ");
    println!("| Stack | {scenarios} | Allocations |\n| --- | --- | --- | --- | --- |");
    for row in rows {
        print!("| {} |", row.name);
        for (time, peer) in row.nanos.iter().zip(peer.nanos) {
            print!(" {time:.0} ({:.2}) |", time / peer);
        }
        println!(" {:.0} |", row.allocations);
    }
}
