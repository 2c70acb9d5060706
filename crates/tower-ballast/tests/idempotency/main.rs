//! The idempotency layer's promises, on paused time.

#[path = "../backend/mod.rs"]
mod backend;
mod client;
mod closures;
mod failover;
mod late;
mod server;
mod terms;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use http::{Request, Response, request::Builder};
use http_body_util::BodyExt;
use tower_ballast::Policies;
use tower_ballast::idempotency::{Filter, MemoryStore, Store};

const SECOND: Duration = Duration::from_secs(1);

/// How often the work has run.
#[derive(Clone, Default)]
struct Runs(Arc<AtomicUsize>);

impl Runs {
    /// Counts a run, and gives its number.
    fn add(&self) -> usize {
        self.0.fetch_add(1, Ordering::SeqCst) + 1
    }

    fn count(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }
}

fn memory() -> MemoryStore {
    MemoryStore::new(1000, 8 << 20)
}

/// The service `pay`, with no scope. `more` goes on under `[idempotency]`.
fn policies(store: &MemoryStore, more: &str) -> Policies {
    let scope = if more.contains("scope") {
        ""
    } else {
        "scope = 'none'"
    };
    Policies::parse("pay", &format!("[idempotency]\n{scope}\n{more}"))
        .unwrap()
        .with_store(store.clone())
}

/// The states of the stored keys, joined by spaces.
async fn states(store: &MemoryStore) -> String {
    let records = store.list(&Filter::default()).await.unwrap();
    records
        .iter()
        .map(|record| record.state.as_str())
        .collect::<Vec<_>>()
        .join(" ")
}

fn post(key: &str) -> Builder {
    Request::post("/pay").header("idempotency-key", key.as_bytes())
}

/// The status, `replayed` if it was, and the problem's code or else the body.
async fn summary(response: Response<impl http_body::Body<Error: std::fmt::Debug>>) -> String {
    let (head, body) = response.into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    let replayed = if head.headers.contains_key("idempotent-replayed") {
        " replayed"
    } else {
        ""
    };
    let problem = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    let text = problem["code"]
        .as_str()
        .unwrap_or_else(|| str::from_utf8(&body).unwrap());
    format!("{}{replayed} {text}", head.status.as_u16())
}
