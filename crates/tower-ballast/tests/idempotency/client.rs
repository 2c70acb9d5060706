use std::io;

use http::{Request, Response, request::Builder};
use http_body_util::{BodyExt, StreamBody};
use tower::{Layer, ServiceBuilder, ServiceExt};
use tower_ballast::http::{Body, Http, HttpClient};
use tower_ballast::idempotency::{MemoryStore, Scope};
use tower_ballast::{CircuitBreakerLayer, IdempotencyLayer, RetryLayer, TimeoutLayer};

use crate::backend::{self, Log, Upstream, Visit, reply};
use crate::{SECOND, memory, policies, post, states, summary};

/// An upstream that gives these answers in turn, and then 200.
pub(crate) fn upstream(script: &'static [&'static str]) -> (Upstream, Log<Visit>) {
    backend::upstream(move |number| {
        let body = format!("run {}", number + 1);
        let pieces = |pieces: Vec<io::Result<bytes::Bytes>>| {
            let frames = pieces
                .into_iter()
                .map(|piece| piece.map(http_body::Frame::data));
            let body = StreamBody::new(futures_util::stream::iter(frames));
            reply(200, &[], Body::new(body))
        };
        match script.get(number).copied().unwrap_or("200") {
            "refuse" => backend::refused(),
            "hang" => backend::hang(),
            "slow" => reply(200, &[], body).after(3 * SECOND),
            "cut" => pieces(vec![
                Ok("half".into()),
                Err(io::ErrorKind::UnexpectedEof.into()),
            ]),
            "32MiB" => pieces((0..128).map(|n| Ok(vec![n; 256 << 10].into())).collect()),
            "503 later" => reply(503, &[], body).retry_after(1),
            "500 quota" => reply(500, &[], r#"{"code":"insufficient_quota"}"#),
            status => reply(status.parse().unwrap(), &[], body),
        }
    })
}

fn client(
    policy: &str,
    script: &'static [&'static str],
) -> (HttpClient<Upstream>, Log<Visit>, MemoryStore) {
    let (store, (upstream, runs)) = (memory(), upstream(script));
    (
        policies(&store, policy)
            .service("pay")
            .unwrap()
            .http_client()
            .layer(upstream),
        runs,
        store,
    )
}

async fn respond(client: &HttpClient<Upstream>, request: Builder) -> Response<Body> {
    let result = client
        .clone()
        .oneshot(request.body(Body::empty()).unwrap())
        .await;
    result.unwrap_or_else(|error| error.to_response())
}

async fn send(client: &HttpClient<Upstream>, request: Builder) -> String {
    summary(respond(client, request).await).await
}

