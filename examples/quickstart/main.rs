//! Calls local servers with and without the stack: one is flaky, one restarts, and one has a rate limit.

mod flaky;

use std::time::Duration;

use axum::http::{Request, Response};
use flaky::{Fault, FlakyServer};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, Policies, http::Body};

const CALLS: usize = 150;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let policies = Policies::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../config"))?;

    let plain = Client::builder(TokioExecutor::new()).build_http();
    let guarded = ServiceBuilder::new()
        .layer(policies.service("quickstart")?.http_client())
        .service(plain.clone());

    println!("{CALLS} calls in 3 s: how many succeeded, and how many requests the server got\n");
    println!(
        "{:<24}{:>24}{:>24}",
        "", "without the stack", "with the stack"
    );
    for (title, fault) in [
        ("1 in 4 replies fails", Fault::EveryFourth),
        ("down for 2 s", Fault::DownForTwoSeconds),
        ("allows 20 a second", Fault::TwentyEachSecond),
    ] {
        // A server for each client, so that each one's load can be counted.
        let first = FlakyServer::start(&policies, fault).await?;
        let second = FlakyServer::start(&policies, fault).await?;
        let (without, with) = tokio::join!(
            measure(plain.clone(), &first),
            measure(guarded.clone(), &second),
        );
        println!("{title:<24}{:>24}{:>24}", without?, with?);
    }
    Ok(())
}

/// Starts a call every 20 ms, and says how they went.
async fn measure<S, B>(client: S, server: &FlakyServer) -> Result<String, BoxError>
where
    S: Service<Request<Body>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
{
    let mut ticks = tokio::time::interval(Duration::from_millis(20));
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..CALLS {
        ticks.tick().await;
        let call = client
            .clone()
            .oneshot(Request::get(server.url()).body(Body::empty())?);
        calls.spawn(async {
            call.await
                .is_ok_and(|response| response.status().is_success())
        });
    }
    let succeeded = calls.join_all().await.into_iter().filter(|ok| *ok).count();
    Ok(format!(
        "{succeeded:>3} ok, {:>3} requests",
        server.requests()
    ))
}
