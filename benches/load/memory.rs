//! Memory held by the HTTP stack over a million breaker keys, and over ten million calls.

#[allow(dead_code, reason = "nothing is timed here")]
mod rounds;

use std::io;
use std::ops::Range;
use std::process::ExitCode;

use http::{Request, Response, StatusCode};
use tokio::runtime::Builder;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{BoxError, Policies};

const TASKS: u64 = 250;
const STEPS: u64 = 10;
/// How much the heap may grow after the first step, which has passed `max_keys`.
const TOLERANCE: f64 = 1.1;
const POLICY: &str = "
    preset = 'http-api'
    retry = { base_delay = '1ms', max_delay = '4ms' }
    timeout = { attempt = '10ms' }
    breaker = { max_keys = 10000, recovery_timeout = '50ms' }
";

struct Run {
    name: &'static str,
    calls: u64,
    /// Calls go to this many nodes in turn.
    nodes: u64,
    has_faults: bool,
    must_be_flat: bool,
}

const RUNS: [Run; 3] = [
    Run {
        name: "A new node for each call",
        calls: 1_000_000,
        nodes: u64::MAX,
        has_faults: false,
        must_be_flat: true,
    },
    // The budgets of nodes that have lately been retried are in a table with a limit of its own.
    Run {
        name: "A new node for each call, with faults",
        calls: 1_000_000,
        nodes: u64::MAX,
        has_faults: true,
        must_be_flat: false,
    },
    Run {
        name: "A soak over 1,000 nodes, with faults",
        calls: 10_000_000,
        nodes: 1_000,
        has_faults: true,
        must_be_flat: true,
    },
];

fn main() -> Result<ExitCode, BoxError> {
    let shrink = if rounds::is_benchmark() { 1 } else { 10_000 };
    let mut flat = true;
    for run in RUNS {
        flat &= measure(&run, run.calls / shrink / STEPS)? || !run.must_be_flat;
    }
    Ok(rounds::verdict(flat))
}

/// Prints the memory after each step, and says whether it stayed flat.
fn measure(run: &Run, step: u64) -> Result<bool, BoxError> {
    // One thread, because the allocator counts for each thread.
    let runtime = Builder::new_current_thread().enable_time().build()?;
    let policies = Policies::parse("fleet", POLICY)?;
    let stack = policies.service("fleet")?.http_client();
    let has_faults = run.has_faults;
    let client = stack.layer(service_fn(move |request| backend(request, has_faults)));

    println!("{}\n", run.name);
    println!("| Calls | Failed | Live heap, KiB | Resident, KiB |\n| --- | --- | --- | --- |");
    let (mut heap, mut failed, mut heaps) = (0, 0, Vec::new());
    for start in (0..STEPS).map(|n| n * step) {
        let spawn = |task| {
            let share = |task| start + step * task / TASKS;
            runtime.spawn(call(
                client.clone(),
                share(task)..share(task + 1),
                run.nodes,
            ))
        };
        let counted = allocation_counter::measure(|| {
            for task in (0..TASKS).map(spawn).collect::<Vec<_>>() {
                failed += runtime.block_on(task).expect("no task panics");
            }
        });
        heap += counted.bytes_current;
        heaps.push(heap as f64);
        let resident = resident_kib().unwrap_or_else(|| "unknown".into());
        let calls = start + step;
        println!("| {calls} | {failed} | {} | {resident} |", heap / 1024);
    }
    println!();
    Ok(heaps.iter().all(|heap| *heap <= heaps[0] * TOLERANCE))
}

/// Makes the numbered calls, and counts those that fail in the end.
async fn call<S>(mut client: S, numbers: Range<u64>, nodes: u64) -> u64
where
    S: Service<Request<Body>, Response = Response<Body>>,
{
    let mut failed = 0;
    for number in numbers {
        let node = number % nodes;
        let path = if node.is_multiple_of(200) {
            "dead"
        } else {
            "flaky"
        };
        let request = Request::get(format!("http://node-{node}.invalid/{path}"))
            .header("accept", "application/json")
            .body(Body::empty());
        assert!(client.ready().await.is_ok());
        let result = client.call(request.expect("a valid request")).await;
        failed += u64::from(!result.is_ok_and(|response| response.status().is_success()));
    }
    failed
}

/// A dead node always answers 503. Of other attempts, 1% do so, 1% are reset and 0.1% hang.
async fn backend(request: Request<Body>, has_faults: bool) -> io::Result<Response<Body>> {
    tokio::task::yield_now().await;
    let is_dead = request.uri().path() == "/dead";
    let status = match rand::random_range(0..1_000) {
        _ if !has_faults => StatusCode::OK,
        _ if is_dead => StatusCode::SERVICE_UNAVAILABLE,
        0 => std::future::pending().await,
        1..=10 => return Err(io::ErrorKind::ConnectionReset.into()),
        11..=20 => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::OK,
    };
    let mut response = Response::new(Body::from("{}"));
    *response.status_mut() = status;
    Ok(response)
}

/// The whole process's, on Linux.
fn resident_kib() -> Option<String> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("VmRSS:")?;
    rest.split_whitespace().next().map(str::to_owned)
}
