//! Outages, rate limits, overload and bad replicas, on loopback sockets. Each subject has servers of its own.

mod clients;
mod mixed;
mod overload;
mod replicas;
mod rig;

use std::sync::Mutex;
use std::time::Duration;

use futures_util::future::ready;
use http::{Response, StatusCode};
use tokio::time::{Instant, sleep};

use crate::table::Table;
use clients::Subject;
use rig::{Client, Server, answer_after, millis, offer};

const ALLOWED_RATE: u32 = 20;

/// Runs the trials that `only` names, or else all.
pub(crate) async fn print(only: Option<&str>) {
    // Other packages of the workspace give reqwest TLS, and it then needs a provider.
    #[allow(deprecated, reason = "ring builds without CMake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let is_wanted = |name| only.is_none_or(|only| only == name);
    if is_wanted("clients") {
        let table = Table::start("Calls lost", &clients::ALL);
        let rows = tokio::join!(
            table.cells(restart),
            table.cells(|subject| rate_limit(subject, None)),
            table.cells(|subject| rate_limit(subject, Some(ALLOWED_RATE))),
        );
        println!("| A restart of 2 s, of 1,500 calls | {} |", rows.0);
        println!("| A rate limit, of 600 calls | {} |", rows.1);
        println!("| The same, with the rate stated | {} |", rows.2);
    }
    if is_wanted("mixed") {
        mixed::print().await;
    }
    if is_wanted("overload") {
        overload::print().await;
    }
    if is_wanted("replicas") {
        replicas::print().await;
    }
}

async fn restart(subject: Subject) -> String {
    let handler = || answer_after(millis(10));
    let server = Server::start(0, handler).await;
    let (port, client) = (server.port, subject(server.url(), None));
    let restart = async {
        sleep(Duration::from_secs(5)).await;
        drop(server);
        sleep(Duration::from_secs(2)).await;
        Server::start(port, handler).await
    };
    tokio::join!(losses(client, 1_500, 50), restart).0
}

async fn rate_limit(subject: Subject, stated: Option<u32>) -> String {
    let (began, counted) = (Instant::now(), Mutex::new((0, 0)));
    let server = Server::start(0, move || {
        let (second, used) = &mut *counted.lock().expect("nothing panics here");
        let now = began.elapsed().as_secs();
        (*second, *used) = (now, if now == *second { *used + 1 } else { 1 });
        let head = match *used <= ALLOWED_RATE {
            true => Response::builder(),
            false => Response::builder()
                .status(StatusCode::TOO_MANY_REQUESTS)
                .header("retry-after", 1),
        };
        ready(head.body(String::new()).expect("a valid response"))
    })
    .await;
    losses(subject(server.url(), stated), 600, 3 * ALLOWED_RATE).await
}

async fn losses(client: Option<Client>, calls: u32, per_second: u32) -> String {
    let Some(client) = client else {
        return "not applicable".to_owned();
    };
    let times = offer(&client, calls, per_second).await;
    let slowest = times.iter().flatten().max().copied().unwrap_or_default();
    let lost = times.iter().filter(|time| time.is_none()).count();
    format!("{lost} (slowest success {:.1} s)", slowest.as_secs_f64())
}
