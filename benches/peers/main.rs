//! The cost of one successful call through our layers and through their peers, in one run.
//!
//! Rounds are interleaved, so that a noisy moment on the machine touches every stack alike.
//! `--check` also prints each target beside its figures, and exits with 1 if one is missed.
//! `--only TEXT` times just the rows whose names contain that, for a profiler.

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

/// Each is timed against a plain call through `http_client()`.
const FEATURES: [(&str, &str); 7] = [
    ("a concurrency limit", "limit.max_concurrency = 1000"),
    ("a rate limit", "limit.max_rate = 1000000"),
    ("hedging", "hedge.after = '1s'"),
    (
        "three replicas",
        "endpoints.urls = ['http://a', 'http://b', 'http://c']",
    ),
    ("a fallback", "[[fallback]]\nurls = ['http://spare']"),
    ("resuming", "http.resume = true"),
    ("an idle timeout", "timeout.idle = '10s'"),
];

struct Figures {
    name: &'static str,
    /// The median for each scenario.
    nanos: [f64; 2],
}

struct Run {
    rounds: usize,
    calls: u64,
    only: Option<String>,
}

fn main() -> ExitCode {
    let has_flag = |flag| std::env::args().any(|argument| argument == flag);
    // `cargo test --benches` passes no `--bench`, and only wants to see that this runs.
    let (rounds, calls) = if has_flag("--bench") {
        (21, 64_000)
    } else {
        (1, 6_400)
    };
    let only = std::env::args().skip_while(|it| it != "--only").nth(1);
    let run = Run {
        rounds,
        calls,
        only,
    };
    println!("ns per call (and the ratio to the table's first row), median of {rounds} rounds");

    let plain = [
        Row::new(
            "tower retry, budget, timeout + recloser",
            peers::with_recloser,
        ),
        Row::new("ballast: the stack from a policy", |it| {
            ours::assembled("", it)
        }),
        Row::new("ballast: three layers", ours::three_layers),
        Row::new("ballast: three layers, 10,000 nodes", ours::keyed_layers),
        Row::new(
            "tower retry, budget, timeout + failsafe",
            peers::with_failsafe,
        ),
        Row::new("tower-resilience", peers::tower_resilience),
        Row::new("seatbelt, as tower layers", seatbelt::as_tower_layers),
        Row::new("seatbelt, through its own trait", seatbelt::native),
        Row::new("no middleware", |backend| backend),
    ];
    let plain = run.table(&plain, 1, || ());
    let http = [
        Row::new("HTTP: tower + recloser", peers::http_with_recloser),
        Row::new("HTTP: ballast", |it| ours::http_client("", it)),
    ];
    let http = run.table(&http, 2, || ());
    let features = [("a plain GET", "")].into_iter().chain(FEATURES);
    let features = features.map(|(name, keys)| Row::new(name, |it| ours::http_client(keys, it)));
    run.table(&features.collect::<Vec<_>>(), 8, || ());

    // Last, because neither can be taken away again.
    tracing_subscriber::fmt().with_writer(std::io::sink).init();
    let recorder = PrometheusBuilder::new()
        .set_buckets(&[0.001, 1.0])
        .and_then(PrometheusBuilder::install_recorder);
    let recorder = recorder.expect("the first recorder");
    let always = "telemetry.spans = 'always'";
    let observed = [
        Row::new("observed: tower + recloser", peers::with_recloser),
        Row::new("observed: ballast", |it| ours::assembled("", it)),
        Row::new("observed: spans for every call", |it| {
            ours::assembled(always, it)
        }),
    ];
    let observed = run.table(&observed, 4, || recorder.run_upkeep());
    let observed_http = [
        Row::new("observed HTTP: tower + recloser", peers::http_with_recloser),
        Row::new("observed HTTP: ballast", |it| ours::http_client("", it)),
        Row::new("observed HTTP: spans for every call", |it| {
            ours::http_client(always, it)
        }),
    ];
    let observed_http = run.table(&observed_http, 4, || recorder.run_upkeep());
    if !has_flag("--check") || run.only.is_some() {
        return ExitCode::SUCCESS;
    }

    let targets = [
        ("The stack", &plain, [0.9, 0.5]),
        ("Over HTTP", &http, [1.0, 0.8]),
        ("With logs and metrics", &observed, [1.3, 1.0]),
        ("With those, over HTTP", &observed_http, [1.3, 1.0]),
    ];
    let targets =
        targets.map(|(name, table, at_most)| Target::new(name, &table[1], &table[0], at_most));
    println!();
    targets::print(&targets);
    ExitCode::from(u8::from(!targets.iter().all(Target::is_met)))
}

impl Run {
    /// Times and prints `rows`. Slow ones make `fewer` times fewer calls.
    fn table(&self, rows: &[Row], fewer: u64, tidy: impl Fn()) -> Vec<Figures> {
        let only = self.only.as_deref().unwrap_or_default();
        let rows = rows.iter().filter(|row| row.name.contains(only));
        let mut samples: Vec<_> = rows
            .map(|row| (row, Scenario::ALL.map(|_| Vec::new())))
            .collect();
        for _ in 0..self.rounds {
            for (row, samples) in &mut samples {
                for (scenario, samples) in Scenario::ALL.into_iter().zip(samples) {
                    samples.push(row.nanos_per_call(scenario, self.calls / fewer));
                    tidy();
                }
            }
        }
        let figures = samples.into_iter().map(|(row, samples)| Figures {
            name: row.name,
            nanos: samples.map(median),
        });
        let figures: Vec<_> = figures.collect();
        print(&figures);
        figures
    }
}

fn median(mut samples: Vec<f64>) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

fn print(rows: &[Figures]) {
    let Some(first) = rows.first() else { return };
    let scenarios = Scenario::ALL.map(Scenario::name).join(" | ");
    println!("\n| Stack | {scenarios} |\n| --- | --- | --- |");
    for row in rows {
        print!("| {} |", row.name);
        for (time, first) in row.nanos.iter().zip(first.nanos) {
            print!(" {time:.0} ({:.2}) |", time / first);
        }
        println!();
    }
}
