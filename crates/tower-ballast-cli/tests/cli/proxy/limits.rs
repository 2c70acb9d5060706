//! What the proxy holds is bounded, and is given back.

use std::future::pending;

use http::{Response, Version};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;

use super::faults::streaming;
use super::rig::{
    ADMIN, Proxy, QUICK, Upstream, full, raw_upstream, read_head, reply, send, stream, summary,
    text,
};

const GET: &str = "GET / HTTP/1.1\r\nhost: x\r\n\r\n";

async fn start(policy: &str, upstream: &str, flags: &str) -> Proxy {
    let args = Vec::from_iter(flags.split_whitespace().chain(ADMIN));
    Proxy::start(policy, upstream, &args).await
}

#[tokio::test]
async fn past_a_limit_comes_a_503_until_a_stream_ends() {
    for flags in ["--max-requests 1", "--max-connections 1"] {
        let (upstream, mut replies) = streaming().await;
        let proxy = start(QUICK, &upstream.url, flags).await;
        let mut first = proxy.open(GET).await;
        let _stream = replies.recv().await;
        read_head(&mut first).await;

        let refused = proxy.call("POST", "/").await;
        assert_eq!(summary(&refused), "503 0 not-applied", "{flags}");
        assert_eq!(refused.headers()["retry-after"], "1");
        assert_eq!(refused.headers()["ballast-code"], "LocalShortage");
        proxy.reaches("refusals_total", 1).await;

        drop((first, refused));
        proxy.reaches("connections", 0).await;
        assert_eq!(summary(&proxy.call("POST", "/").await), "200 1 -");
    }
}

#[tokio::test]
async fn a_keyed_call_counts_until_it_ends_though_its_caller_has_gone() {
    let upstream = Upstream::start(|_, _| pending()).await;
    let proxy = start(
        &format!("{QUICK}idempotency.scope = 'none'"),
        &upstream.url,
        "--max-requests 1",
    )
    .await;
    let caller = proxy
        .open("POST / HTTP/1.1\r\nidempotency-key: k\r\n\r\n")
        .await;
    proxy.reaches("upstream_connections", 1).await;
    drop(caller);
    proxy.reaches("connections", 0).await;
    assert_eq!(summary(&proxy.call("GET", "/").await), "503 0 not-applied");
}

#[tokio::test]
async fn a_body_beyond_the_shared_memory_is_sent_once_or_if_keyed_is_refused() {
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let upstream = Upstream::start(move |request, _| {
        let (arrivals, holds) = (arrivals.clone(), request.uri() == "/hold");
        async move {
            let length = text(request.into_body()).await.len();
            if holds {
                arrivals.send(()).unwrap();
                pending::<()>().await;
            }
            reply(500, length.to_string())
        }
    })
    .await;
    let policy = format!("{QUICK}breaker.enabled = false\nidempotency.scope = 'none'");
    let proxy = start(&policy, &upstream.url, "--replay-memory 1MB").await;
    let put = |path| send(proxy.request("PUT", path), full("x".repeat(600_000)));
    let holder = tokio::spawn(put("/hold"));
    arrived.recv().await;

    let once = put("/").await;
    assert_eq!(summary(&once), "500 1 unknown");
    assert_eq!(text(once.into_body()).await, "600000");
    let keyed = proxy.request("PUT", "/").header("idempotency-key", "k");
    assert_eq!(
        summary(&send(keyed, full("x".repeat(600_000))).await),
        "503 0 not-applied"
    );

    holder.abort();
    proxy.reaches("replay_bytes", 0).await;
    assert_eq!(summary(&put("/").await), "500 5 unknown");
}

#[tokio::test]
async fn a_digest_that_finds_no_memory_is_a_shortage_and_no_verdict() {
    let upstream = Upstream::always(200).await;
    let proxy = start(
        "governance.require = ['masked']",
        &upstream.url,
        "--replay-memory 1kB",
    )
    .await;
    for (length, expected) in [(2_000, "503 0 not-applied"), (500, "403 0 not-applied")] {
        let request = proxy
            .request("PUT", "/")
            .header("ballast-masked", "0".repeat(64));
        assert_eq!(
            summary(&send(request, full("x".repeat(length))).await),
            expected
        );
    }
}

