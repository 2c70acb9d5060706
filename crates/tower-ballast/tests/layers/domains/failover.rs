use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::sync::{Arc, Mutex};

use tokio::time::{Instant, advance};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::{Category, Effect, Failure, FnProtocol, Protocol, Repeat, RetryLayer, Stamp};

use super::*;

/// The transport's name says how it behaves.
async fn reply(transport: &str) -> io::Result<u16> {
    match transport {
        "refuses" => Err(ConnectionRefused.into()),
        "resets" => Err(ConnectionReset.into()),
        "hangs" => std::future::pending().await,
        status => Ok(status.parse().unwrap()),
    }
}

fn classify(result: Result<&u16, &Error>) -> Option<Failure> {
    match result {
        Ok(404) => Some(Failure::permanent("Missing").with_category(Category::Client)),
        other => crate::scripted::classify(other),
    }
}

type Sent = Arc<Mutex<Vec<&'static str>>>;

fn over(
    service: &ServicePolicy,
    transports: &[&'static str],
) -> (
    impl Service<Repeat, Response = u16, Error = Error, Future: Send> + Clone + use<>,
    Sent,
) {
    let sent = Sent::default();
    let protocol = FnProtocol::new()
        .classify(classify)
        .repeat(|repeat| *repeat)
        .names(|_| node("a"));
    let transports = transports.iter().map(|&name| {
        let sent = sent.clone();
        let send = move |_| {
            sent.lock().unwrap().push(name);
            reply(name)
        };
        (name, service_fn(send))
    });
    (
        service.failover(protocol, transports.collect::<Vec<_>>()),
        sent,
    )
}

async fn once(
    policy: &str,
    transports: &[&'static str],
    repeat: Repeat,
) -> (Result<u16, Error>, Vec<&'static str>) {
    let (failover, sent) = over(&load(policy).1, transports);
    let result = failover.oneshot(repeat).await;
    let sent = sent.lock().unwrap().clone();
    (result, sent)
}

const TWICE: &str = "retry.max_attempts = 2\n";

#[tokio::test(start_paused = true)]
async fn exhaustion_on_one_transport_moves_the_call_to_the_next() {
    let (result, sent) = once(
        TWICE,
        &["resets", "503", "hangs", "200", "404"],
        Repeat::Safe,
    )
    .await;
    assert_eq!(result.unwrap(), 200);
    assert_eq!(
        sent,
        ["resets", "resets", "503", "503", "hangs", "hangs", "200"]
    );
}

#[tokio::test(start_paused = true)]
async fn irreversible_work_moves_on_only_if_nothing_was_applied() {
    let (result, sent) = once(TWICE, &["refuses", "429", "200"], Repeat::Never).await;
    assert_eq!((result.unwrap(), sent.len()), (200, 5));

    for unsure in ["resets", "hangs"] {
        let (result, sent) = once(TWICE, &["refuses", unsure, "200"], Repeat::Never).await;
        let error = result.unwrap_err();
        assert!(error.is_outcome_unknown());
        assert_eq!((error.attempts(), &sent[2..]), (3, &[unsure][..]));
    }
    let (result, sent) = once(TWICE, &["500", "200"], Repeat::Never).await;
    assert_eq!((result.unwrap(), sent), (500, vec!["500"]));
    let (result, sent) = once("repeat = 'never'", &["resets", "200"], Repeat::Safe).await;
    assert!(result.is_err() && sent == ["resets"]);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_request_is_not_offered_to_another_transport() {
    let (result, sent) = once("", &["404", "200"], Repeat::Safe).await;
    assert_eq!((result.unwrap(), sent), (404, vec!["404"]));
    let (result, _) = once("", &[], Repeat::Safe).await;
    assert_eq!(result.unwrap_err().failure().code(), "NoTransport");
}

#[tokio::test(start_paused = true)]
async fn the_error_accounts_for_every_transport_and_no_outer_layer_retries_it() {
    let (failover, sent) = over(&load(TWICE).1, &["resets", "refuses"]);
    let outer = RetryLayer::new(FnProtocol::new().repeat(|_| Repeat::Safe)).layer(failover);
    let error = outer.oneshot(Repeat::Safe).await.unwrap_err();
    assert_eq!((error.attempts(), error.effect()), (4, Effect::Unknown));
    assert_eq!(sent.lock().unwrap().len(), 4);
}

#[tokio::test(start_paused = true)]
async fn one_total_limit_covers_all_the_transports() {
    let started = Instant::now();
    let policy = "retry.enabled = false\ntimeout = { attempt = '2s', total = '3s' }";
    let (result, sent) = once(policy, &["hangs", "hangs", "200"], Repeat::Safe).await;
    assert_eq!(
        (result.unwrap_err().kind(), sent.len()),
        (ErrorKind::Timeout, 2)
    );
    assert_eq!(started.elapsed(), SECOND * 3);
}

#[tokio::test(start_paused = true)]
async fn with_no_named_breaker_a_dead_transport_is_skipped_and_its_node_stays_closed() {
    for (repeat, lost) in [(Repeat::Safe, 0), (Repeat::Never, 5)] {
        let (_, service) = load("breaker.on_open = 'refuse'");
        let (failover, sent) = over(&service, &["resets", "200"]);
        let mut failed = 0;
        for _ in 0..20 {
            failed += u32::from(failover.clone().oneshot(repeat).await.is_err());
        }
        let wasted = sent
            .lock()
            .unwrap()
            .iter()
            .filter(|name| **name == "resets")
            .count();
        assert_eq!((failed, wasted), (lost, 5));
        assert!(service.would_admit(node("a")).is_ok());
        assert!(
            service
                .would_admit(node("a").with_transport("resets"))
                .is_err()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_cross_transport_breaker_opens_when_all_are_down_and_closes_on_any() {
    let (_, service) = load(
        "breaker.enabled = false\nbreakers.link.kind = 'transport'\nbreakers.reach.kind = 'cross-transport'",
    );
    let (dead, sent) = over(&service, &["refuses", "resets"]);
    let first = dead.clone().oneshot(Repeat::Safe).await.unwrap_err();
    assert_eq!(
        first.downcast_ref::<io::Error>().unwrap().kind(),
        ConnectionReset
    );
    for _ in 0..2 {
        assert_eq!(state(&service, "reach"), BreakerState::Closed);
        dead.clone().oneshot(Repeat::Safe).await.unwrap_err();
    }
    let refusal = dead.oneshot(Repeat::Safe).await.unwrap_err();
    assert!(refusal.to_string().contains("`reach` for a"), "{refusal}");
    assert_eq!(sent.lock().unwrap().len(), 6);

    advance(SECOND * 120).await;
    over(&service, &["refuses", "200"])
        .0
        .oneshot(Repeat::Safe)
        .await
        .unwrap();
    assert_eq!(state(&service, "reach"), BreakerState::Closed);
}

#[tokio::test(start_paused = true)]
async fn the_closure_form_can_be_spawned_and_takes_its_errors_as_unknown() {
    for (repeat, succeeds) in [(Repeat::Safe, true), (Repeat::Never, false)] {
        let call = load("").1.call().repeat(repeat);
        let task = tokio::spawn(async move { call.failover(&["refuses", "200"], reply).await });
        assert_eq!(task.await.unwrap().is_ok(), succeeds);
    }
}

/// Requests that are nothing but their idempotency key.
#[derive(Clone)]
struct Keyed;

impl Protocol<String, u16> for Keyed {
    type Saved = String;

    fn save(&self, key: &mut String) -> String {
        key.clone()
    }
    fn restore(&self, saved: &String) -> Option<String> {
        Some(saved.clone())
    }
    fn key<'a>(&'a self, key: &'a String) -> Option<&'a str> {
        (!key.is_empty()).then_some(key)
    }
    fn stamp(&self, request: &mut String, stamp: Stamp<'_>) {
        if let Stamp::Key(key) = stamp {
            key.clone_into(request);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_transport_is_sent_the_same_idempotency_key() {
    let (_, service) = load(&format!("{TWICE}retry.upstream_honors_key = true"));
    let keys = Arc::new(Mutex::new(Vec::new()));
    let transports = ["resets", "200"].map(|name| {
        let keys = keys.clone();
        let send = move |key| {
            keys.lock().unwrap().push(key);
            reply(name)
        };
        (name, service_fn(send))
    });
    service
        .failover(Keyed, transports)
        .oneshot(String::new())
        .await
        .unwrap();
    let keys = keys.lock().unwrap();
    assert!(keys.len() == 3 && keys.iter().all(|key| !key.is_empty() && *key == keys[0]));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_http_body_reaches_the_second_transport_whole() {
    use http::{Request, Response};
    use http_body_util::{BodyExt, Channel};
    use tower_ballast::http::{Body, Http};

    let transports = ["500", "200"].map(|status| {
        let echo = move |request: Request<Body>| async move {
            let body = request.into_body().collect().await?.to_bytes();
            let response = Response::builder().status(status).body(Body::from(body));
            Ok::<_, tower_ballast::BoxError>(response?)
        };
        (status, Http::new().adapter().layer(service_fn(echo)))
    });
    let (mut sender, stream) = Channel::<_, io::Error>::new(2);
    for chunk in ["ro", "pe"] {
        sender
            .send_data(axum::body::Bytes::from(chunk))
            .await
            .unwrap();
    }
    drop(sender);

    let failover = load(TWICE).1.failover(Http::new(), transports);
    let request = Request::put("http://a/").body(Body::new(stream)).unwrap();
    let response = failover.oneshot(request).await.unwrap();
    assert_eq!(response.status(), 200);
    assert_eq!(response.collect().await.unwrap().to_bytes(), "rope");
}

#[tokio::test(start_paused = true)]
async fn a_server_says_that_retries_are_spent_only_if_its_whole_failover_gave_up() {
    use axum::{Router, body::Body, routing::get};

    for (second, marked) in [("200", false), ("404", false), ("resets", true)] {
        let handler = move || async move {
            let sent = over(&load(TWICE).1, &["resets", second])
                .0
                .call(Repeat::Safe);
            let _ = sent.await;
            http::StatusCode::INTERNAL_SERVER_ERROR
        };
        let app = Router::new()
            .route("/", get(handler))
            .layer(load("").1.http_server());
        let response = app
            .oneshot(http::Request::new(Body::empty()))
            .await
            .unwrap();
        assert_eq!(
            response.headers().contains_key("x-should-retry"),
            marked,
            "{second}"
        );
    }
}

/// What a first transport answers, to which method, and whether the second is then asked.
const FAILING_REPLIES: [(&str, u16, Option<&str>, bool); 7] = [
    ("GET", 503, None, true),
    ("GET", 500, None, true),
    ("GET", 404, None, false),
    ("POST", 503, None, false),
    ("POST", 503, Some("1"), true),
    ("POST", 503, Some("3600"), true),
    ("POST", 429, None, true),
];

#[tokio::test(start_paused = true)]
async fn a_failing_http_response_moves_on_unless_unsafe_work_may_have_happened() {
    use tower_ballast::http::{Body, Http};

    use crate::scripted::{reply, report, upstream};

    for (method, status, wait, moves_on) in FAILING_REPLIES {
        let request = || {
            let request = http::Request::builder().method(method).uri("http://a/");
            request.body(Body::empty()).unwrap()
        };
        let headers: Vec<_> = wait.iter().map(|wait| ("retry-after", *wait)).collect();
        let first = upstream(move |_| reply(status, &headers, "")).0;
        let (second, asked) = upstream(|_| reply(200, &[], ""));
        let transport = |name| if name == "first" { &first } else { &second }.clone();
        let names = ["first", "second"];

        let adapted = names.map(|name| (name, Http::new().adapter().layer(transport(name))));
        let service = load(TWICE).1.failover(Http::new(), adapted);
        let by_service = service.oneshot(request()).await.unwrap();

        let repeat = match method {
            "GET" => Repeat::Safe,
            _ => Repeat::Never,
        };
        let call = load(TWICE).1.call().repeat(repeat);
        let call = call.classifier(tower_ballast::http::classify);
        let by_closure = call.failover(&names, |name| transport(name).oneshot(request()));
        let by_closure = by_closure.await.unwrap();

        let expected = if moves_on { (200, 2) } else { (status, 0) };
        for response in [&by_service, &by_closure] {
            let got = (response.status().as_u16(), asked.count());
            assert_eq!(got, expected, "{method} {status} {wait:?}");
        }
        if (method, moves_on) == ("POST", false) {
            assert!(report(&by_service).is_outcome_unknown());
        }
    }
}
