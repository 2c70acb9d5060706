//! The trials of a breaker. Each watches only which calls reach the backend.

mod rig;
mod subjects;

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower::timeout::Timeout;

use self::rig::{Guarded, Outcome, backend, boxed, start};
use self::subjects::{ALL, Breaker, RECOVERY, TIMEOUT};
use crate::table::Table;

const CALLS: usize = 100;
const PAST_RECOVERY: Duration = RECOVERY.saturating_add(Duration::from_millis(100));

pub(crate) async fn print() {
    let table = Table::start("Breakers", &ALL);
    table
        .row(
            "Of 100 callers at half-open, admitted",
            admitted_at_half_open,
        )
        .await;
    table
        .row(
            "Late failures that reopen a half-open breaker",
            late_failures_to_reopen,
        )
        .await;
    table
        .row(
            "Hung calls until it opens, timeout inside",
            async |breaker| hung_calls_to_open(breaker(timed(backend()))).await,
        )
        .await;
    table
        .row(
            "Hung calls until it opens, timeout outside",
            async |breaker| hung_calls_to_open(timed(breaker(backend()))).await,
        )
        .await;
    table
        .row("Recovers on paused tokio time", recovers_on_paused_time)
        .await;
}

fn timed(inner: Guarded) -> Guarded {
    boxed(Timeout::new(inner, TIMEOUT))
}

async fn open(service: &Guarded) {
    for _ in 0..CALLS {
        match start(service, Outcome::Failure).await {
            Some(call) => call.answer().await,
            None => return,
        }
    }
    panic!("failures did not open the breaker");
}

async fn admitted_at_half_open(breaker: Breaker) -> String {
    let service = breaker(backend());
    open(&service).await;
    sleep(PAST_RECOVERY).await;
    let calls = join_all((0..CALLS).map(|_| start(&service, Outcome::Success))).await;
    calls.iter().flatten().count().to_string()
}

async fn late_failures_to_reopen(breaker: Breaker) -> String {
    let reopened = join_all((0..=CALLS).map(|late| is_reopened_by(late, breaker))).await;
    assert!(!reopened[0], "a good probe alone must let calls through");
    match reopened.iter().position(|&reopened| reopened) {
        Some(late) => late.to_string(),
        None => format!("{CALLS} do not"),
    }
}

/// Calls from before the breaker opened fail while a probe is in flight. Then the probe succeeds.
async fn is_reopened_by(late: usize, breaker: Breaker) -> bool {
    let service = breaker(backend());
    let old_calls = join_all((0..late).map(|_| start(&service, Outcome::Failure))).await;
    open(&service).await;
    sleep(PAST_RECOVERY).await;
    let probe = start(&service, Outcome::Success).await.expect("a probe");
    for call in old_calls {
        call.expect("a closed breaker admits").answer().await;
    }
    probe.answer().await;
    start(&service, Outcome::Success).await.is_none()
}

async fn hung_calls_to_open(service: Guarded) -> String {
    for hung in 0..CALLS {
        match start(&service, Outcome::Success).await {
            Some(call) => call.hang().await,
            None => return hung.to_string(),
        }
    }
    format!("{CALLS} do not")
}

async fn recovers_on_paused_time(breaker: Breaker) -> String {
    let trial = move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build();
        runtime.expect("a runtime").block_on(async {
            let service = breaker(backend());
            open(&service).await;
            sleep(PAST_RECOVERY).await;
            start(&service, Outcome::Success).await.is_some()
        })
    };
    let recovered = tokio::task::spawn_blocking(trial).await.expect("no panic");
    if recovered { "yes" } else { "no" }.to_owned()
}
