//! All five layers around an HTTP client, with no policy file.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use axum::http::{Request, StatusCode};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_ballast::breaker::KeyPart::{Node, Stage, Transport};
use tower_ballast::http::{self, Body, Http};
use tower_ballast::idempotency::{MemoryStore, Scope};
use tower_ballast::{
    BoxError, CircuitBreakerLayer, GovernanceLayer, IdempotencyLayer, RetryLayer, TimeoutLayer,
    named,
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    for reply in export_twice().await? {
        println!("{reply}");
    }
    Ok(())
}

/// Sends one export twice under one key, and gives both replies.
async fn export_twice() -> Result<Vec<String>, BoxError> {
    let address = start_server().await?;
    let hyper_client = Client::builder(TokioExecutor::new()).build_http();
    let store = MemoryStore::new(10_000, 64 << 20);

    let http = Http::new();
    let codec = http.client_codec();
    let keys = IdempotencyLayer::new("lake", Scope::None, store, http.clone(), codec);
    let layers = ServiceBuilder::new()
        .layer(keys)
        .layer(RetryLayer::new(http.clone()))
        .layer(CircuitBreakerLayer::new(http.clone()).key([Node, Transport, Stage]))
        .layer(GovernanceLayer::new(http.clone()).restrict("patients", &["lake.internal"]))
        .layer(TimeoutLayer::new(Duration::from_secs(10)))
        .layer(http.adapter());
    let client = named("lake", layers).layer(hyper_client);

    let mut replies = Vec::new();
    for _ in 0..2 {
        let request = Request::post(format!("http://{address}/exports"))
            .header("idempotency-key", "export-2027-01-01")
            .extension(http::Stage::new("export"))
            .body(Body::from("rows"))?;
        let reply = client.clone().oneshot(request).await?.into_body();
        replies.push(String::from_utf8(reply.bytes(1_000).await?.into())?);
    }
    Ok(replies)
}

/// A server that turns its first request away, and numbers the rest.
async fn start_server() -> Result<std::net::SocketAddr, BoxError> {
    let requests = Arc::new(AtomicU32::new(0));
    let export = async move || match requests.fetch_add(1, Ordering::Relaxed) {
        0 => Err(StatusCode::TOO_MANY_REQUESTS),
        number => Ok(format!("export {number} is done")),
    };
    let app = axum::Router::new().route("/exports", axum::routing::post(export));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(axum::serve(listener, app).into_future());
    Ok(address)
}

#[tokio::test]
async fn the_export_is_retried_and_then_runs_once() {
    assert_eq!(export_twice().await.unwrap(), ["export 1 is done"; 2]);
}
