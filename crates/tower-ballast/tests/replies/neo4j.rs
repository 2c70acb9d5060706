//! Neo4j's errors, which come under any status and after any number of rows.

use std::io::Write;

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use http_body_util::StreamBody;
use tower_ballast::http::Body;
use tower_ballast::{BoxError, ErrorKind};

use crate::error_bodies::{DEADLOCK, QUERY, judged, outcome};
use crate::script::{Upstream, reply, report, request};

const UNAVAILABLE: &str = r#"[{"code":"Neo.TransientError.General.DatabaseUnavailable"}]"#;

#[tokio::test(start_paused = true)]
async fn neo4j_errors_count_under_any_status() {
    for status in [200, 202, 400, 500] {
        let expected = "Neo.TransientError.Transaction.DeadlockDetected x5";
        assert_eq!(judged(QUERY, status, DEADLOCK).await, expected);
    }
    for (code, attempts) in [
        ("Neo.TransientError.Transaction.Terminated", 1),
        ("Neo.ClientError.Cluster.NotALeader", 5),
        ("Neo.ClientError.Statement.SyntaxError", 1),
    ] {
        let body = format!(r#"{{"data":{{"values":[[1]]}},"errors":[{{"code":"{code}"}}]}}"#);
        assert_eq!(
            judged(QUERY, 202, &body).await,
            format!("{code} x{attempts}")
        );
    }
    let as_data = format!(r#"{{"data":{{"values":[[{DEADLOCK}]]}},"errors":[]}}"#);
    assert_eq!(judged(QUERY, 202, &as_data).await, "success");
    assert_eq!(judged("POST /logs", 200, DEADLOCK).await, "success");
    let in_transaction = judged("POST /db/neo4j/query/v2/tx/a1", 400, DEADLOCK).await;
    assert!(in_transaction.ends_with("DeadlockDetected x1"));
}

#[tokio::test(start_paused = true)]
async fn a_neo4j_error_does_not_undo_a_statement_that_commits_in_batches() {
    use tower_ballast::Effect::{NotApplied, Unknown};

    for (body, expected) in [
        (
            r#"{"statement":"CREATE (:A)","parameters":{"a":"call in transactions"}}"#,
            (5, NotApplied),
        ),
        (
            r#"{"statement":"CALL { CREATE (:A) } IN TRANSACTIONS"}"#,
            (1, Unknown),
        ),
        (
            r#"{"statements":[{"statement":"call {}\nin 2 concurrent\ntransactions"}]}"#,
            (1, Unknown),
        ),
        (
            r#"{"statement":"CALL apoc.periodic.iterate($a, $b, {})"}"#,
            (1, Unknown),
        ),
        ("not JSON", (1, Unknown)),
    ] {
        let upstream = Upstream::new("", |_, _| reply(400, &[], DEADLOCK));
        let response = upstream
            .send(request(QUERY, &[]).map(|_| body.into()))
            .await;
        let report = crate::script::report(response.as_ref().unwrap());
        assert_eq!((report.attempts(), report.effect()), expected, "{body}");
    }
}

/// Each form of reply with about `bytes` of rows, which look like errors, and then `errors` if any.
fn replies(bytes: usize, errors: Option<&str>) -> [(&'static str, String); 4] {
    let row = format!(r#"[{{"errors":{UNAVAILABLE}}}]"#);
    let rows = |before: &str, after: &str| [before, &row, after].concat().repeat(bytes / row.len());
    let with = |before: &str, after: &str| {
        errors.map_or_else(String::new, |errors| [before, errors, after].concat())
    };
    let query = [
        r#"{"data":{"values":["#,
        &rows("", ","),
        &row,
        "]}",
        &with(r#","errors":"#, ""),
        "}",
    ];
    let older = [
        r#"{"results":["#,
        &rows("", ","),
        &row,
        r#"],"errors":"#,
        errors.unwrap_or("[]"),
        r#","commit":"/tx/4"}"#,
    ];
    let jolt = [
        &rows("\x1e{\"data\":", "}\n"),
        &with("\x1e{\"error\":{\"errors\":", "}}\n"),
        "\x1e{\"info\":{}}\n",
    ];
    let events = [
        rows(r#"{"$event":"Record","_body":"#, "}\n"),
        with(r#"{"$event":"Error","_body":"#, "}\n"),
    ];
    [
        ("application/json", query.concat()),
        ("application/json", older.concat()),
        ("application/vnd.neo4j.jolt-v2+json-seq", jolt.concat()),
        ("application/jsonl", events.concat()),
    ]
}

/// It sends `pieces` for every request.
fn serving(policy: &str, kind: &'static str, pieces: Vec<Bytes>) -> Upstream {
    Upstream::new(policy, move |_, _| {
        let frames = (pieces.clone().into_iter()).map(|it| Ok::<_, BoxError>(Frame::data(it)));
        let body = Body::new(StreamBody::new(futures_util::stream::iter(frames)));
        reply(202, &[("content-type", kind)], body)
    })
}

fn pieces(text: &str) -> Vec<Bytes> {
    (text.as_bytes().chunks(8191).map(Bytes::copy_from_slice)).collect()
}

#[tokio::test(start_paused = true)]
async fn an_error_after_many_rows_reaches_the_reader_and_counts_against_the_server() {
    let policy = "breaker = { on_open = 'refuse', failure_threshold = 1 }";
    for errors in [Some(UNAVAILABLE), None] {
        for (kind, text) in replies(2 << 20, errors) {
            let upstream = serving(policy, kind, pieces(&text));
            let body = upstream
                .send(request(QUERY, &[]))
                .await
                .unwrap()
                .into_body();
            assert!(body.bytes(usize::MAX).await.unwrap() == text, "{kind}");
            assert_eq!(upstream.arrivals().len(), 1);
            let refusal = upstream.send(request(QUERY, &[])).await.err();
            let expected = errors.map(|_| ErrorKind::BreakerOpen);
            assert_eq!(refusal.map(|it| it.kind()), expected, "{kind}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_transient_error_after_many_rows_is_not_stored_as_a_keys_result() {
    let rejection = r#"[{"code":"Neo.ClientError.Statement.ArithmeticError"}]"#;
    for errors in [Some(UNAVAILABLE), Some(rejection), None] {
        for (kind, text) in replies(500_000, errors) {
            let upstream = serving("idempotency.scope = 'none'", kind, pieces(&text));
            let send = || upstream.send(request(QUERY, &[("idempotency-key", "k")]));
            let body = send().await.unwrap().into_body();
            assert!(body.bytes(usize::MAX).await.unwrap() == text, "{kind}");
            let refusal = send().await.err().map(|it| it.kind());
            let expected = (errors == Some(UNAVAILABLE)).then_some(ErrorKind::OutcomeUnknown);
            assert_eq!(
                (refusal, upstream.arrivals().len()),
                (expected, 1),
                "{kind}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_message_or_trailers_hide_no_error() {
    let message = format!(r#"","message":"{}"}}]"#, "x".repeat(200_000));
    let [(_, text), ..] = replies(100, Some(&UNAVAILABLE.replace("\"}]", &message)));
    let upstream = Upstream::new("", move |_, _| {
        let frames = [
            Frame::data(Bytes::from(text.clone())),
            Frame::trailers(HeaderMap::new()),
        ];
        let frames = futures_util::stream::iter(frames.map(Ok::<_, BoxError>));
        reply(202, &[], Body::new(StreamBody::new(frames)))
    });
    let response = upstream.send(request(QUERY, &[])).await.unwrap();
    assert_eq!(report(&response).attempts(), 5);
}

#[tokio::test(start_paused = true)]
async fn an_error_is_retried_if_the_reply_is_buffered_or_short_when_compressed() {
    let [(kind, text), ..] = replies(2 << 20, Some(UNAVAILABLE));
    let upstream = serving("http.buffer_limit = '4MiB'", kind, pieces(&text));
    let response = upstream.send(request(QUERY, &[])).await.unwrap();
    assert_eq!(report(&response).attempts(), 5);

    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let report = outcome(QUERY, 202, "gzip", &gzip.finish().unwrap()).await;
    assert_eq!(report.unwrap().attempts(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_row_is_no_error_even_where_the_held_part_ends_with_it() {
    let [(kind, text), ..] = replies(300_000, None);
    let (held, rest) = text.split_at(text.len() - "]]}}".len());
    let pieces = [held, rest].map(|it| Bytes::from(it.to_owned()));
    let upstream = serving("", kind, pieces.into());
    upstream.send(request(QUERY, &[])).await.unwrap();
    assert_eq!(upstream.arrivals().len(), 1);
}
