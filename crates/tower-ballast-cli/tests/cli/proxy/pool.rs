//! Connections to the upstream.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use http::Response;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;

use super::rig::{
    ADMIN, Proxy, QUICK, Upstream, full, raw_upstream, read_head, send, summary, text,
};

#[tokio::test]
async fn calls_share_connections_whatever_host_they_name() {
    let upstream = Upstream::always(200).await;
    for version in [&[][..], &["--http2"]] {
        let args = [&ADMIN, &["--preserve-host", "--threads", "1"][..], version].concat();
        let proxy = Proxy::start(QUICK, &upstream.url, &args).await;
        for n in 0..20 {
            let request = proxy
                .request("GET", "/")
                .header("host", format!("bucket-{n}.test"));
            assert_eq!(
                text(send(request, full("")).await.into_body()).await,
                "from upstream"
            );
        }
        proxy.reaches("upstream_connections", 1).await;
    }
}

#[tokio::test]
async fn callers_are_spread_over_the_threads_which_each_keep_their_own_connections() {
    let upstream = Upstream::always(200).await;
    let args = [&ADMIN, &["--threads", "3", "--http2"][..]].concat();
    let proxy = Proxy::start(QUICK, &upstream.url, &args).await;
    let mut callers = Vec::new();
    for count in 1..=6 {
        let mut caller = proxy.open("HEAD / HTTP/1.1\r\n\r\n").await;
        assert!(read_head(&mut caller).await.starts_with("HTTP/1.1 200"));
        callers.push(caller);
        proxy.reaches("upstream_connections", count.min(3)).await;
    }
}

#[tokio::test]
async fn a_refusal_that_comes_during_an_upload_reaches_a_caller_that_sends_it_all() {
    let upstream = raw_upstream(|mut stream, _| async move {
        read_head(&mut stream).await;
        let refusal = b"HTTP/1.1 413 No\r\nconnection: close\r\ncontent-length: 0\r\n\r\n";
        stream.write_all(refusal).await.unwrap();
    })
    .await;
    let proxy = Proxy::start(QUICK, &upstream, &[]).await;
    for _ in 0..20 {
        let mut caller = proxy
            .open("POST / HTTP/1.1\r\ncontent-length: 8000000\r\n\r\n")
            .await;
        caller.write_all(&vec![0; 8_000_000]).await.unwrap();
        assert!(read_head(&mut caller).await.starts_with("HTTP/1.1 413"));
    }
}

#[tokio::test]
async fn a_connection_that_is_never_made_is_not_applied() {
    // It never answers the TLS handshake.
    let mute = raw_upstream(|stream, _| async move {
        let _open = stream;
        pending::<()>().await;
    })
    .await;
    let mute = mute.replace("http", "https");
    let root = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let files = crate::support::folder(&[("ca.pem", &root.cert.pem())]);
    let ca_file = files.path().join("ca.pem").display().to_string();
    for (attempt, connect, expected) in [
        ("100s", "50ms", "502 5 not-applied"),
        ("50ms", "100s", "504 5 not-applied"),
    ] {
        let policy =
            format!("adaptive = false\nretry.base_delay = '1ms'\ntimeout.attempt = '{attempt}'");
        let proxy = Proxy::start(
            &policy,
            &mute,
            &["--ca-file", &ca_file, "--connect-timeout", connect],
        )
        .await;
        assert_eq!(summary(&proxy.call("POST", "/").await), expected);
        // The breaker has counted all five.
        assert_eq!(summary(&proxy.call("POST", "/").await), "503 0 not-applied");
    }
}

/// Serves HTTP/2 until `/mute`, and then holds the connection without reading. `/large` never ends.
async fn serve_http2(stream: TcpStream, max_streams: u32) {
    let handshake = h2::server::Builder::new()
        .max_concurrent_streams(max_streams)
        .handshake(stream);
    let mut connection = handshake.await.unwrap();
    let mut unfinished = Vec::new();
    while let Some(Ok((request, mut respond))) = connection.accept().await {
        if request.uri().path() == "/mute" {
            pending::<()>().await;
        }
        let mut body = respond.send_response(Response::new(()), false).unwrap();
        let is_large = request.uri().path() == "/large";
        let data = if is_large {
            Bytes::from(vec![0; 16 << 20])
        } else {
            "ok".into()
        };
        body.send_data(data, !is_large).unwrap();
        unfinished.extend(is_large.then_some(body));
    }
}

async fn http2_upstream(max_streams: u32) -> (String, Arc<AtomicUsize>) {
    let connections = Arc::new(AtomicUsize::new(0));
    let count = connections.clone();
    let url = raw_upstream(move |stream, number| {
        count.store(number, Ordering::SeqCst);
        serve_http2(stream, max_streams)
    });
    (url.await, connections)
}

#[tokio::test]
async fn unread_downloads_hold_up_no_other_call() {
    for (max_streams, expected_connections) in [(100, 1), (2, 4)] {
        let (upstream, connections) = http2_upstream(max_streams).await;
        let proxy = Proxy::start(QUICK, &upstream, &["--http2", "--threads=1"]).await;
        let mut unread = Vec::new();
        for _ in 0..6 {
            unread.push(proxy.call("GET", "/large").await);
        }
        assert_eq!(text(proxy.call("GET", "/").await.into_body()).await, "ok");
        assert_eq!(connections.load(Ordering::SeqCst), expected_connections);
    }
}

#[tokio::test]
async fn an_http2_connection_that_has_gone_silent_is_closed_and_replaced() {
    let (upstream, connections) = http2_upstream(100).await;
    let proxy = Proxy::start(
        QUICK,
        &upstream,
        &["--http2", "--threads=1", ADMIN[0], ADMIN[1]],
    )
    .await;
    assert_eq!(text(proxy.call("GET", "/").await.into_body()).await, "ok");
    // The first of these may still hear the end of the handshake.
    for path in ["/mute", "/"] {
        send(
            proxy
                .request("POST", path)
                .header("x-request-timeout-ms", "500"),
            full(""),
        )
        .await;
    }
    assert_eq!(summary(&proxy.call("POST", "/").await), "200 1 -");
    assert!(connections.load(Ordering::SeqCst) > 1);
    proxy.reaches("upstream_connections", 1).await;
}
