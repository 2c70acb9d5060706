//! Quotas in tokens, pacing by a provider's headers, and fleets.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use http_body_util::BodyExt;
use serde_json::json;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::quota::Cost;
use tower_ballast::{BoxError, Context, FnProtocol, LimitLayer, Policies};

use crate::script::{Reply, Upstream, reply, request, service, stream};

const TOKENS: &str = "preset = 'model'\nlimit.max_tokens = '60000/min'\n";

pub(crate) fn post(path: &str, body: impl Into<Body>) -> Request<Body> {
    request(&format!("POST {path}"), &[]).map(|_| body.into())
}

pub(crate) fn chat(model: &str, max_tokens: u64) -> Request<Body> {
    let body = json!({ "model": model, "max_tokens": max_tokens });
    post("/v1/chat/completions", body.to_string())
}

async fn finish(upstream: &Upstream, request: Request<Body>) -> u16 {
    let (head, body) = upstream.send(request).await.unwrap().into_parts();
    body.collect().await.unwrap();
    head.status.as_u16()
}

/// To the nearest second.
fn seconds(upstream: &Upstream) -> Vec<u64> {
    let arrivals = upstream.arrivals().into_iter();
    arrivals.map(|at| at.as_secs_f64().round() as u64).collect()
}

/// How long a call of 10,000 tokens waits after `first`, at 1,000 tokens a second.
async fn wait_after(
    first: Request<Body>,
    answer: impl Fn() -> Reply + Send + Sync + 'static,
) -> u64 {
    let upstream = Upstream::new(TOKENS, move |_, _| answer());
    finish(&upstream, first).await;
    finish(&upstream, chat("m", 10_000)).await;
    seconds(&upstream)[1]
}

#[tokio::test(start_paused = true)]
async fn calls_go_in_their_order_as_the_tokens_come_so_a_large_one_is_not_starved() {
    let upstream = Upstream::new(TOKENS, |_, _| reply(200, &[], ""));
    let sizes = [1_000, 1_000, 20_000, 1_000, 1_000];
    join_all(sizes.map(|size| finish(&upstream, chat("m", size)))).await;
    assert_eq!(seconds(&upstream), [0, 1, 21, 22, 23]);
}

