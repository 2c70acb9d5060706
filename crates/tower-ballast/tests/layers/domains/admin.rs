use axum::Router;
use axum::body::{Body, to_bytes};
use axum::http::{Request, StatusCode};
use serde_json::{Value, json};
use tower::ServiceExt;
use tower_ballast::http::Admin;

use super::*;

const TOKEN: &str = "open-sesame";
const BEARER: &str = "Bearer open-sesame";

/// Mounted under a path, in an application that has a state of its own.
fn app(admin: Admin) -> Router {
    Router::<u8>::new()
        .nest("/ops", admin.router())
        .with_state(0)
}

async fn ask(app: &Router, method: &str, target: &str, authorization: &str) -> (u16, Value) {
    let request = Request::builder()
        .method(method)
        .uri(format!("/ops{target}"));
    let request = request
        .header("authorization", authorization)
        .body(Body::empty());
    let response = app.clone().oneshot(request.unwrap()).await.unwrap();
    let status = response.status().as_u16();
    let body = to_bytes(response.into_body(), usize::MAX).await.unwrap();
    let text = || String::from_utf8_lossy(&body).into();
    (
        status,
        serde_json::from_slice(&body).unwrap_or_else(|_| text()),
    )
}

#[tokio::test(start_paused = true)]
async fn anyone_can_read_breakers_health_and_metrics() {
    let (policies, service) = load(TIMED);
    let app = app(Admin::new(&policies).metrics(|| "up 1\n".into()));
    call(&service, node("b"), true).await.unwrap();
    assert_eq!(ask(&app, "GET", "/healthz", "").await.1["status"], "ok");
    trip(&service, node("a:80")).await;

    let listed = json!({ "breakers": [{
        "service": "svc", "breaker": "default", "kind": "node",
        "node": "a:80", "transport": null, "stage": null, "operation": null,
        "state": "open", "forced": false, "failures": 0, "threshold": 5, "retry_after_ms": 300_000,
        "open_for_ms": 0, "cause": "5 broken connections",
    }] });
    assert_eq!(
        ask(&app, "GET", "/breakers?node=a%3A80", "").await,
        (200, listed)
    );
    let health = json!({ "status": "degraded", "troubles": 2, "breakers": 2, "open": 1 });
    assert_eq!(ask(&app, "GET", "/healthz", "").await, (200, health));
    assert_eq!(
        ask(&app, "GET", "/breakers/check?node=a:80", "").await.1["admitted"],
        false
    );
    assert_eq!(
        ask(&app, "GET", "/breakers/check?node=b", "").await.1["admitted"],
        true
    );
    assert_eq!(ask(&app, "GET", "/breakers/check", "").await.0, 400);
    assert_eq!(
        ask(&app, "GET", "/metrics", "").await,
        (200, json!("up 1\n"))
    );
}

#[tokio::test(start_paused = true)]
async fn only_the_token_changes_a_breaker() {
    let (policies, service) = load("");
    let admin = || Admin::new(&policies);
    for (admin, authorization, status) in [
        (admin(), BEARER, 403),
        (admin().token(" "), "Bearer ", 403),
        (admin().token(TOKEN), "", 401),
        (admin().token(TOKEN), TOKEN, 401),
        (admin().token(TOKEN), "Bearer open-sesam", 401),
        (admin().token(TOKEN), "Digest open-sesame", 401),
    ] {
        assert!(!format!("{admin:?}").contains(TOKEN));
        let app = app(admin);
        for action in ["open", "close", "reset"] {
            let target = format!("/breakers/{action}?node=a");
            assert_eq!(ask(&app, "POST", &target, authorization).await.0, status);
        }
    }
    assert_eq!(policies.breakers().summary(), []);

    let app = app(admin().token("open-sesame\n"));
    assert_eq!(
        ask(&app, "GET", "/breakers/open?node=a", BEARER).await.0,
        405
    );
    for (action, admitted, forced) in [
        ("open", false, true),
        ("close", true, true),
        ("reset", true, false),
    ] {
        let target = format!("/breakers/{action}?node=a");
        let (_, reply) = ask(&app, "POST", &target, "bearer  open-sesame").await;
        assert_eq!(reply["breakers"][0]["forced"], forced);
        assert_eq!(service.would_admit(node("a")).is_ok(), admitted);
    }
}

#[tokio::test(start_paused = true)]
async fn a_mistyped_selection_changes_nothing() {
    let (policies, service) = load("");
    call(&service, node("a"), true).await.unwrap();
    let app = app(Admin::new(&policies).token(TOKEN));
    for (query, status, cause) in [
        ("nod=b", 400, "nod"),
        ("node=", 400, "empty"),
        ("service=other", 404, "svc"),
        ("breaker=other", 404, "default"),
        ("stage=train", 404, "no key"),
    ] {
        let (got, reply) = ask(&app, "POST", &format!("/breakers/open?{query}"), BEARER).await;
        assert!(
            got == status && reply["title"].as_str().unwrap().contains(cause),
            "{query}: {reply}"
        );
    }
    service.would_admit(node("a")).unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_server_has_its_own_state_for_a_breaker_that_its_file_names() {
    let (policies, service) = load("breakers.routes.kind = 'operation'");
    let broken = axum::routing::get(async || StatusCode::INTERNAL_SERVER_ERROR);
    let server = Router::new()
        .route("/ops/broken", broken)
        .layer(service.http_server());
    for status in [500, 500, 500, 500, 500, 503] {
        assert_eq!(ask(&server, "GET", "/broken", "").await.0, status);
    }
    let summary = policies.breakers().summary();
    assert_eq!(
        (summary.len(), summary[0].key().breaker()),
        (1, "server.routes")
    );
}
