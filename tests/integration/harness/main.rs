//! The harness itself: each server starts and restarts, and each fault does what it says.

use std::fs;

use ballast_tests::*;
use serde_json::{Value, json};

#[test]
#[ignore = "needs nginx"]
fn each_fault_strikes_once_on_the_right_side_of_the_server() {
    let nginx = Nginx::start("dav_methods PUT;");
    let proxy = FaultProxy::start(nginx.addr());
    for (fault, applied) in [
        (Fault::Reset, false),
        (Fault::Stall, false),
        (Fault::LoseReply, true),
        (Fault::StallReply, true),
    ] {
        proxy.once(b"PUT /", fault);
        let url = format!("{}/{fault:?}", proxy.http_url());
        assert!(curl(&["-m", "2", "-X", "PUT", "-d", "0123456789", &url]).is_err());
        assert_eq!(proxy.struck().last(), Some(&fault));
        assert_eq!(curl(&[&url]).is_ok(), applied, "{fault:?}");
    }
    assert_eq!(proxy.count_sent(b"PUT /"), 4);

    proxy.once(b"", Fault::CutBody(4));
    let cut = curl(&[&format!("{}/LoseReply", proxy.http_url())]).unwrap_err();
    assert!(cut.starts_with("0123curl: (18)"), "{cut}");
}

#[test]
#[ignore = "needs nginx"]
fn a_seed_picks_the_same_connections_each_time() {
    let nginx = Nginx::start("return 200;");
    let failures = || {
        let proxy = FaultProxy::start(nginx.addr());
        proxy.share_of_connections(0.2, 7, b"", &[Fault::Reset, Fault::LoseReply]);
        (0..50)
            .filter(|_| curl(&[&proxy.http_url()]).is_err())
            .collect::<Vec<_>>()
    };
    let first = failures();
    assert!((3..20).contains(&first.len()), "{first:?}");
    assert_eq!(first, failures());
}

#[test]
#[ignore = "needs PostgreSQL"]
fn postgres_keeps_its_rows_over_a_crash() {
    let mut postgres = Postgres::start();
    postgres.sql("CREATE TABLE t AS SELECT 7 AS n");
    postgres.restart();
    assert_eq!(postgres.sql("SELECT n FROM t"), "7");
}

#[test]
#[ignore = "needs MinIO"]
fn minio_keeps_its_versions_over_a_crash() {
    let mut minio = Minio::start();
    minio.enable_versioning();
    for body in ["one", "two"] {
        minio.s3("/k", &["-X", "PUT", "-d", body]).unwrap();
    }
    minio.stop();
    assert!(minio.s3("/k", &[]).is_err());
    minio.restart();
    assert_eq!(minio.s3("/k", &[]).unwrap(), "two");
    assert_eq!(minio.keys(), ["k"]);
    assert_eq!(minio.versions(), ["k", "k"]);
}

#[test]
#[ignore = "needs Neo4j"]
fn neo4j_is_the_version_that_the_docs_name() {
    let components = Neo4j::start().cypher("CALL dbms.components()");
    assert_eq!(
        components,
        json!([["Neo4j Kernel", ["5.26.30"], "community"]])
    );
}

#[test]
#[ignore = "needs llama.cpp"]
fn the_converted_model_makes_sense() {
    let llama = Llama::start();
    let question = json!({
        "messages": [{ "role": "user", "content": "What is the capital of France?" }],
        "max_tokens": 10,
        "temperature": 0,
    });
    let url = format!("{}/v1/chat/completions", llama.http_url());
    let answer = curl(&["--json", &question.to_string(), &url]).unwrap();
    assert!(answer.contains("Paris"), "{answer}");
}

#[test]
#[ignore = "needs Rotel"]
fn rotel_prints_the_spans_that_it_receives() {
    let rotel = Rotel::start();
    let span =
        json!({ "traceId": "1".repeat(32), "spanId": "2".repeat(16), "name": "harness.span" });
    let body = json!({ "resourceSpans": [{ "scopeSpans": [{ "spans": [span] }] }] });
    curl(&[
        "--json",
        &body.to_string(),
        &format!("{}/v1/traces", rotel.http_url()),
    ])
    .unwrap();
    wait_until("the span is printed", || {
        rotel.log().contains("harness.span")
    });
}

#[test]
#[ignore = "needs Prometheus and nginx"]
fn prometheus_scrapes_its_target() {
    let nginx = Nginx::start("");
    fs::write(nginx.dir().join("www/metrics"), "answer 42\n").unwrap();
    let prometheus = Prometheus::start(nginx.addr());
    let answer = || prometheus.query("answer")[0]["value"][1].clone();
    wait_until("the target is scraped", || answer() != Value::Null);
    assert_eq!(answer(), "42");
    assert!(
        Prometheus::promtool()
            .arg("--version")
            .output()
            .unwrap()
            .status
            .success()
    );
}
