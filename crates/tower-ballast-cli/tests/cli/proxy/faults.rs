use std::future::pending;
use std::io;
use std::time::Duration;

use http::{Response, Version};
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{mpsc, oneshot};

use super::rig::{Proxy, QUICK, Upstream, full, next_chunk, reply, send, stream, summary, text};

#[tokio::test]
async fn a_safe_request_is_retried_with_the_same_streamed_body() {
    let upstream = Upstream::start(|request, n| async move {
        reply(
            if n < 3 { 503 } else { 200 },
            text(request.into_body()).await,
        )
    })
    .await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let payload = "0123456789".repeat(100_000);
    let response = send(proxy.request("PUT", "/"), full(payload.clone())).await;
    assert_eq!(summary(&response), "200 3 -");
    assert!(text(response.into_body()).await == payload);
}

#[tokio::test]
async fn a_post_that_may_have_been_applied_is_sent_once() {
    let upstream = Upstream::always(500).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let response = proxy.call("POST", "/").await;
    assert_eq!(
        (summary(&response), upstream.requests()),
        ("500 1 unknown".into(), 1)
    );
    assert_eq!(response.headers()["x-should-retry"], "false");
    assert_eq!(text(response.into_body()).await, "from upstream");
}

#[tokio::test]
async fn three_chained_proxies_reach_a_dead_backend_at_most_five_times() {
    let policy = format!("preset = 'http-api'\n{QUICK}");
    let backend = Upstream::always(503).await;
    let inner = Proxy::start(&policy, &backend.url, &[]).await;
    let middle = Proxy::start(&policy, &inner.url(), &[]).await;
    let outer = Proxy::start(&policy, &middle.url(), &[]).await;
    assert_eq!(summary(&outer.call("GET", "/").await), "503 1 unknown");
    assert_eq!(backend.requests(), 5);
}

#[tokio::test]
async fn refusals_are_problem_documents() {
    // Bound and not listening: connections are refused, and no other test can take the port.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let proxy = Proxy::start(
        &format!("{QUICK}breaker.on_open = 'refuse'"),
        &format!("http://{}", closed.local_addr().unwrap()),
        &[],
    )
    .await;
    let unreachable = proxy.call("POST", "/").await;
    assert_eq!(summary(&unreachable), "502 5 not-applied");
    assert_eq!(unreachable.headers()["x-should-retry"], "false");
    let open = proxy.call("POST", "/").await;
    assert_eq!(summary(&open), "503 0 not-applied");
    assert!(open.headers().contains_key("retry-after"));

    let hung = Upstream::start(|_, _| pending()).await;
    let proxy = Proxy::start(QUICK, &hung.url, &[]).await;
    let late = send(
        proxy
            .request("POST", "/")
            .header("x-request-timeout-ms", "500"),
        full(""),
    )
    .await;
    assert_eq!(summary(&late), "504 1 unknown");

    for response in [unreachable, open, late] {
        assert_eq!(
            response.headers()["content-type"],
            "application/problem+json"
        );
        let status = response.status().as_u16();
        let problem: serde_json::Value =
            serde_json::from_str(&text(response.into_body()).await).unwrap();
        assert_eq!(problem["status"], status);
    }
}

#[tokio::test]
async fn a_callers_deadline_reaches_the_upstream_shortened() {
    let upstream = Upstream::start(|request, _| async move {
        reply(
            200,
            request.headers()["x-request-timeout-ms"]
                .as_bytes()
                .to_vec(),
        )
    })
    .await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    for (header, sent, limit) in [
        ("x-request-timeout-ms", "999000", 100_000),
        ("connect-timeout-ms", "60000", 60_000),
    ] {
        let response = send(proxy.request("GET", "/").header(header, sent), full("")).await;
        let left: u32 = text(response.into_body()).await.parse().unwrap();
        assert!(left <= limit && left > limit / 2, "{header}: {left}");
    }
}

/// An upstream whose replies are streams that the test writes.
pub(super) async fn streaming() -> (
    Upstream,
    mpsc::UnboundedReceiver<http_body_util::channel::Sender<bytes::Bytes, io::Error>>,
) {
    let (senders, replies) = mpsc::unbounded_channel();
    let upstream = Upstream::start(move |_, _| {
        let (sender, body) = stream();
        senders.send(sender).unwrap();
        async {
            Response::builder()
                .header("content-type", "text/event-stream")
                .body(body)
                .unwrap()
        }
    });
    (upstream.await, replies)
}

#[tokio::test]
async fn an_event_stream_that_breaks_fails_the_read_and_is_not_repeated() {
    for version in [Version::HTTP_11, Version::HTTP_2] {
        let (upstream, mut replies) = streaming().await;
        let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
        let mut body = send(proxy.request("GET", "/").version(version), full(""))
            .await
            .into_body();
        let mut events = replies.recv().await.unwrap();
        for event in ["data: 1\n\n", "data: 2\n\n"] {
            events.send_data(event.into()).await.unwrap();
            assert_eq!(next_chunk(&mut body).await, event);
        }
        events.abort(io::Error::other("crashed"));
        assert!(body.frame().await.unwrap().is_err());
        assert_eq!(upstream.requests(), 1);
    }
}

