//! What one hop tells the next, so that retries do not multiply and work is not done twice.

use axum::{Router, routing::any};
use http::{Response, StatusCode};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Context, Effect, Stop};

use crate::scripted::*;

/// A client of `app`, with nothing between them but what a socket would carry.
fn client_of(app: Router) -> HttpClient<Upstream> {
    let app = app.layer(policy("timeout.attempt = '2m'").http_server());
    let wire = tower::service_fn(move |request| {
        let served = tokio::spawn(app.clone().oneshot(request));
        async {
            let mut response: Response<_> = served.await?.unwrap();
            response.extensions_mut().clear();
            Ok(response.map(Body::new))
        }
    });
    policy("timeout.attempt = '2m'")
        .http_client()
        .layer(BoxCloneSyncService::new(wire))
}

#[tokio::test(start_paused = true)]
async fn three_hops_reach_a_dead_backend_five_times() {
    for code in [503, 429] {
        let (mut next, log) = client("", move |_| reply(code, &[], ""));
        for _ in 0..3 {
            next = client_of(Router::new().route("/", any(move || next.oneshot(get()))));
        }
        let response = next.oneshot(get()).await.unwrap();
        assert_eq!((response.status().as_u16(), log.count()), (code, 5));
        assert_eq!(report(&response).stop(), Some(Stop::Exhausted));
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_own_error_is_marked_when_a_call_in_its_spawned_task_gave_up() {
    let (backend, log) = client("", |_| reply(503, &[], ""));
    let handler = move || async move {
        let _ = tokio::spawn(Context::current().scope(backend.oneshot(get()))).await;
        StatusCode::INTERNAL_SERVER_ERROR
    };
    let response = client_of(Router::new().route("/", any(handler)))
        .oneshot(get())
        .await
        .unwrap();
    assert_eq!(
        (
            response.headers()["x-should-retry"].to_str().unwrap(),
            log.count()
        ),
        ("false", 5)
    );
}

#[tokio::test(start_paused = true)]
async fn a_hop_that_does_not_retry_leaves_that_to_its_caller() {
    let (backend, log) = client("retry.enabled = false", |_| reply(503, &[], ""));
    let app = Router::new().route("/", any(move || backend.oneshot(get())));
    let response = client_of(app).oneshot(get()).await.unwrap();
    assert_eq!((report(&response).attempts(), log.count()), (5, 5));
}

#[tokio::test(start_paused = true)]
async fn a_relayed_refusal_does_not_make_the_handler_run_again() {
    let refusals: [fn(usize) -> Reply; 2] = [
        |_| reply(503, &[("retry-after", "1")], ""),
        |_| Reply::Fault(std::io::ErrorKind::ConnectionRefused),
    ];
    for (toml, refusal) in ["", "retry.enabled = false"]
        .into_iter()
        .flat_map(|t| refusals.map(|r| (t, r)))
    {
        let (backend, charges) = (client(toml, refusal).0, Log::new());
        let charged = charges.clone();
        let handler = move || {
            charged.push(());
            backend.oneshot(get())
        };
        let response = client_of(Router::new().route("/", any(handler)))
            .oneshot(post(""))
            .await
            .unwrap();
        assert_eq!(
            (charges.count(), report(&response).effect()),
            (1, Effect::Unknown),
            "{toml}"
        );
    }
}
