//! The trials of a retry layer, over HTTP in memory, against a backend that always answers 503.

mod rig;
mod subjects;

use std::time::Duration;

use futures_util::future::join_all;
use http::StatusCode;
use tokio::task::JoinSet;
use tower::ServiceExt;

use self::rig::{DeadBackend, Http, get, wire};
use self::subjects::{ALL, Setup, Subject};
use crate::table::Table;

const PLAIN: Setup = Setup {
    backoff: Duration::from_millis(1),
    total: Duration::from_secs(60),
    budget: false,
    breaker: false,
    marks: false,
};

pub(crate) async fn print() {
    let marked = Setup {
        marks: true,
        ..PLAIN
    };
    let budget = Setup {
        budget: true,
        ..PLAIN
    };
    let table = Table::start("Retries", &ALL);
    for (label, calls, setup) in [
        ("Backend requests for one call through three hops", 1, PLAIN),
        ("The same, with a mark written by hand", 1, marked),
        (
            "For each call at 100 a second, with the default budget",
            1000,
            budget,
        ),
        (
            "The same, with the mark",
            1000,
            Setup {
                marks: true,
                ..budget
            },
        ),
        (
            "The same, with the default breaker and no mark",
            1000,
            Setup {
                breaker: true,
                ..budget
            },
        ),
    ] {
        table
            .row(label, async |subject| load(subject, setup, calls).await)
            .await;
    }
    table
        .row(
            "Of 20 calls, those that sleep into the deadline and lose the 503",
            lost_errors,
        )
        .await;
}

/// Requests that reach the backend, for each call into the first of three hops.
async fn load(subject: Subject, setup: Setup, calls: u32) -> String {
    let backend = DeadBackend::default();
    let hop = |next: Http| {
        Some(wire((subject.server)(
            setup,
            (subject.client)(setup, next)?,
        )))
    };
    let Some(first_hop) = (0..3).try_fold(backend.service(), |next, _| hop(next)) else {
        return "not applicable".to_owned();
    };
    let mut ticks = tokio::time::interval(Duration::from_millis(10));
    let mut running = JoinSet::new();
    for _ in 0..calls {
        ticks.tick().await;
        running.spawn(first_hop.clone().oneshot(get()));
    }
    for result in running.join_all().await {
        assert!(result.is_ok_and(|response| response.status().is_server_error()));
    }
    let each = f64::from(backend.requests()) / f64::from(calls);
    ((each * 100.0).round() / 100.0).to_string()
}

async fn lost_errors(subject: Subject) -> String {
    let setup = Setup {
        backoff: Duration::from_millis(400),
        total: Duration::from_secs(1),
        ..PLAIN
    };
    let client = (subject.client)(setup, DeadBackend::default().service()).expect("a retry layer");
    let results = join_all((0..20).map(|_| client.clone().oneshot(get()))).await;
    let statuses = results
        .into_iter()
        .map(|result| result.ok().map(|response| response.status()));
    let lost = statuses.filter(|&status| status != Some(StatusCode::SERVICE_UNAVAILABLE));
    lost.count().to_string()
}
