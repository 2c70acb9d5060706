//! A server that gets twice what it can serve, from plain callers who give up after a second.

use std::convert::Infallible;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use http::Response;
use hyper::server::conn::http1;
use tokio::time::{Instant, sleep_until};
use tower::timeout::Timeout;
use tower::{Layer, ServiceExt, service_fn};

use super::rig::{Client, Kind, Server, boxed, millis, offer, plain, policy, unavailable};
use crate::table::Table;

const WORKERS: usize = 5;
const WORK_MILLIS: u64 = 100;
const CAPACITY: u32 = WORKERS as u32 * 1_000 / WORK_MILLIS as u32;
const CALLS: u32 = 3_000;
/// Twice the workers, so that none is idle between two requests.
const STATED_LIMIT: usize = 2 * WORKERS;

#[derive(Clone, Copy)]
enum Subject {
    Ours,
    Plain,
    TowerResilience,
    Seatbelt,
}

const ALL: [(&str, Subject); 4] = [
    ("tower-ballast", Subject::Ours),
    ("no middleware", Subject::Plain),
    ("tower-resilience", Subject::TowerResilience),
    ("seatbelt", Subject::Seatbelt),
];

pub(super) async fn print() {
    let table = Table::start("Answered in time, as a share of capacity", &ALL);
    table
        .row("No limit stated", |subject| trial(subject, None))
        .await;
    let label = format!("A limit of {STATED_LIMIT}");
    table
        .row(&label, |subject| trial(subject, Some(STATED_LIMIT)))
        .await;
}

async fn trial(subject: Subject, limit: Option<usize>) -> String {
    let server = match (subject, limit) {
        (Subject::Ours, _) => ours(limit).await,
        (Subject::TowerResilience, _) => serve(tower_resilience(limit)).await,
        (Subject::Plain, None) => serve(workers()).await,
        (Subject::Seatbelt, None) => serve(seatbelt()).await,
        (_, Some(_)) => return "not applicable".to_owned(),
    };
    let client = boxed(Timeout::new(plain(server.url()), Duration::from_secs(1)));
    let times = offer(&client, CALLS, 2 * CAPACITY).await;
    let share = |times: &[Option<Duration>]| 200 * times.iter().flatten().count() / times.len();
    let (whole, start, end) = (
        share(&times),
        share(&times[..1_200]),
        share(&times[1_200..]),
    );
    format!("{whole}% ({start}% of the first 12 s, then {end}%)")
}

/// Like a pool of threads or a database, it finishes the work of callers who have left. The work is
/// booked by the clock, so that a late timer costs no capacity.
fn workers() -> Client {
    let free_at = Arc::new(Mutex::new([Instant::now(); WORKERS]));
    boxed(service_fn(move |_: Kind| {
        let mut free_at = free_at.lock().expect("nothing panics here");
        let worker = free_at.iter_mut().min().expect("there are workers");
        *worker = Instant::now().max(*worker) + millis(WORK_MILLIS);
        sleep_until(*worker).map(|()| io::Result::Ok(Response::new(())))
    }))
}

async fn respond(handler: Client) -> Response<String> {
    let head = handler.oneshot(Kind::USUAL).await;
    head.map_or_else(|_| unavailable(), |head| head.map(|()| String::new()))
}

async fn serve(handler: Client) -> Server {
    Server::start(0, move || respond(handler.clone())).await
}

async fn ours(limit: Option<usize>) -> Server {
    let limit = limit.map(|limit| format!("limit.max_concurrency = {limit}"));
    let (policy, workers) = (policy(&limit.unwrap_or_default()), workers());
    let handler = service_fn(move |_| respond(workers.clone()).map(Ok::<_, Infallible>));
    let stack = policy.http_server().layer(handler);
    Server::serve(0, move |socket| {
        http1::Builder::new()
            .serve_connection(socket, stack.clone())
            .map(drop)
    })
    .await
}

/// A bulkhead, or else the Vegas limiter of its documentation, with tower's shedding of what must wait.
fn tower_resilience(limit: Option<usize>) -> Client {
    use tower::load_shed::LoadShed;
    use tower_resilience_adaptive::{AdaptiveLimiterLayer, Vegas};
    use tower_resilience_bulkhead::BulkheadLayer;

    let Some(limit) = limit else {
        let vegas = Vegas::builder().initial_limit(10).alpha(3).beta(6).build();
        let limiter = AdaptiveLimiterLayer::new(vegas.expect("a valid limiter"));
        return boxed(LoadShed::new(boxed(limiter.layer(workers()))));
    };
    let bulkhead = BulkheadLayer::small().max_concurrent_calls(limit).build();
    boxed(bulkhead.expect("a valid bulkhead").layer(workers()))
}

/// It has no limiter, so this is its default breaker over a timeout just short of the callers'.
fn seatbelt() -> Client {
    use seatbelt::{RecoveryInfo, ResilienceContext, breaker::Breaker, timeout::Timeout};

    let context = ResilienceContext::new(tick::Clock::new_tokio());
    let breaker = Breaker::layer("breaker", &context)
        .recovery_with(|result: &io::Result<_>, _| match result {
            Ok(_) => RecoveryInfo::never(),
            Err(_) => RecoveryInfo::retry(),
        })
        .rejected_input_error(|_, _| io::Error::other("open"));
    let timeout = Timeout::layer("handler", &context)
        .timeout(millis(900))
        .timeout_error(|_| io::ErrorKind::TimedOut.into());
    boxed(breaker.layer(boxed(timeout.layer(workers()))))
}
