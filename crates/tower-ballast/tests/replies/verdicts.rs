//! What a reply proves, how long it asks to wait, and who retries it.

use http::Response;
use tower_ballast::Effect::{NotApplied, Unknown};
use tower_ballast::http::Body;

use crate::backend;
use crate::script::{Upstream, reply, report, request};

type Headers = &'static [(&'static str, &'static str)];

const LATER: Headers = &[("retry-after", "1")];
const EVENTS: Headers = &[("content-type", "text/event-stream; charset=utf-8")];
/// Learning spaces and withholds retries, whatever a reply proves.
const UNPACED: &str = "limit.learn = false";
const HONORED: &str = "retry.upstream_honors_key = true";
const BUSY: &str = "event: error\r\ndata: {\"error\":{\"type\":\"overloaded_error\"}}\r\n\r\n";

/// The end of a call whose every attempt gets this reply.
async fn always(line: &str, status: u16, headers: Headers, body: &str) -> Response<Body> {
    let body = body.to_owned();
    let upstream = Upstream::new(UNPACED, move |_, _| reply(status, headers, body.clone()));
    upstream.send(request(line, &[])).await.unwrap()
}

fn xml(code: &str) -> String {
    format!("<?xml version=\"1.0\"?><Error><Code>{code}</Code></Error>")
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_proves_nothing_leaves_a_post_unknown_and_a_get_is_retried() {
    let spent: Headers = &[("ratelimit", "\"day\";r=0;t=1")];
    let mut replies = vec![
        (408, &[][..], String::new()),
        (408, LATER, String::new()),
        (503, spent, String::new()),
        (429, &[], r#"{"code":"resource_exhausted"}"#.into()),
        (429, &[], r#"{"code":8,"message":"too large"}"#.into()),
        (400, &[], r#"{"__type":"RequestTimeoutException"}"#.into()),
    ];
    for code in [
        "InternalError",
        "SlowDownWrite",
        "SlowDownRead",
        "RequestTimeout",
        "XMinioNew",
    ] {
        replies.push((503, LATER, xml(code)));
    }
    replies.extend((520..=524).map(|status| (status, &[][..], String::new())));
    for (status, headers, body) in replies {
        let post = always("POST /", status, headers, &body).await;
        let seen = (report(&post).attempts(), report(&post).is_outcome_unknown());
        assert_eq!(seen, (1, true), "{status} {body}");
        let get = always("GET /", status, headers, &body).await;
        assert_eq!(report(&get).attempts(), 5, "{status} {body}");
    }
}

#[tokio::test(start_paused = true)]
async fn neo4j_faults_that_can_follow_a_commit_are_unknown() {
    for code in [
        "Network.CommunicationError",
        "Cluster.ReplicationFailure",
        "General.OutOfMemoryError",
    ] {
        let body = format!(r#"{{"errors":[{{"code":"Neo.TransientError.{code}"}}]}}"#);
        let response = always("POST /db/neo4j/query/v2", 400, &[], &body).await;
        assert_eq!(
            (report(&response).attempts(), report(&response).effect()),
            (1, Unknown)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_says_when_to_come_back_is_temporary() {
    let spent: Headers = &[("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1")];
    let unspent: Headers = &[("x-ratelimit-remaining", "9"), ("x-ratelimit-reset", "1")];
    for (status, headers, body, expected) in [
        (403, LATER, String::new(), (5, NotApplied)),
        (403, spent, String::new(), (5, NotApplied)),
        (413, LATER, String::new(), (5, NotApplied)),
        (503, LATER, xml("SlowDown"), (5, NotApplied)),
        (403, unspent, String::new(), (1, NotApplied)),
        (403, LATER, xml("AccessDenied"), (1, NotApplied)),
        (413, spent, String::new(), (1, Unknown)),
        (404, LATER, String::new(), (1, Unknown)),
    ] {
        let response = always("POST /", status, headers, &body).await;
        let seen = (report(&response).attempts(), report(&response).effect());
        assert_eq!(seen, expected, "{status} {headers:?} {body}");
    }
}

#[test]
fn a_503_from_a_hop_of_ours_is_a_fault_only_if_its_backend_has_one() {
    use tower_ballast::Category::{Server, Throttled, Warmup};

    for (code, category) in [
        ("QueueFull", Throttled),
        ("LocalShortage", Throttled),
        ("NodePaused", Throttled),
        ("NodeStarting", Warmup),
        ("BreakerOpen", Server),
    ] {
        let refusal = Response::builder().status(503).header("ballast-code", code);
        let failure = tower_ballast::http::classify(Ok(&refusal.body(()).unwrap()));
        assert_eq!(failure.unwrap().category(), category, "{code}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_obeyed_wherever_it_is_written() {
    const NOW: (&str, &str) = ("date", "Tue, 14 Nov 2023 22:13:20 GMT");
    let info = r#"{"error":{"code":429,"status":"RESOURCE_EXHAUSTED","details":[{"@type":"x"},
        {"@type":"type.googleapis.com/google.rpc.RetryInfo","retryDelay":"7.5s"}]}}"#;
    let listed = format!("[{info}]");
    #[rustfmt::skip]
    let replies: [(Headers, &str, u64); 12] = [
        (&[], info, 7_500),
        (&[], &listed, 7_500),
        (LATER, info, 7_500),
        (&[("retry-after", "9")], info, 9_000),
        (&[("ratelimit", r#""day";r=5;t=99, "hour";t=8; r=0, "burst";r=0;t=2"#)], "", 8_000),
        (&[("ratelimit", r#""burst";r=0;t=8"#), ("retry-after", "2")], "", 2_000),
        (&[("ratelimit", r#""burst";r=1;t=8"#)], "", 0),
        (&[("ratelimit", r#""burst";r=0;t=-8"#)], "", 0),
        (&[("ratelimit-remaining", "0"), ("ratelimit-reset", "4")], "", 4_000),
        (&[NOW, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1700000030")], "", 30_000),
        (&[NOW, ("x-rate-limit-remaining", "0"), ("x-rate-limit-reset", "1700000030000")], "", 30_000),
        (&[NOW, ("x-ratelimit-remaining", "0"), ("x-ratelimit-reset", "1600000000")], "", 0),
    ];
    for (headers, body, least) in replies {
        let sent = body.to_owned();
        let upstream = Upstream::new(UNPACED, move |n, _| {
            reply([429, 200][n], headers, sent.clone())
        });
        upstream.send(request("POST /", &[])).await.unwrap();
        let waited = upstream.arrivals()[1].as_millis() as u64;
        assert!(
            (least..least + 510).contains(&waited),
            "{headers:?} {body}: {waited}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_409_to_a_resent_key_is_asked_again_only_where_keys_are_honored() {
    for (policy, status) in [(HONORED, 201), ("repeat = 'safe'", 409)] {
        let upstream = Upstream::new(policy, |n, _| reply([502, 409, 409, 201][n], &[], "wait"));
        let keyed = request("POST /pay", &[("idempotency-key", "k")]);
        assert_eq!(upstream.send(keyed).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn a_generated_key_is_quoted_on_request_and_the_callers_own_never() {
    let key = async |policy: &str, headers| {
        let upstream = Upstream::by_request(policy, |request| {
            reply(
                200,
                &[],
                request.headers["idempotency-key"].as_bytes().to_vec(),
            )
        });
        let response = upstream.send(request("POST /", headers)).await.unwrap();
        response.into_body().bytes(99).await.unwrap()
    };
    let is_bare = |key: &[u8]| key.len() == 32 && key.iter().all(u8::is_ascii_hexdigit);
    let quoting = format!("{HONORED}\nretry.quote_key = true");
    assert!(is_bare(&key(HONORED, &[]).await));
    assert!(matches!(&key(&quoting, &[]).await[..], [b'"', inner @ .., b'"'] if is_bare(inner)));
    assert_eq!(key(&quoting, &[("idempotency-key", "mine")]).await, "mine");
}

#[tokio::test(start_paused = true)]
async fn a_permanent_failure_under_a_status_that_sdks_retry_says_so() {
    for (status, body, marked) in [
        (429, r#"{"error":{"code":"insufficient_quota"}}"#, true),
        (501, "", true),
        (404, "", false),
        (409, "", false),
    ] {
        let response = always("POST /", status, &[], body).await;
        let advice = response.headers().get("x-should-retry");
        assert_eq!(
            advice.is_some_and(|advice| advice == "false"),
            marked,
            "{status}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_numbered_retry_is_sent_once_however_it_fails() {
    for (name, first, second) in [
        (
            "amz-sdk-request",
            "attempt=1; max=5",
            "ttl=20261228T000000Z; attempt=2; max=5",
        ),
        (
            "x-goog-api-client",
            "gl-go/2 gccl-attempt-count/1",
            "gl-go/2 gccl-attempt-count/2",
        ),
        ("x-stainless-retry-count", "0", "1"),
        ("x-envoy-attempt-count", "1", "2"),
        ("grpc-previous-rpc-attempts", "none", "1"),
    ] {
        for fault in ["503", "reset", "hang"] {
            for (number, attempts) in [(first, 5), (second, 1)] {
                let upstream = Upstream::new(UNPACED, move |_, _| match fault {
                    "503" => reply(503, &[], ""),
                    "hang" => backend::hang(),
                    _ => backend::fault(std::io::ErrorKind::ConnectionReset),
                });
                let _ = upstream.send(request("GET /", &[(name, number)])).await;
                assert_eq!(
                    upstream.arrivals().len(),
                    attempts,
                    "{name}: {number}, {fault}"
                );
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_opens_with_a_refusal_is_not_a_keys_result() {
    let upstream = Upstream::new("idempotency.scope = 'none'", |_, _| {
        reply(200, EVENTS, BUSY)
    });
    let keyed = || request("POST /v1/messages", &[("idempotency-key", "k")]);
    assert!(report(&upstream.send(keyed()).await.unwrap()).is_outcome_unknown());
    assert!(
        upstream
            .send(keyed())
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    assert_eq!(upstream.arrivals().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_model_preset_repeats_inference_and_no_other_post() {
    let inference = "/v1/chat/completions /openai/deployments/a/embeddings?api-version=1 /v1/messages
        /messages /v1beta/models/flash:streamGenerateContent /api/chat /v2/models/a/versions/1/infer";
    let other =
        "/v1/fine_tuning/jobs /v1/batches /v1/messages/batches /v1/threads/t/messages /api/pull
        /v1/responses/r/cancel /v1beta/models/veo:predictLongRunning /v1/files?then=/completions /";
    for (paths, attempts) in [(inference, 5), (other, 1)] {
        for path in paths.split_whitespace() {
            let upstream = Upstream::new("preset = 'model'", |_, _| reply(500, &[], Body::empty()));
            let line = format!("POST {path}");
            upstream.send(request(&line, &[])).await.unwrap();
            assert_eq!(upstream.arrivals().len(), attempts, "{path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_model_preset_repeats_no_response_that_starts_a_job_or_joins_a_conversation() {
    for (body, attempts) in [
        (
            r#"{"input":"hi","background":false,"conversation":null}"#,
            5,
        ),
        (r#"{"input":"hi","background":true}"#, 1),
        (r#"{"input":"hi","conversation":"conv_1"}"#, 1),
    ] {
        let upstream = Upstream::new("preset = 'model'", |_, _| reply(500, &[], Body::empty()));
        let request = request("POST /v1/responses", &[]).map(|_| Body::from(body));
        upstream.send(request).await.unwrap();
        assert_eq!(upstream.arrivals().len(), attempts, "{body}");
    }
}