#[tokio::test(start_paused = true)]
async fn a_repeat_runs_only_if_nothing_was_applied() {
    for (first, repeat) in [
        (&["401"], "200 run 2"),
        (&["429"], "200 run 2"),
        (&["503 later"], "200 run 2"),
        (&["refuse"], "200 run 2"),
        (&["500"], "409 OutcomeUnknown"),
        (&["503"], "409 OutcomeUnknown"),
        (&["hang"], "409 OutcomeUnknown"),
        (&["307"], "200 run 2"),
        (&["308"], "200 run 2"),
        (&["415"], "200 run 2"),
        (&["421"], "200 run 2"),
        (&["428"], "200 run 2"),
        (&["408"], "409 OutcomeUnknown"),
        (&["424"], "409 OutcomeUnknown"),
        (&["499"], "409 OutcomeUnknown"),
        (&["500 quota"], "409 OutcomeUnknown"),
        (&["303"], "303 replayed run 1"),
        (&["402"], "402 replayed run 1"),
        (&["201"], "201 replayed run 1"),
    ] {
        for policy in ["[retry]\nmax_attempts = 1", "[retry]\nenabled = false"] {
            let (client, ..) = client(policy, first);
            send(&client, post("k")).await;
            assert_eq!(send(&client, post("k")).await, repeat, "after {first:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_call_can_follow_a_307_to_another_path() {
    let (client, ..) = client("", &["307"]);
    assert_eq!(send(&client, post("k")).await, "307 run 1");
    assert_eq!(send(&client, post("k").uri("/v2/pay")).await, "200 run 2");
}

#[tokio::test(start_paused = true)]
async fn one_claim_covers_all_attempts() {
    let (client, ..) = client("", &["refuse", "429"]);
    assert_eq!(send(&client, post("k")).await, "200 run 3");
    assert_eq!(send(&client, post("k")).await, "200 replayed run 3");
}

#[tokio::test(start_paused = true)]
async fn a_refusal_after_a_timeout_neither_frees_the_key_nor_becomes_its_result() {
    let honored = "[retry]\nupstream_honors_key = true\nmax_attempts = 2\n";
    for (more, script) in [
        ("", &["hang", "429"]),
        ("", &["hang", "401"]),
        ("", &["hang", "307"]),
        (
            "[breaker]\non_open = 'refuse'\nfailure_threshold = 1",
            &["hang", "200"],
        ),
    ] {
        let (client, _, store) = client(&format!("{honored}{more}"), script);
        let response = respond(&client, post("k")).await;
        assert!(!response.status().is_success());
        assert_eq!(states(&store).await, "unknown", "{script:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_timeout_followed_by_a_429_does_not_charge_twice() {
    let (client, runs, _) = client("", &["hang", "429"]);
    assert!(send(&client, post("k")).await.starts_with("504"));
    for _ in 0..2 {
        assert_eq!(send(&client, post("k")).await, "409 OutcomeUnknown");
    }
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_cut_reply_fails_visibly_and_is_not_stored() {
    for (method, repeat) in [("POST", "409 OutcomeUnknown"), ("PUT", "200 run 2")] {
        let (client, ..) = client("", &["cut"]);
        respond(&client, post("k").method(method))
            .await
            .into_body()
            .collect()
            .await
            .unwrap_err();
        assert_eq!(send(&client, post("k").method(method)).await, repeat);
    }
}

#[tokio::test(start_paused = true)]
async fn a_result_too_large_to_store_arrives_whole_and_blocks_a_second_run() {
    let (client, runs, _) = client("", &["32MiB"]);
    let body = respond(&client, post("k"))
        .await
        .into_body()
        .bytes(usize::MAX)
        .await
        .unwrap();
    assert_eq!(body.len(), 32 << 20);
    assert!(
        body.chunks(256 << 10)
            .zip(0..)
            .all(|(piece, n)| piece == vec![n; 256 << 10])
    );
    assert_eq!(send(&client, post("k")).await, "410 ResultTooLarge");
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn below_retry_timeout_and_breaker_a_retry_finds_the_first_attempts_result() {
    let (http, (upstream, runs)) = (Http::new(), upstream(&["slow"]));
    let client = ServiceBuilder::new()
        .layer(RetryLayer::new(http.clone()).upstream_honors_key(true))
        .layer(TimeoutLayer::new(SECOND).propagate(http.clone()))
        .layer(
            CircuitBreakerLayer::new(http.clone())
                .failure_threshold(2)
                .recovery_timeout(std::time::Duration::from_secs(300)),
        )
        .layer(IdempotencyLayer::new(
            "pay",
            Scope::None,
            memory(),
            http.clone(),
            http.client_codec(),
        ))
        .layer(http.adapter())
        .service(upstream);
    let response = client
        .oneshot(Request::post("/pay").body(Body::empty()).unwrap())
        .await
        .unwrap();
    assert_eq!(summary(response).await, "200 replayed run 1");
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_credential_is_never_a_scope() {
    for header in ["Authorization", "cookie", "X-Api-Key"] {
        let policy = format!("idempotency.scope = 'header:{header}'");
        tower_ballast::Policies::parse("pay", &policy).unwrap_err();

        let (http, store, (upstream, runs)) = (Http::new(), memory(), upstream(&[]));
        let scope = Scope::Header(header.into());
        let keys = IdempotencyLayer::new(
            "pay",
            scope,
            store.clone(),
            http.clone(),
            http.client_codec(),
        );
        let request = post("k")
            .header(header, "secret")
            .body(Body::empty())
            .unwrap();
        let error = keys.layer(upstream).oneshot(request).await.unwrap_err();
        assert_eq!(error.kind(), tower_ballast::ErrorKind::Setup);
        assert_eq!((runs.count(), states(&store).await.as_str()), (0, ""));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_with_its_own_earlier_attempt_does_not_become_the_result() {
    let (honored, ..) = client(
        "[retry]\nupstream_honors_key = true\nmax_attempts = 2",
        &["hang", "409"],
    );
    for answer in ["409 run 2", "200 run 3", "200 replayed run 3"] {
        assert_eq!(send(&honored, post("k")).await, answer);
    }
    let (sent_once, ..) = client("", &["409"]);
    for answer in ["409 run 1", "409 replayed run 1"] {
        assert_eq!(send(&sent_once, post("k")).await, answer);
    }
}
