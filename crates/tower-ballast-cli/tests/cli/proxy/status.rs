//! `ballast status`, and what the logs say of trouble.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::Value;

use super::admin::admin_of;
use super::rig::{ADMIN, Proxy, QUICK, Upstream, full, send, until};
use crate::support::{ballast, command};

#[tokio::test(flavor = "multi_thread")]
async fn status_names_the_trouble_as_text_and_as_json_and_can_be_watched() {
    let upstream = Upstream::always(502).await;
    let node = upstream.url.strip_prefix("http://").unwrap();
    let policy = "retry.enabled = false\nbreaker.enabled = false";
    let proxy = Proxy::start(policy, &upstream.url, &ADMIN).await;
    let admin = admin_of(&proxy).await;
    let status = |more: &[&str]| {
        ballast(
            &proxy.folder,
            &[&["status", "--admin", &admin], more].concat(),
        )
    };
    assert!(status(&[]).stdout.starts_with("Nothing is wrong.\n"));

    for _ in 0..4 {
        proxy.call("GET", "/").await;
    }
    let text = status(&[]).stdout;
    assert!(
        text.contains(&format!("api: {node} has been failing every attempt for ")),
        "{text}"
    );
    assert!(text.contains(": 4 HTTP_502 replies"), "{text}");
    let json = status(&["--json"]).json();
    assert_eq!(
        json["services"][0]["endpoints"][0]["attempts"]["codes"]["HTTP_502"],
        4
    );
    assert!(proxy.admin("/healthz").await.1.contains("degraded"));

    let mut watch = command(proxy.folder.path());
    watch.args(["status", "--admin", &admin, "--watch", "--json"]);
    let mut watch = watch.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    let mut frames = lines.map(|line| line.unwrap().parse::<Value>().unwrap());
    assert_eq!(frames.next().unwrap()["troubles"][0]["kind"], "failing");
    drop(proxy);
    assert!(
        frames.any(|frame| frame["error"].is_string()),
        "it outlasts the program"
    );
    drop(frames);
    assert!(watch.wait().unwrap().success(), "it ends with its reader");
}

#[tokio::test]
async fn a_flood_of_failures_is_a_few_lines() {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", closed.local_addr().unwrap());
    let proxy = Proxy::start("retry.enabled = false\nbreaker.enabled = false", &url, &[]).await;
    for _ in 0..100 {
        assert_eq!(proxy.call("GET", "/").await.status(), 502);
    }
    proxy.logged("Connection refused").await;
    let log = proxy.logged("").await;
    assert_eq!(log.matches("trouble began").count(), 2, "{log}");
    assert!(log.lines().count() < 10, "{log}");
}

#[tokio::test]
async fn the_access_log_has_the_endpoint_the_wait_and_a_digest_of_the_key() {
    let (first, spare) = (Upstream::always(503).await, Upstream::always(200).await);
    let policy = format!(
        "{QUICK}inject = {{ latency = '20ms' }}\n[[fallback]]\nurls = ['{}']",
        spare.url
    );
    let proxy = Proxy::start(&policy, &first.url, &["--access-log", "access"]).await;
    let request = proxy
        .request("GET", "/")
        .header("idempotency-key", "\"abc\"");
    assert_eq!(send(request, full("")).await.status(), 200);

    let written = || std::fs::read_to_string(proxy.folder.path().join("access")).unwrap();
    until("a line", async || written().ends_with('\n')).await;
    let line: Value = written().parse().unwrap();
    assert_eq!(line["endpoint"], spare.url.strip_prefix("http://").unwrap());
    assert_eq!(line["key_digest"], "ba7816bf8f01cfea", "the SHA-256 of abc");
    let [waited, duration] = ["waited_ms", "duration_ms"].map(|name| line[name].as_f64().unwrap());
    assert!((20.0..duration).contains(&waited), "{line}");
}
