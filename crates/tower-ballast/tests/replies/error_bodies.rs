use std::io::Read;
use std::time::Duration;

use flate2::Compression;
use flate2::read::{DeflateEncoder, GzEncoder, ZlibEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use tokio::time::Instant;
use tower_ballast::{Effect, Report};

use crate::script::{Upstream, reply, report, request, stream};

const QUOTA: &str =
    r#"{"error":{"message":"You exceeded your current quota","type":"insufficient_quota"}}"#;
const QUOTA_IN_BROTLI: &[u8] = b"\x1b\x52\x00\x60\x8d\xd3\x15\xf3\x23\x84\x75\x0f\x6a\x73\xa9\xca\xd5\x66\x12\x99\x9f\x65\x30\x61\x60\xea\xb0\xf4\x79\xc0\xc5\x9f\x52\x44\x9b\x51\x27\x1f\xec\x80\xad\x17\x8f\xbc\x94\xc1\x02\x0f\x78\x8f\xe9\x1f\xa9\x54\x0e\xe1\x97\xba\xd3\x2f\x89\x95\x06\xc8\xc1\x08\xf5";
pub(crate) const DEADLOCK: &str =
    r#"{"errors":[{"code":"Neo.TransientError.Transaction.DeadlockDetected"}]}"#;
pub(crate) const QUERY: &str = "POST /db/neo4j/query/v2";
const COMPLETE: &str = "POST /bucket/key?uploadId=7";

fn xml(code: &str) -> String {
    format!("<?xml version=\"1.0\"?>\n<Error><Code>{code}</Code><Message>No</Message></Error>")
}

/// The report of a call whose every attempt gets this reply, which must reach the caller unchanged.
pub(crate) async fn outcome(
    line: &str,
    status: u16,
    coding: &'static str,
    body: &[u8],
) -> Option<Report> {
    let sent = body.to_vec();
    let upstream = Upstream::new("", move |_, _| {
        reply(status, &[("content-encoding", coding)], sent.clone())
    });
    let (head, relayed) = upstream
        .send(request(line, &[]))
        .await
        .unwrap()
        .into_parts();
    assert_eq!(head.status, status);
    assert_eq!(head.headers["content-encoding"], coding);
    assert_eq!(relayed.bytes(usize::MAX).await.unwrap(), body);
    let report = head.extensions.get::<Report>().cloned();
    let attempts = report.as_ref().map_or(1, Report::attempts);
    assert_eq!(upstream.arrivals().len(), attempts as usize);
    report
}

/// The code, and the number of attempts out of five.
pub(crate) async fn judged(line: &str, status: u16, body: &str) -> String {
    let report = outcome(line, status, "identity", body.as_bytes()).await;
    report.map_or("success".into(), |report| {
        format!("{} x{}", report.failure().code(), report.attempts())
    })
}

fn read(mut encoder: impl Read) -> Vec<u8> {
    let mut encoded = Vec::new();
    encoder.read_to_end(&mut encoded).unwrap();
    encoded
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    read(GzEncoder::new(plain, Compression::fast()))
}

#[tokio::test(start_paused = true)]
async fn a_billing_429_is_sent_once_and_relayed_unchanged_in_any_coding() {
    let (plain, level) = (QUOTA.as_bytes(), Compression::fast());
    for (coding, body) in [
        ("identity", plain.to_vec()),
        ("identity", format!("\u{feff}\r\n{QUOTA}").into()),
        ("gzip", gzip(plain)),
        ("GZIP, gzip", gzip(&gzip(plain))),
        ("deflate", read(ZlibEncoder::new(plain, level))),
        ("deflate", read(DeflateEncoder::new(plain, level))),
        ("br", QUOTA_IN_BROTLI.to_vec()),
        ("zstd", compress_to_vec(plain, CompressionLevel::Fastest)),
    ] {
        let report = outcome("POST /v1/chat", 429, coding, &body).await.unwrap();
        let seen = (report.failure().code(), report.attempts());
        assert_eq!(seen, ("insufficient_quota", 1), "{coding}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_status_decides_when_the_body_cannot_be_decoded() {
    for coding in ["gzip", "deflate", "br", "zstd", "lzma", "gzip, gzip, gzip"] {
        let report = outcome("GET /", 429, coding, QUOTA.as_bytes()).await;
        assert_eq!(report.unwrap().failure().code(), "HTTP_429", "{coding}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_start_of_a_long_body_is_read() {
    let long = "x".repeat(200_000);
    let early = format!(r#"{{"error":{{"code":"insufficient_quota","message":"{long}"}}}}"#);
    let late = format!(r#"{{"error":{{"message":"{long}","code":"insufficient_quota"}}}}"#);
    for (body, code) in [(early, "insufficient_quota"), (late, "HTTP_429")] {
        let body = body.as_bytes();
        for (coding, body) in [("identity", body), ("gzip", &gzip(body))] {
            let report = outcome("GET /", 429, coding, body).await.unwrap();
            assert_eq!(report.failure().code(), code, "{coding}");
        }
    }
    let echo = format!(r#"{{"error":{{"message":"[json.exception.parse_error.101] {long}"}}}}"#);
    assert_eq!(judged("GET /", 500, &echo).await, "model_invalid_json x1");
}

#[tokio::test(start_paused = true)]
async fn storage_codes_outrank_the_status() {
    for (status, code, expected) in [
        (503, "SlowDown", "S3_SlowDown x5"),
        (503, "SlowDownWrite", "S3_SlowDownWrite x1"),
        (429, "TooManyRequests", "S3_TooManyRequests x5"),
        (503, "ErrTooManyRequest", "S3_ErrTooManyRequest x5"),
        (400, "RequestTimeout", "S3_RequestTimeout x5"),
        (500, "InternalError", "S3_InternalError x1"),
        (412, "PreconditionFailed", "S3_PreconditionFailed x1"),
    ] {
        assert_eq!(judged("POST /b/k", status, &xml(code)).await, expected);
    }
    for code in ["EC2Throttled", "LimitExceeded", "TransactionInProgress"] {
        let seen = judged("PUT /b/k", 400, &xml(&format!("{code}Exception"))).await;
        assert_eq!(seen, format!("S3_{code}Exception x5"));
    }
    let google = r#"{"error":{"code":403,"errors":[{"reason":"rateLimitExceeded"}]}}"#;
    assert_eq!(
        judged("POST /", 403, google).await,
        "GCS_rateLimitExceeded x5"
    );
    let aws = r#"{"__type":"com.amazon#ThrottlingException"}"#;
    assert_eq!(
        judged("POST /", 400, aws).await,
        "S3_ThrottlingException x5"
    );
}

#[tokio::test(start_paused = true)]
async fn an_error_under_200_is_a_failure_only_where_s3_sends_one() {
    let error = xml("InternalError");
    assert_eq!(judged(COMPLETE, 200, &error).await, "S3_InternalError x5");
    assert_eq!(
        judged(COMPLETE, 200, &xml("InvalidPart")).await,
        "S3_InvalidPart x1"
    );
    assert_eq!(
        judged(COMPLETE, 200, &xml("New")).await,
        "S3_UnlistedError x5"
    );
    assert_eq!(
        judged(COMPLETE, 200, "<?xml ?>\n  ").await,
        "S3_IncompleteReply x5"
    );
    for line in ["GET /b/k", "GET /b/k?uploadId=7", "PUT /b/k", "POST /b/k"] {
        assert_eq!(judged(line, 200, &error).await, "success", "{line}");
    }
    let partly = "<DeleteResult><Error><Code>AccessDenied</Code></Error></DeleteResult>";
    assert_eq!(judged("POST /b?delete", 200, partly).await, "success");
}

#[tokio::test(start_paused = true)]
async fn completing_an_upload_is_retried_under_any_status_that_s3_explains() {
    let error = xml("InternalError");
    assert_eq!(judged(COMPLETE, 500, &error).await, "S3_InternalError x5");
    assert_eq!(judged(COMPLETE, 500, "<html>").await, "HTTP_500 x1");
}

#[tokio::test(start_paused = true)]
async fn a_copy_that_fails_after_seconds_of_padding_is_retried() {
    let upstream = Upstream::new("", |n, _| {
        let end = [
            "<Error><Code>SlowDown</Code></Error>",
            "<CopyObjectResult/>",
        ][n];
        let pieces = vec![(0, Some("<?xml ?>")), (3, Some(" ")), (3, Some(end))];
        reply(200, &[], stream(pieces))
    });
    let copy = request("PUT /b/k", &[("x-amz-copy-source", "/b/old")]);
    let response = upstream.send(copy).await.unwrap();
    assert_eq!(report(&response).attempts(), 2);
    let body = response.into_body().bytes(99).await.unwrap();
    assert_eq!(body, "<?xml ?> <CopyObjectResult/>");
}

#[tokio::test(start_paused = true)]
async fn a_copy_whose_reply_is_only_padding_is_retried() {
    let upstream = Upstream::new("", |n, _| {
        let pieces = [
            vec![],
            vec![(3, Some(" \n"))],
            vec![(0, Some("<CopyObjectResult/>"))],
        ];
        reply(200, &[], stream(pieces[n].clone()))
    });
    let copy = request("PUT /b/k", &[("x-amz-copy-source", "/b/old")]);
    assert_eq!(report(&upstream.send(copy).await.unwrap()).attempts(), 3);
    assert_eq!(judged(COMPLETE, 200, "\n").await, "success");
}

#[tokio::test(start_paused = true)]
async fn a_put_that_races_another_writer_asks_again_and_a_multipart_upload_does_not() {
    for (line, attempts) in [("PUT /bucket/key", 5), (COMPLETE, 1)] {
        let verdict = judged(line, 409, &xml("ConditionalRequestConflict")).await;
        assert_eq!(
            verdict,
            format!("S3_ConditionalRequestConflict x{attempts}")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn ordinary_streams_are_not_held_back() {
    for (policy, line, kind) in [
        ("", "POST /v1/chat", "application/json"),
        ("", QUERY, "application/vnd.neo4j.jsonl"),
        ("", COMPLETE, "application/json"),
        ("http.buffer_limit = '1MiB'", "GET /", "text/event-stream"),
    ] {
        let upstream = Upstream::new(policy, move |_, _| {
            let pieces = vec![(0, Some("{")), (5, Some("}"))];
            reply(200, &[("content-type", kind)], stream(pieces))
        });
        let start = Instant::now();
        let response = upstream.send(request(line, &[])).await.unwrap();
        assert!(start.elapsed() < Duration::from_millis(10), "{line}");
        assert_eq!(response.into_body().bytes(9).await.unwrap(), "{}");
    }
}

#[tokio::test(start_paused = true)]
async fn model_servers_loading_and_overload_replies_are_refusals() {
    #[rustfmt::skip]
    let replies = [
        (503, r#"{"error":{"message":"Loading model","type":"unavailable_error","code":503}}"#, "model_loading"),
        (503, r#"{"error":{"code":503,"message":"no slot available"}}"#, "model_overloaded"),
        (429, r#"{"error":"Model is overloaded","error_type":"overloaded"}"#, "model_overloaded"),
        (503, r#"{"error":"'m' version 1 is not at ready state"}"#, "model_loading"),
        (404, r#"{"error":"Request for unknown model: 'm' has no available versions"}"#, "model_loading"),
        (503, r#"{"error":"Exceeds maximum queue size"}"#, "model_overloaded"),
        (503, r#"{"error":"server busy, please try again."}"#, "model_overloaded"),
        (529, r#"{"type":"error","error":{"type":"overloaded_error"}}"#, "model_overloaded"),
        (429, r#"{"error":{"code":"rate_limit_exceeded"}}"#, "HTTP_429"),
        (503, r#"{"error":"warmup_required"}"#, "warmup_required"),
        (503, "warmup_required\n", "warmup_required"),
    ];
    for (status, body, code) in replies {
        assert_eq!(judged("POST /", status, body).await, format!("{code} x5"));
    }
    let unknown_model = r#"{"error":"model 'm' not found"}"#;
    assert_eq!(judged("POST /", 404, unknown_model).await, "HTTP_404 x1");
}

#[tokio::test(start_paused = true)]
async fn a_rejection_that_quotes_tritons_words_is_no_warm_up() {
    for body in [
        r#"{"error":{"message":"The model `has no available versions` does not exist"}}"#,
        r#"{"error":"Request for unknown model: 'is not at ready state' is not found"}"#,
        r#"{"error":"package left-pad has no available versions"}"#,
        r#"{"detail":"model 7 is not at ready state"}"#,
    ] {
        for status in [400, 404] {
            let expected = format!("HTTP_{status} x1");
            assert_eq!(judged("POST /", status, body).await, expected, "{body}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_relayed_code_never_makes_a_request_look_unapplied() {
    let json = |code| format!(r#"{{"code":"{code}","error":{{"code":"{code}"}}}}"#);
    let mut replies = Vec::new();
    for status in [400, 409, 500, 502, 503] {
        for code in [
            "ConnectionRefusedError",
            "HTTP_429",
            "idempotency_key_in_use",
        ] {
            replies.extend([(status, json(code)), (status, xml(code))]);
        }
        replies.push((status, DEADLOCK.to_owned()));
    }
    for status in [500, 502, 504] {
        for code in ["SlowDown", "warmup_required", "insufficient_quota"] {
            replies.extend([(status, json(code)), (status, xml(code))]);
        }
    }
    for (status, body) in replies {
        let report = outcome("POST /pay", status, "identity", body.as_bytes()).await;
        let seen = report.map(|report| (report.effect(), report.attempts()));
        assert_eq!(seen, Some((Effect::Unknown, 1)), "{status} {body}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_cannot_make_up_codes() {
    assert_eq!(
        judged("POST /", 503, &xml("sLoWdOwN")).await,
        "S3_SlowDown x5"
    );
    assert_eq!(judged("POST /", 400, &xml("User1234")).await, "HTTP_400 x1");
    let made_up = r#"{"errors":[{"code":"Neo.TransientError.User.1234"}]}"#;
    assert_eq!(
        judged(QUERY, 400, made_up).await,
        "Neo.TransientError.Other x5"
    );
}

#[tokio::test(start_paused = true)]
async fn a_key_in_flight_is_waited_for_and_a_plain_409_is_not() {
    for (body, status) in [
        (r#"{"error":{"code":"idempotency_key_in_use"}}"#, 200),
        (r#"{"status":409,"code":"idempotency_key_in_use"}"#, 200),
        (r#"{"error":"conflict"}"#, 409),
    ] {
        let upstream = Upstream::new("", move |n, _| reply([409, 200][n], &[], body));
        let keyed = request("POST /pay", &[("idempotency-key", "k")]);
        assert_eq!(upstream.send(keyed).await.unwrap().status(), status);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_under_200_is_not_stored_as_the_result() {
    for code in ["InternalError", "AccessDenied"] {
        let policy = "retry.max_attempts = 1\nidempotency.scope = 'none'";
        let upstream = Upstream::new(policy, move |n, _| {
            reply(
                200,
                &[],
                [xml(code), "<CopyObjectResult/>".into()][n].clone(),
            )
        });
        let headers = [("x-amz-copy-source", "/b/old"), ("idempotency-key", "k")];
        for expected in [code, "CopyObjectResult", "CopyObjectResult"] {
            let response = upstream.send(request("PUT /b/k", &headers)).await.unwrap();
            let body = response.into_body().bytes(999).await.unwrap();
            assert!(
                str::from_utf8(&body).unwrap().contains(expected),
                "{body:?}"
            );
        }
        assert_eq!(upstream.arrivals().len(), 2);
    }
}
