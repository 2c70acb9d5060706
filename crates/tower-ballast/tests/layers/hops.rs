//! What one hop tells the next, so that retries do not multiply and work is not done twice.

use axum::{Router, routing::any};
use http::{Response, StatusCode};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Context, Effect, Stop};

use crate::backend;
use crate::scripted::*;

/// `app` as its callers see it, with nothing between them but what a socket would carry.
fn wire(app: Router) -> Upstream {
    let app = app.layer(policy("timeout.attempt = '2m'").http_server());
    let wire = tower::service_fn(move |request| {
        let served = tokio::spawn(app.clone().oneshot(request));
        async {
            let mut response: Response<_> = served.await?.unwrap();
            response.extensions_mut().clear();
            Ok(response.map(Body::new))
        }
    });
    tower_ballast::http::plain(BoxCloneSyncService::new(wire))
}

fn client_of(app: Router) -> HttpClient<Upstream> {
    policy("timeout.attempt = '2m'")
        .http_client()
        .layer(wire(app))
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
        |_| backend::fault(std::io::ErrorKind::ConnectionRefused),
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

#[tokio::test(start_paused = true)]
async fn a_hop_that_retries_a_hung_backend_says_so_before_its_caller_times_out() {
    let toml = "timeout.attempt = '300ms'\nretry.base_delay = '0s'\nlimit.learn = false";
    let (backend, log) = client(toml, |_| backend::hang());
    let app = Router::new().route("/", any(move || backend.oneshot(get())));
    let slow_wire = wire(app).map_future(|served| async {
        let response = served.await;
        tokio::time::sleep(ms(5)).await;
        response
    });
    let caller = policy("timeout.attempt = '1s'")
        .http_client()
        .layer(slow_wire);
    let response = caller.oneshot(get()).await.unwrap();
    assert_eq!((response.status().as_u16(), log.count()), (504, 4));
}

#[tokio::test(start_paused = true)]
async fn retries_that_end_on_a_permanent_fault_are_not_multiplied() {
    let (backend, log) = client("", |index| match index % 4 {
        3 => backend::fault(std::io::ErrorKind::InvalidData),
        _ => reply(503, &[], ""),
    });
    let app = Router::new().route("/", any(move || backend.oneshot(get())));
    let response = client_of(app).oneshot(get()).await.unwrap();
    assert_eq!((response.status().as_u16(), log.count()), (502, 4));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_sheds_load_does_not_open_its_callers_breaker() {
    let busy = policy("limit = { max_concurrency = 1, max_wait = '0s' }");
    let app = Router::new().route("/", any(async || tokio::time::sleep(secs(5)).await));
    let server = wire(app.layer(busy.http_server()));
    let caller = policy("retry.enabled = false\nadaptive = false\nbreaker.failure_threshold = 2");
    let client = caller.http_client().layer(server);
    let get = || client.clone().oneshot(http::Request::new(Body::empty()));

    let at_work = tokio::spawn(get());
    tokio::time::sleep(ms(1)).await;
    for _ in 0..5 {
        assert_eq!(get().await.unwrap().status(), 503);
    }
    at_work.await.unwrap().unwrap();
    assert_eq!(get().await.unwrap().status(), 200);
}
