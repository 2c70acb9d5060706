use std::sync::Mutex;

use axum::Router;
use axum::routing::get;
use bytes::Bytes;
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::BoxError;
use tower_ballast::governance::{Declaration, Digest};
use tower_ballast::http::{Body, ReplayBody};

use crate::rig::*;

fn stream(pieces: &'static [&'static str]) -> Body {
    let frames = pieces
        .iter()
        .map(|piece| Ok::<_, BoxError>(Frame::data(Bytes::from(*piece))));
    Body::new(StreamBody::new(futures_util::stream::iter(frames)))
}

/// Uploads to a backend that fails once. Gives the bodies that arrived, and the denial if there was one.
async fn upload<B>(
    body: B,
    masked: &str,
    between_attempts: impl Fn() + Clone + Send + Sync + 'static,
) -> (Vec<Bytes>, Option<String>)
where
    B: ReplayBody + http_body::Body<Data = Bytes, Error: std::fmt::Debug> + Send + 'static,
    B::Error: Into<BoxError>,
{
    let arrived = std::sync::Arc::new(Mutex::new(Vec::new()));
    let log = arrived.clone();
    let backend = service_fn(move |request: Request<B>| {
        let (log, between_attempts) = (log.clone(), between_attempts.clone());
        async move {
            let body = request.into_body().collect().await.unwrap().to_bytes();
            between_attempts();
            let mut log = log.lock().unwrap();
            log.push(body);
            Response::builder()
                .status(if log.len() == 1 { 503 } else { 200 })
                .body(Body::empty())
        }
    });
    let service = World::new().service(
        "retry.base_delay = '1ms'\nhttp.replay_limit = '8B'\ngovernance.require = ['masked']",
    );
    let request =
        Request::put("http://archive/a").extension(Declaration::new().masked(Digest::of(masked)));
    let result = service
        .http_client()
        .layer(backend)
        .oneshot(request.body(body).unwrap())
        .await;
    let denied = result.is_err().then(|| denial(result));
    (arrived.lock().unwrap().clone(), denied)
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_body_is_checked_before_any_of_it_is_sent_and_arrives_whole() {
    let denied = |code: &str| (Vec::new(), Some(code.to_owned()));
    for (masked, expected) in [
        ("abcd", (vec![Bytes::from("abcd"); 2], None)),
        ("other", denied("NotMasked")),
    ] {
        assert_eq!(upload(Full::from("abcd"), masked, || ()).await, expected);
        assert_eq!(upload(stream(&["ab", "cd"]), masked, || ()).await, expected);
        assert_eq!(
            upload(axum::body::Body::from("abcd"), masked, || ()).await,
            expected
        );
        assert_eq!(
            upload(axum::body::Body::new(stream(&["ab", "cd"])), masked, || ()).await,
            expected
        );
    }
    assert_eq!(
        upload(stream(&["12345", "67890"]), "1234567890", || ()).await,
        denied("PayloadUnreadable")
    );
}

#[tokio::test]
async fn a_source_that_changes_between_attempts_is_not_sent_again() {
    let text = std::sync::Arc::new(Mutex::new("masked, and over the replay limit"));
    let (source, first) = (text.clone(), *text.lock().unwrap());
    let body = Body::reopenable(None, move || Body::from(*source.lock().unwrap()));
    let (arrived, denied) = upload(body, first, move || *text.lock().unwrap() = "raw").await;
    assert_eq!(
        (arrived, denied.as_deref()),
        (vec![Bytes::from(first)], Some("NotMasked"))
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_answers_a_denial_with_403_problem_json() {
    let service = World::new().service("governance.require = ['consent']");
    let app = Router::new()
        .route("/", get(async || "hello"))
        .layer(service.http_server());
    let ask = |subject| {
        on_behalf_of(
            subject,
            app.clone().oneshot(Request::new(axum::body::Body::empty())),
        )
    };

    assert_eq!(ask("ann").await.unwrap().status(), 200);
    let denied = ask("bob").await.unwrap();
    assert_eq!(denied.status(), 403);
    assert_eq!(denied.headers()["content-type"], "application/problem+json");
    let problem = denied.into_body().collect().await.unwrap().to_bytes();
    assert_eq!(
        serde_json::from_slice::<serde_json::Value>(&problem).unwrap()["code"],
        "NoConsent"
    );
}

#[tokio::test(start_paused = true)]
async fn a_gate_or_ledger_that_is_down_refuses_with_503_and_a_time_to_come_back() {
    for (gate, ledger, code) in [
        (Mood::Fails, Mood::Fine, "GateFailed"),
        (Mood::Fine, Mood::Fails, "LedgerFailed"),
    ] {
        let world = World::new();
        *world.ledger_mood.lock().unwrap() = ledger;
        let policies = world.policies("governance.audit = 'all'").with_gate(gate);
        let handler = world.clone();
        let app = Router::new()
            .route(
                "/",
                get(async move || handler.send(0).await.unwrap().to_string()),
            )
            .layer(policies.service("api").unwrap().http_server());

        let refused = app
            .oneshot(Request::new(axum::body::Body::empty()))
            .await
            .unwrap();
        assert_eq!((refused.status().as_u16(), world.sent()), (503, 0));
        assert_eq!(refused.headers()["retry-after"], "1");
        assert!(!refused.headers().contains_key("x-should-retry"));
        let problem = refused.into_body().collect().await.unwrap().to_bytes();
        let problem: serde_json::Value = serde_json::from_slice(&problem).unwrap();
        assert_eq!(problem["code"], code);
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_router_matches_the_path_that_was_sent_and_its_own() {
    for path in ["/api/people/*", "/people/*"] {
        let service = World::new().service(&format!(
            "operations.people = {{ match.path = '{path}', governance.require = ['consent'] }}"
        ));
        let people = Router::new().route("/people/{name}", get(async || ()));
        let app = Router::new().nest("/api", people.layer(service.http_server()));
        let request = Request::get("/api/people/ann").body(axum::body::Body::empty());
        let response = app.oneshot(request.unwrap()).await.unwrap();
        assert_eq!(response.status(), 403, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_end_of_consent_is_noticed_within_a_second() {
    let world = World::new();
    let service = world.service("governance.require = ['consent']");
    let context = tower_ballast::Context::current().with_subject("ann");
    let mut ended = Box::pin(service.consent_ended(&Request::new(()), &context));
    let within = |millis| std::time::Duration::from_millis(millis);

    assert!(
        tokio::time::timeout(within(60_500), &mut ended)
            .await
            .is_err()
    );
    world.withdraw();
    assert!(tokio::time::timeout(within(1_000), ended).await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn an_endless_response_fails_within_a_second_of_the_end_of_consent() {
    use tokio::time::{Duration, Instant, sleep};

    let ticks = service_fn(async |_: Request<Body>| {
        let ticks = futures_util::stream::unfold((), async |()| {
            sleep(Duration::from_millis(100)).await;
            Some((Ok::<_, BoxError>(Frame::data(Bytes::from("tick"))), ()))
        });
        Ok::<_, BoxError>(Response::new(StreamBody::new(ticks)))
    });
    for is_server in [false, true] {
        let world = World::new();
        let service = world.service("timeout.idle = '1s'\ngovernance.require = ['consent']");
        let request = Request::get("http://feed/").body(Body::empty()).unwrap();
        let response = match is_server {
            true => on_behalf_of("ann", service.http_server().layer(ticks).oneshot(request))
                .await
                .unwrap(),
            false => on_behalf_of("ann", service.http_client().layer(ticks).oneshot(request))
                .await
                .unwrap(),
        };
        let mut body = response.into_body();
        for _ in 0..55 {
            body.frame().await.unwrap().unwrap();
        }

        world.withdraw();
        let withdrawn = Instant::now();
        let rest = tokio::time::timeout(Duration::from_secs(5), body.collect());
        assert_eq!(denial(rest.await.unwrap()), "NoConsent");
        assert!(withdrawn.elapsed() <= Duration::from_secs(1));
    }
}
