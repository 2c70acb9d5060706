//! A user's program, which `run` builds outside the workspace.
//!
//! It calls a flaky server of its own through the stack. With the argument `serve`, it prints that
//! server's address instead, and keeps serving.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use axum::body::Body;
use axum::extract::State;
use axum::http::{Request, StatusCode};
use axum::{Router, routing};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, Effect, Policies, Report};

async fn fail_twice_in_three(State(requests): State<Arc<AtomicU32>>) -> StatusCode {
    match requests.fetch_add(1, Ordering::Relaxed) % 3 {
        2 => StatusCode::OK,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let policies = Policies::load("config")?;
    let requests = Arc::new(AtomicU32::new(0));
    let app = Router::new()
        .route("/flaky", routing::any(fail_twice_in_three))
        .route("/hung", routing::get(std::future::pending::<()>))
        .layer(policies.service("server")?.http_server())
        .with_state(requests.clone());
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}", listener.local_addr()?);
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    if std::env::args().any(|argument| argument == "serve") {
        println!("{url}");
        return Ok(server.await??);
    }

    let plain = Client::builder(TokioExecutor::new()).build_http();
    let guarded = ServiceBuilder::new()
        .layer(policies.service("client")?.http_client())
        .service(plain.clone());

    let get = Request::get(format!("{url}/flaky")).body(Body::empty())?;
    let response = guarded.clone().oneshot(get).await?;
    assert_eq!(response.status(), StatusCode::OK);
    assert_eq!(requests.load(Ordering::Relaxed), 3, "a GET is retried");

    let post = Request::post(format!("{url}/flaky")).body(Body::from("charge"))?;
    let response = guarded.oneshot(post).await?;
    let report = response.extensions().get::<Report>().ok_or("no report")?;
    assert_eq!(report.effect(), Effect::Unknown);
    assert_eq!(requests.load(Ordering::Relaxed), 4, "a POST is sent once");

    let hung = Request::get(format!("{url}/hung")).header("x-request-timeout-ms", "50");
    let response = plain.request(hung.body(Body::empty())?).await?;
    assert_eq!(response.status(), StatusCode::GATEWAY_TIMEOUT);
    Ok(())
}
