//! The server stack on an axum `Router`, called in process on paused time.

use axum::routing::{any, get as on_get};
use axum::{Router, response::Response};
use http::{Request, StatusCode};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_ballast::http::Body;

use crate::scripted::*;

async fn ask(app: &Router, path: &str, headers: &[(&'static str, &str)]) -> Response {
    let request = Request::get(path).body(Body::empty()).unwrap();
    let request = headers.iter().fold(request, |request, (name, value)| {
        with_header(request, name, value)
    });
    app.clone().oneshot(request).await.unwrap()
}

fn app(toml: &str) -> (Router, Log<()>) {
    let log = Log::new();
    let seen = log.clone();
    let broken = move || {
        seen.push(());
        async { StatusCode::SERVICE_UNAVAILABLE }
    };
    let router = Router::new()
        .route("/slow", on_get(|| sleep(FOREVER)))
        .route("/broken/{id}", on_get(broken))
        .route("/fine", on_get(|| async {}));
    (router.layer(policy(toml).http_server()), log)
}

#[tokio::test(start_paused = true)]
async fn refusals_are_problem_responses_with_no_error_handler() {
    let response = ask(&app("").0, "/slow", &[]).await;
    assert_eq!(response.status(), 504);
    assert_eq!(
        response.headers()["content-type"],
        "application/problem+json"
    );
    let body = axum::body::to_bytes(response.into_body(), 1_000)
        .await
        .unwrap();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&body).unwrap()["status"],
        504
    );
}

#[tokio::test(start_paused = true)]
async fn the_callers_deadline_shortens_the_handlers() {
    let (app, log) = app("");
    for (header, value, limit) in [
        ("x-request-timeout-ms", "250", ms(250)),
        ("grpc-timeout", "2S", secs(2)),
        ("x-request-timeout-ms", "60000", secs(10)),
        ("x-request-timeout-ms", "soon", secs(10)),
    ] {
        let start = Instant::now();
        assert_eq!(ask(&app, "/slow", &[(header, value)]).await.status(), 504);
        assert_eq!(start.elapsed(), limit);
    }
    assert_eq!(
        ask(&app, "/broken/1", &[("x-request-timeout-ms", "0")])
            .await
            .status(),
        504
    );
    assert_eq!(log.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_server_never_retries_and_has_no_breaker_unasked() {
    let (app, log) = app("preset = 'http-api'");
    for _ in 0..200 {
        assert!(
            ask(&app, "/broken/1", &[])
                .await
                .headers()
                .get("x-should-retry")
                .is_none()
        );
    }
    assert_eq!(log.count(), 200);

    let fails = Router::new().route("/", any(|| async { StatusCode::BAD_GATEWAY }));
    let response = fails
        .layer(policy("").http_server())
        .oneshot(post(""))
        .await
        .unwrap();
    assert!(
        response.headers().get("x-should-retry").is_none(),
        "its caller decides"
    );
}

#[tokio::test(start_paused = true)]
async fn a_servers_breaker_is_keyed_by_route() {
    let (app, log) = app("breaker.recovery_timeout = '30s'");
    for id in 0..5 {
        ask(&app, &format!("/broken/{id}"), &[]).await;
    }
    let refusal = ask(&app, "/broken/9", &[]).await;
    assert_eq!((refusal.status().as_u16(), log.count()), (503, 5));
    assert_eq!(refusal.headers()["retry-after"], "30");
    assert!(refusal.headers().get("x-should-retry").is_none());
    assert_eq!(ask(&app, "/fine", &[]).await.status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_handlers_outgoing_call_inherits_the_incoming_deadline() {
    let (client, log) = client("", |_| reply(200, &[], ""));
    let handler = move || async move {
        sleep(ms(100)).await;
        client.oneshot(get()).await
    };
    let app = Router::new()
        .route("/", any(handler))
        .layer(policy("").http_server());
    assert_eq!(
        ask(&app, "/", &[("x-request-timeout-ms", "700")])
            .await
            .status(),
        200
    );
    assert_eq!(log.all()[0].headers["x-request-timeout-ms"], "600");
}

#[tokio::test(start_paused = true)]
async fn tower_https_layers_go_on_either_side() {
    use tower_http::limit::RequestBodyLimitLayer;
    use tower_http::sensitive_headers::SetSensitiveRequestHeadersLayer;
    use tower_http::trace::TraceLayer;

    let (upstream, log) = upstream(|n| reply([503, 200][n], &[], "sunny"));
    let client = tower::ServiceBuilder::new()
        .layer(SetSensitiveRequestHeadersLayer::new([
            http::header::AUTHORIZATION,
        ]))
        .layer(policy("").http_client())
        .layer(TraceLayer::new_for_http())
        .service(upstream);
    let handler = move || client.oneshot(with_header(get(), "authorization", "Bearer x"));
    let app = Router::new()
        .route("/", any(handler))
        .layer(RequestBodyLimitLayer::new(1_024))
        .layer(policy("").http_server())
        .layer(TraceLayer::new_for_http());

    assert_eq!(ask(&app, "/", &[]).await.status(), 200);
    assert!(log.all()[1].headers["authorization"].is_sensitive());
}
