//! Keyed calls stored in SQLite with full sync, at 64 in flight and at 1.
//!
//! The database is under `target/tmp`, or `BALLAST_BENCH_DIR`. That must be on a disk: in memory, a
//! sync costs nothing.

mod rounds;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use tokio::runtime::{Builder, Runtime};
use tower_ballast::{BoxError, Policies, ServicePolicy};
use tower_ballast_store::{Database, KeyStore};

const TARGET: f64 = 0.2;
const IN_FLIGHT: u32 = 64;

fn main() -> Result<ExitCode, BoxError> {
    let (rounds, alone, together) = if rounds::is_benchmark() {
        (31, 128, 16)
    } else {
        (1, 2, 1)
    };
    let parent = std::env::var_os("BALLAST_BENCH_DIR");
    let parent = PathBuf::from(parent.unwrap_or(env!("CARGO_TARGET_TMPDIR").into()));
    std::fs::create_dir_all(&parent)?;
    let folder = tempfile::tempdir_in(&parent)?;
    let path = folder.path().join("state.db");

    let runtime = Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()?;
    let database = runtime.block_on(Database::open(&path.to_string_lossy()))?;
    let policies = Policies::parse("billing", "[idempotency]\nscope = 'none'")?
        .with_store(KeyStore::new(&database));
    let billing = policies.service("billing")?;

    let times = rounds::compare(
        rounds,
        || micros_per_call(&runtime, &billing, 1, alone),
        || micros_per_call(&runtime, &billing, IN_FLIGHT, together),
    );
    runtime.block_on(async {
        policies.shutdown().await;
        database.close().await;
    });

    let place = parent.display();
    println!("µs per keyed call, median of {rounds} rounds, in {place}\n");
    println!("| 1 in flight | {IN_FLIGHT} in flight | Ratio |\n| --- | --- | --- |");
    println!(
        "| {:.0} | {:.0} | {:.3} |",
        times.base, times.other, times.ratio
    );
    Ok(rounds::verdict(times.ratio <= TARGET))
}

/// Every call has a new, random key, and so stores a claim and then a result.
fn micros_per_call(runtime: &Runtime, service: &ServicePolicy, tasks: u32, each: u32) -> f64 {
    let spawn = |_| {
        let service = service.clone();
        runtime.spawn(async move {
            for _ in 0..each {
                let key = format!("{:032x}", rand::random::<u128>());
                let receipt = format!("receipt for {key}");
                let expected = receipt.clone();
                let work = move || std::future::ready(std::io::Result::Ok(receipt.clone()));
                let result = service.call().run_once(&key, work).await;
                assert_eq!(result.expect("a stored result"), expected);
            }
        })
    };
    let start = Instant::now();
    for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
        runtime.block_on(task).expect("no task panics");
    }
    start.elapsed().as_secs_f64() * 1e6 / f64::from(tasks * each)
}