#[tokio::test]
async fn a_caller_that_stops_reading_loses_its_download() {
    let upstream = Upstream::start(|_, _| async {
        let (mut sender, body) = stream();
        tokio::spawn(
            async move { while sender.send_data(vec![0; 1 << 16].into()).await.is_ok() {} },
        );
        Response::new(body)
    })
    .await;
    let by_deadline = ("timeout.attempt = '1s'", "");
    let by_stall = ("timeout.idle = '100s'", "--stall-timeout 1s");
    let cases =
        [by_deadline, by_stall].map(|limit| [(limit, Version::HTTP_11), (limit, Version::HTTP_2)]);
    let mut stalled = Vec::new();
    for ((policy, flags), version) in cases.concat() {
        let proxy = start(policy, &upstream.url, flags).await;
        stalled.push((
            send(proxy.request("GET", "/").version(version), full("")).await,
            proxy,
        ));
    }
    for (unread, proxy) in stalled {
        assert_eq!(unread.status(), 200);
        proxy.reaches("requests", 0).await;
        proxy.reaches("upstream_connections", 0).await;
        assert!(unread.into_body().collect().await.is_err());
    }
}

#[tokio::test]
async fn a_connection_that_never_makes_a_request_is_closed() {
    let upstream = Upstream::always(200).await;
    let proxy = start(QUICK, &upstream.url, "--stall-timeout 200ms").await;
    for sent in [
        "",
        "GET / HTTP/1.1\r\nhost:",
        "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
    ] {
        let _ = proxy.open(sent).await.read_to_end(&mut Vec::new()).await;
    }
    proxy.reaches("connections", 0).await;
}

#[tokio::test]
async fn an_upload_to_a_deaf_upstream_gives_its_socket_back() {
    let deaf = raw_upstream(|stream, _| async move {
        let _open = stream;
        pending::<()>().await;
    })
    .await;
    for (policy, flags) in [
        ("timeout.attempt = '500ms'", ""),
        (QUICK, "--stall-timeout 1s"),
    ] {
        let proxy = start(policy, &deaf, flags).await;
        let mut caller = proxy
            .open("POST / HTTP/1.1\r\ncontent-length: 32000000\r\n\r\n")
            .await;
        caller.write_all(&vec![0; 32_000_000]).await.unwrap();
        assert!(
            read_head(&mut caller)
                .await
                .contains("ballast-effect: unknown")
        );
        proxy.reaches("upstream_connections", 0).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn running_out_of_descriptors_is_not_held_against_the_upstream() {
    use rustix::process::{Pid, Resource, getrlimit, prlimit};

    let upstream = Upstream::always(200).await;
    for url in [
        upstream.url.clone(),
        upstream.url.replace("127.0.0.1", "localhost"),
    ] {
        let policy = format!("{QUICK}breaker = {{ on_open = 'refuse', failure_threshold = 1 }}");
        let proxy = start(&policy, &url, "").await;
        let mut caller = proxy.open("").await;
        proxy.reaches("connections", 1).await;
        let (pid, mut limit) = (
            Some(Pid::from_child(&proxy.child)),
            getrlimit(Resource::Nofile),
        );
        limit.current = Some(3);
        let usual = prlimit(pid, Resource::Nofile, limit).unwrap();
        caller.write_all(GET.as_bytes()).await.unwrap();
        let head = read_head(&mut caller).await;
        assert!(
            head.starts_with("HTTP/1.1 503") && head.contains("retry-after: 1"),
            "{head}"
        );

        prlimit(pid, Resource::Nofile, usual).unwrap();
        assert_eq!(summary(&proxy.call("GET", "/").await), "200 1 -");
    }
}
