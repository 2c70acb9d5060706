//! One client with two kinds of call, of which the server always serves one and never the other.

use std::convert::Infallible;
use std::time::Duration;

use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use tokio::time::{sleep, timeout};

use super::clients::{self, Subject};
use super::rig::{Kind, Server, answer_after, millis, offer_kind};
use crate::table::Table;

const HEALTHY_CALLS: u32 = 40;
const NOISY_TENANT: Kind = Kind {
    path: "",
    tenant: "noisy",
};
const FAILING_ROUTE: Kind = Kind {
    path: "/report",
    ..Kind::USUAL
};

pub(super) async fn print() {
    let table = Table::start("Healthy calls lost, of 40", &clients::ALL);
    let rows = tokio::join!(
        table.cells(|subject| trial(subject, NOISY_TENANT)),
        table.cells(|subject| trial(subject, FAILING_ROUTE)),
    );
    println!("| Another tenant always gets 429 | {} |", rows.0);
    println!("| Another route always gets 500 | {} |", rows.1);
}

async fn answer(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
    let head = if request.headers()["x-tenant"] == NOISY_TENANT.tenant {
        Response::builder()
            .status(StatusCode::TOO_MANY_REQUESTS)
            .header("retry-after", 1)
    } else if request.uri().path() == FAILING_ROUTE.path {
        Response::builder().status(StatusCode::INTERNAL_SERVER_ERROR)
    } else {
        return Ok(answer_after(millis(10)).await);
    };
    Ok(head.body(String::new()).expect("a valid response"))
}

/// For 24 s, 30 troubled calls come each second. After the first 4 s, so do two healthy ones.
async fn trial(subject: Subject, troubled: Kind) -> String {
    let server = Server::serve(0, |socket| {
        http1::Builder::new()
            .serve_connection(socket, hyper::service::service_fn(answer))
            .map(drop)
    })
    .await;
    let client = subject(server.url(), None).expect("every subject can do without a rate");
    let noise = timeout(
        Duration::from_secs(24),
        offer_kind(&client, troubled, 720, 30),
    );
    let healthy =
        sleep(Duration::from_secs(4)).then(|()| offer_kind(&client, Kind::USUAL, HEALTHY_CALLS, 2));
    let (_, times) = tokio::join!(noise, healthy);

    let mut served = Vec::from_iter(times.into_iter().flatten());
    served.sort();
    let lost = HEALTHY_CALLS as usize - served.len();
    match served.get(served.len() / 2) {
        Some(median) => format!("{lost} (median {} ms)", median.as_millis()),
        None => lost.to_string(),
    }
}