#[tokio::test(start_paused = true)]
async fn the_estimate_is_corrected_from_each_apis_usage() {
    const EVENTS: &[(&str, &str)] = &[("content-type", "text/event-stream")];
    let long = "data: {\"text\":\"\\\"prompt_tokens\\\": 9\"}\n\n"
        .repeat(9_000)
        .leak();
    #[rustfmt::skip]
    let replies: [(&[&str], u64); 8] = [
        (&["{}"], 10),
        (&[r#"{"usage":{"prompt_tokens":1000,"completion_tokens": 3000}}"#], 4),
        (&[r#"{"usage":{"prompt_tokens":1000,"completion_tokens":15000}}"#], 16),
        (&[r#"{"usageMetadata":{"promptTokenCount":1000,"candidatesTokenCount":1000,"thoughtsTokenCount":1000}}"#], 3),
        (&[r#"{"prompt_eval_count":1000,"eval_count":1000}"#], 2),
        (&[r#"{"timings":{"cache_n":1000,"prompt_n":1000,"predicted_n":1000}}"#], 3),
        (&[long, "data: {\"usage\":{\"prompt_tok", "ens\":1000,\"completion_tokens\":20", "00}}\n\n"], 3),
        (&["data: {\"usage\":{\"input_tokens\":4000,\"output_tokens\":1}}\n\n", long, "data: {\"usage\":{\"output_tokens\":1000}}\n\n"], 5),
    ];
    for (pieces, waited) in replies {
        let pieces = Vec::from_iter(pieces.iter().map(|piece| (0, Some(*piece))));
        let headers = if pieces.len() > 1 { EVENTS } else { &[] };
        let answer = move || reply(200, headers, stream(pieces.clone()));
        assert_eq!(wait_after(chat("m", 10_000), answer).await, waited);
    }
}

#[tokio::test(start_paused = true)]
async fn usage_is_found_in_a_compressed_reply() {
    use std::io::Write;
    let gzipped = || {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        encoder
            .write_all(br#"{"usage":{"prompt_tokens":1000,"completion_tokens":2000}}"#)
            .unwrap();
        reply(
            200,
            &[("content-encoding", "gzip")],
            encoder.finish().unwrap(),
        )
    };
    assert_eq!(wait_after(chat("m", 10_000), gzipped).await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_rejected_call_gets_its_tokens_back_and_an_abandoned_stream_does_not() {
    assert_eq!(
        wait_after(chat("m", 10_000), || reply(400, &[], "")).await,
        0
    );

    let start = "data: {\"usage\":{\"input_tokens\":0,\"output_tokens\":1}}\n\n";
    let upstream = Upstream::new(TOKENS, move |_, _| {
        reply(200, &[], stream(vec![(0, Some(start)), (20, Some("more"))]))
    });
    for _ in 0..2 {
        let mut response = upstream.send(chat("m", 10_000)).await.unwrap();
        response.body_mut().frame().await.unwrap().unwrap();
    }
    assert_eq!(seconds(&upstream), [0, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_call_above_the_whole_quota_fails_at_once_and_says_why() {
    let upstream = Upstream::new(TOKENS, |_, _| reply(200, &[], ""));
    let error = upstream.send(chat("m", 60_001)).await.unwrap_err();
    assert_eq!(error.failure().code(), "CostAboveQuota");
    assert!(error.to_string().contains("costs 60001 tokens"), "{error}");
    assert_eq!(error.to_response().status(), 413);
    assert_eq!(upstream.arrivals(), []);

    // Nothing is refused for a guess.
    let small = Upstream::new("limit.max_tokens = '10/s'", |_, _| reply(200, &[], ""));
    for body in ["{}", "not JSON"] {
        assert_eq!(finish(&small, post("/v1/completions", body)).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_that_cannot_be_read_goes_unchanged_at_a_thousand_tokens() {
    let policy = format!("{TOKENS}http.replay_limit = '40B'\n");
    let too_long = [
        r#"{"max_tokens":50000,"prompt":"#,
        r#""more than forty bytes""#,
        "}",
    ];
    let slow = vec![(0, Some("{\"max_tokens\":")), (5, Some("50000}"))];
    let bodies = [
        vec![(0, Some("--form")), (0, Some("data"))],
        vec![(0, Some("{\"max_tokens\":50000"))],
        too_long.map(|piece| (0, Some(piece))).to_vec(),
        slow,
    ];
    for pieces in bodies {
        let echo = service_fn(
            async |request: Request<Body>| -> Result<Response<Body>, BoxError> {
                Ok(Response::new(request.into_body().bytes(999).await?.into()))
            },
        );
        let client = service(&policy).http_client().layer(echo);
        let sent: String = pieces.iter().filter_map(|(_, piece)| *piece).collect();
        let call = client
            .clone()
            .oneshot(post("/v1/completions", stream(pieces)));
        let got = call.await.unwrap().into_body().bytes(999).await.unwrap();
        assert_eq!(got, sent);

        // Two more show what each costs.
        client
            .clone()
            .oneshot(post("/v1/completions", sent.clone() + "!"))
            .await
            .unwrap();
        let began = Instant::now();
        client
            .oneshot(post("/v1/completions", sent + "!"))
            .await
            .unwrap();
        assert!((700..=1_001).contains(&began.elapsed().as_millis()));
    }
}

#[tokio::test(start_paused = true)]
async fn any_caller_can_state_a_cost() {
    let cost = Cost::tokens(5_000);
    let done = || async { std::io::Result::Ok(()) };
    let (api, upstream) = (
        service(TOKENS),
        Upstream::new(TOKENS, |_, _| reply(200, &[], "")),
    );
    let protocol = FnProtocol::new().cost(move |(): &()| cost);
    let by_hand = LimitLayer::new(protocol).max_tokens(60_000, Duration::from_secs(60));
    for form in ["extension", "closure", "protocol"] {
        let began = Instant::now();
        for _ in 0..3 {
            match form {
                "extension" => {
                    let mut request = request("GET /rows", &[]);
                    request.extensions_mut().insert(cost);
                    finish(&upstream, request).await;
                }
                "closure" => api.call().cost(cost).run(done).await.unwrap(),
                _ => by_hand
                    .layer(service_fn(move |()| done()))
                    .oneshot(())
                    .await
                    .unwrap(),
            }
        }
        assert_eq!(began.elapsed().as_secs(), 9, "{form}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_starts_together_and_the_rest_keep_the_rate() {
    let upstream = Upstream::new("limit = { max_rate = 1, burst = 3 }", |_, _| {
        reply(200, &[], "")
    });
    join_all((0..5).map(|_| finish(&upstream, request("GET /", &[])))).await;
    assert_eq!(seconds(&upstream), [0, 0, 0, 1, 2]);
}

fn spent_for(reset: &'static str) -> Upstream {
    Upstream::new("preset = 'model'", move |_, _| {
        let headers = [
            ("x-ratelimit-limit", "1"),
            ("x-ratelimit-remaining", "0"),
            ("x-ratelimit-reset", reset),
        ];
        reply(200, &headers, "")
    })
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_holds_back_only_its_own_credential_model_and_route() {
    let upstream = spent_for("20");
    let by = |key: &'static str, mut request: Request<Body>| {
        request
            .headers_mut()
            .insert("authorization", key.parse().unwrap());
        request
    };
    for request in [
        by("ann", chat("large", 1)),
        by("bob", chat("large", 1)),
        by("ann", chat("small", 1)),
        by("ann", request("GET /items/1", &[])),
    ] {
        finish(&upstream, request).await;
    }
    finish(&upstream, by("ann", request("GET /search", &[]))).await;
    let held = [
        by("ann", chat("large", 1)),
        by("ann", request("GET /items/2", &[])),
    ];
    join_all(held.map(|request| finish(&upstream, request))).await;
    assert_eq!(seconds(&upstream), [0, 0, 0, 0, 0, 20, 20]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_wait_for_the_reset_is_sent_at_once() {
    for (reset, timeout) in [("3000", 5_000), ("20", 5), ("3", 5)] {
        let upstream = spent_for(reset);
        for _ in 0..2 {
            let context = Context::current().with_timeout(Duration::from_secs(timeout));
            assert_eq!(context.scope(finish(&upstream, chat("m", 1))).await, 200);
        }
        assert_eq!(seconds(&upstream), [0, 0]);
    }
}

#[tokio::test(start_paused = true)]
async fn processes_on_one_store_keep_one_rate_and_take_over_an_idle_ones_share() {
    let (store, began) = (MemoryStore::new(1, 1), Instant::now());
    let sent = Arc::<Mutex<Vec<u64>>>::default();
    let process = async |until: u64| {
        let policies = Policies::parse("api", "limit = { max_rate = 30, shared = true }").unwrap();
        let api = policies.with_store(store.clone()).service("api").unwrap();
        while began.elapsed().as_secs() < until {
            let send = || async {
                sent.lock().unwrap().push(began.elapsed().as_secs());
                sleep(Duration::from_millis(5)).await;
                std::io::Result::Ok(())
            };
            api.call().run(send).await.unwrap();
        }
    };
    join_all([20, 20, 40].map(process)).await;
    for window in [5..15, 10..20, 25..35] {
        let count = sent
            .lock()
            .unwrap()
            .iter()
            .filter(|at| window.contains(*at))
            .count();
        assert!((270..=330).contains(&count), "{count} in {window:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_quota_is_listed_among_the_limits() {
    let api = service("limit = { max_rate = 5, max_concurrency = 2, burst = 3 }");
    let during = || async { std::io::Result::Ok(api.limits()) };
    let [limit] = api.call().run(during).await.unwrap().try_into().unwrap();
    assert_eq!(
        (limit.in_flight(), limit.concurrency(), limit.rate()),
        (1, Some(2), Some(5.0))
    );
}

#[test]
fn a_shared_limit_needs_a_store() {
    let policies = Policies::parse("api", "limit = { max_rate = 30, shared = true }").unwrap();
    let error = policies.service("api").unwrap_err().to_string();
    assert!(error.contains("`limit.shared`, and no store"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn a_throttled_tenant_does_not_spend_the_tokens_of_the_others() {
    let from = |token: &str| {
        let mut request = chat("m", 10_000);
        request
            .headers_mut()
            .insert("authorization", token.parse().unwrap());
        request
    };
    for (others, last_arrival) in [("Bearer b", 10), ("Bearer a", 20)] {
        let (policy, sent) = (format!("{TOKENS}retry.max_attempts = 1"), Mutex::new(0));
        let upstream = Upstream::new(&policy, move |_, _| {
            let mut sent = sent.lock().unwrap();
            *sent += 1;
            reply(if *sent == 2 { 429 } else { 200 }, &[], "")
        });
        join_all([others, "Bearer a", others].map(|token| finish(&upstream, from(token)))).await;
        assert_eq!(seconds(&upstream), [0, 10, last_arrival]);
    }
}