#[tokio::test]
async fn a_chunked_reply_that_is_cut_gets_no_final_chunk() {
    let (upstream, mut replies) = streaming().await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let mut caller = TcpStream::connect(proxy.addr).await.unwrap();
    caller
        .write_all(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
        .await
        .unwrap();
    let mut chunks = replies.recv().await.unwrap();
    chunks.send_data("half".into()).await.unwrap();
    let mut received = Vec::new();
    while !received.ends_with(b"4\r\nhalf\r\n") {
        assert_ne!(caller.read_buf(&mut received).await.unwrap(), 0);
    }
    chunks.abort(io::Error::other("crashed"));
    assert_eq!(caller.read_to_end(&mut received).await.unwrap_or(0), 0);
}

#[tokio::test]
async fn an_http_10_caller_can_tell_a_cut_reply_from_a_whole_one() {
    let (upstream, mut replies) = streaming().await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    for is_cut in [true, false] {
        let mut caller = TcpStream::connect(proxy.addr).await.unwrap();
        caller.write_all(b"GET / HTTP/1.0\r\n\r\n").await.unwrap();
        let mut chunks = replies.recv().await.unwrap();
        chunks.send_data("half".into()).await.unwrap();
        let mut received = Vec::new();
        while !received.ends_with(b"half") {
            assert_ne!(caller.read_buf(&mut received).await.unwrap(), 0);
        }
        if is_cut {
            chunks.abort(io::Error::other("crashed"));
        } else {
            drop(chunks);
        }
        assert_eq!(caller.read_to_end(&mut received).await.is_err(), is_cut);
    }
}

#[tokio::test]
async fn a_caller_that_hangs_up_cancels_the_upstream_call_and_no_retry_follows() {
    let (arrivals, mut arrived) = mpsc::unbounded_channel();
    let upstream = Upstream::start(move |_, _| {
        let (alive, dropped) = oneshot::channel::<()>();
        arrivals.send(dropped).unwrap();
        async move {
            let _alive = alive;
            pending().await
        }
    })
    .await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let mut caller = TcpStream::connect(proxy.addr).await.unwrap();
    caller
        .write_all(b"GET / HTTP/1.1\r\nhost: x\r\n\r\n")
        .await
        .unwrap();
    let handler_dropped = arrived.recv().await.unwrap();
    drop(caller);
    // Well short of the attempt's own limit, which would also end the call.
    tokio::time::timeout(Duration::from_secs(60), handler_dropped)
        .await
        .unwrap()
        .unwrap_err();
    tokio::time::sleep(Duration::from_millis(200)).await;
    assert_eq!(upstream.requests(), 1);
}

#[tokio::test]
async fn an_upload_that_the_caller_abandons_never_looks_complete_and_opens_no_breaker() {
    let (ends, mut ended) = mpsc::unbounded_channel();
    let upstream = Upstream::start(move |request, _| {
        let ends = ends.clone();
        // Its own task, since hyper drops the handler when the connection ends.
        let reading = tokio::spawn(async move {
            let mut body = request.into_body();
            ends.send(next_chunk(&mut body).await == "half").unwrap();
            ends.send(body.collect().await.is_err()).unwrap();
        });
        async { reply(if reading.await.is_ok() { 200 } else { 500 }, "") }
    })
    .await;
    for args in [&[][..], &["--http2"]] {
        let proxy = Proxy::start(
            &format!("{QUICK}breaker = {{ on_open = 'refuse', failure_threshold = 1 }}"),
            &upstream.url,
            args,
        )
        .await;
        for version in [Version::HTTP_11, Version::HTTP_2].repeat(10) {
            let (mut upload, body) = stream();
            upload.send_data("half".into()).await.unwrap();
            let call = tokio::spawn(send(proxy.request("PUT", "/").version(version), body));
            let arrived = tokio::time::timeout(Duration::from_secs(60), ended.recv()).await;
            assert_eq!(arrived, Ok(Some(true)), "{args:?} {version:?}");
            call.abort();
            assert!(ended.recv().await.unwrap(), "{version:?}");
        }
    }
    assert_eq!(upstream.requests(), 40);
}

#[tokio::test]
async fn a_malformed_request_is_the_callers_fault() {
    let upstream = Upstream::start(|request, _| async {
        let _ = request.into_body().collect().await;
        pending().await
    })
    .await;
    for args in [&[][..], &["--http2"]] {
        let proxy = Proxy::start(QUICK, &upstream.url, args).await;
        for rest in [
            "transfer-encoding: chunked\r\n\r\nnot a size\r\n",
            "ballast-subject: a\r\nballast-subject: b\r\n\r\n",
        ] {
            let response = proxy
                .raw(&format!("PUT / HTTP/1.1\r\nconnection: close\r\n{rest}"))
                .await;
            assert!(
                response.starts_with("HTTP/1.1 400") && response.contains("problem+json"),
                "{response}"
            );
        }
    }
}

#[tokio::test]
async fn a_grpc_caller_gets_a_status_for_whatever_the_proxy_ends_or_refuses() {
    let upstream = Upstream::start(|_, _| async {
        let (sender, body) = stream();
        std::mem::forget(sender);
        Response::builder()
            .header("content-type", "application/grpc")
            .body(body)
            .unwrap()
    })
    .await;
    let proxy = Proxy::start(
        &format!("{QUICK}timeout.idle = '100ms'"),
        &upstream.url,
        &[],
    )
    .await;
    let call = |version| {
        proxy
            .request("POST", "/")
            .version(version)
            .header("content-type", "application/grpc")
    };

    let silent = send(call(Version::HTTP_2), full(""))
        .await
        .into_body()
        .collect()
        .await;
    assert_eq!(silent.unwrap().trailers().unwrap()["grpc-status"], "4");
    // HTTP/1.1 would drop the trailers, and the stream would look whole.
    assert!(
        send(call(Version::HTTP_11), full(""))
            .await
            .into_body()
            .collect()
            .await
            .is_err()
    );

    let refused = send(
        call(Version::HTTP_2).header("ballast-masked", "no"),
        full(""),
    )
    .await;
    assert_eq!(summary(&refused), "200 0 not-applied");
    assert_eq!(refused.headers()["grpc-status"], "3");
    assert_eq!(refused.headers()["grpc-retry-pushback-ms"], "-1");
}
