//! Calls a flaky local server with and without the stack, through a blip, an outage and the recovery.

mod flaky;

use std::time::Duration;

use axum::http::{Request, Response};
use flaky::{FlakyServer, Health};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Service, ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, Policies, http::Body};

const CALLS: usize = 100;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let policies = Policies::load(concat!(env!("CARGO_MANIFEST_DIR"), "/../../config"))?;

    let plain = Client::builder(TokioExecutor::new()).build_http();
    let guarded = ServiceBuilder::new()
        .layer(policies.service("quickstart")?.http_client())
        .service(plain.clone());

    // A server for each client, so that each one's load can be counted.
    let first = FlakyServer::start(&policies).await?;
    let second = FlakyServer::start(&policies).await?;

    println!(
        "{CALLS} calls in each phase: how many succeeded, and how many requests the server got\n"
    );
    println!(
        "{:<28}{:>24}{:>24}",
        "", "without the stack", "with the stack"
    );
    for (phase, health) in [
        ("blip: 1 in 4 replies fails", Health::Flaky),
        ("outage: every reply fails", Health::Down),
        ("recovery", Health::Up),
    ] {
        let (without, with) = tokio::join!(
            measure(plain.clone(), &first, health),
            measure(guarded.clone(), &second, health),
        );
        println!("{phase:<28}{:>24}{:>24}", without?, with?);
    }
    Ok(())
}

/// Starts a call every 20 ms, and says how they went.
async fn measure<S, B>(client: S, server: &FlakyServer, health: Health) -> Result<String, BoxError>
where
    S: Service<Request<Body>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
{
    server.set(health);
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..CALLS {
        let call = client
            .clone()
            .oneshot(Request::get(server.url()).body(Body::empty())?);
        calls.spawn(async {
            call.await
                .is_ok_and(|response| response.status().is_success())
        });
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    let succeeded = calls.join_all().await.into_iter().filter(|ok| *ok).count();
    Ok(format!(
        "{succeeded:>3} ok, {:>3} requests",
        server.requests()
    ))
}
