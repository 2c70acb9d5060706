use std::io;

use http::{HeaderMap, Request, Response, Version};
use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::rig::{
    Body, Proxy, QUICK, Upstream, full, next_chunk, reply, send, stream, summary, text,
};

/// Replies with the request as it arrived.
pub(super) async fn describe(request: Request<Incoming>, _: usize) -> Response<Body> {
    let (head, body) = request.into_parts();
    let headers: String = head
        .headers
        .iter()
        .map(|(name, value)| format!("{name}: {value:?}\n"))
        .collect();
    reply(
        200,
        format!(
            "{} {} {:?}\n{headers}\n{}",
            head.method,
            head.uri,
            head.version,
            text(body).await
        ),
    )
}

async fn echo(request: Request<Incoming>, _: usize) -> Response<Body> {
    let body = request.into_body().map_err(io::Error::other).boxed();
    Response::builder()
        .header("trailer", "x-sum")
        .body(body)
        .unwrap()
}

#[tokio::test]
async fn the_request_target_is_sent_untouched() {
    let upstream = Upstream::start(describe).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    for line in [
        "GET //a/../b%2f%2F/./c;x?q=a+b%20&&q=",
        "GET /a?",
        "OPTIONS *",
    ] {
        let seen = proxy
            .raw(&format!(
                "{line} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n\r\n"
            ))
            .await;
        assert!(
            seen.contains(&format!("\r\n\r\n{line} HTTP/1.1\n")),
            "{seen}"
        );
    }
}

#[tokio::test]
async fn a_request_cannot_choose_another_upstream() {
    let (upstream, other) = (Upstream::always(200).await, Upstream::always(200).await);
    let proxy = Proxy::start(QUICK, &upstream.url, &["--preserve-host"]).await;
    let host = other.url.trim_start_matches("http://");
    proxy
        .raw(&format!(
            "GET / HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n"
        ))
        .await;
    let tunnel = proxy
        .raw(&format!(
            "CONNECT {host} HTTP/1.1\r\nhost: {host}\r\nconnection: close\r\n\r\n"
        ))
        .await;
    assert!(tunnel.starts_with("HTTP/1.1 501"), "{tunnel}");
    assert_eq!((upstream.requests(), other.requests()), (1, 0));
}

#[tokio::test]
async fn hop_by_hop_headers_and_our_own_stop_at_the_proxy() {
    let upstream = Upstream::start(|request, n| async move {
        let mut response = describe(request, n).await;
        for (name, value) in [
            ("connection", "x-private"),
            ("x-private", "1"),
            ("set-cookie", "a"),
            ("set-cookie", "b"),
        ] {
            response.headers_mut().append(name, value.parse().unwrap());
        }
        response
    })
    .await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let dropped = [
        "x-hop",
        "keep-alive",
        "proxy-authorization",
        "upgrade",
        "te",
        "ballast-subject",
        "ballast-run-id",
    ];
    let request = proxy
        .request("GET", "/")
        .header("connection", "X-Hop")
        .header("authorization", "secret");
    let response = send(
        dropped
            .iter()
            .fold(request, |request, name| request.header(*name, "1")),
        full(""),
    )
    .await;

    assert_eq!(summary(&response), "200 1 -");
    assert!(!response.headers().contains_key("x-private"));
    assert_eq!(response.headers().get_all("set-cookie").iter().count(), 2);
    let seen = text(response.into_body()).await;
    assert!(seen.contains("authorization: \"secret\""), "{seen}");
    for name in dropped.iter().chain(&["connection", "transfer-encoding"]) {
        assert!(!seen.contains(&format!("\n{name}:")), "{seen}");
    }
}

#[tokio::test]
async fn the_host_is_the_upstreams_unless_it_is_preserved() {
    let upstream = Upstream::start(describe).await;
    let own = upstream.url.trim_start_matches("http://");
    for (args, sent, expected) in [
        (&[][..], "bucket.test", format!("host: \"{own}\"")),
        (
            &["--preserve-host"],
            "bucket.test:9000",
            "host: \"bucket.test:9000\"".to_owned(),
        ),
        (
            &["--preserve-host"],
            "bucket.test:80",
            "host: \"bucket.test:80\"".to_owned(),
        ),
        (
            &["--preserve-host", "--http2"],
            "bucket.test",
            "GET http://bucket.test/ HTTP/2.0".to_owned(),
        ),
    ] {
        let proxy = Proxy::start(QUICK, &upstream.url, args).await;
        let seen = text(
            send(proxy.request("GET", "/").header("host", sent), full(""))
                .await
                .into_body(),
        )
        .await;
        assert!(seen.contains(&expected), "{args:?}: {seen}");
    }
}

#[tokio::test]
async fn an_http2_caller_reaches_an_http1_upstream_and_grpc_stays_on_http2() {
    let upstream = Upstream::start(describe).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &["--threads", "1"]).await;
    let request = || proxy.request("POST", "/a").version(Version::HTTP_2);
    let seen = text(
        send(
            request().header("cookie", "a=1").header("cookie", "b=2"),
            full("hi"),
        )
        .await
        .into_body(),
    )
    .await;
    assert!(
        seen.starts_with("POST /a HTTP/1.1")
            && seen.contains("\"a=1; b=2\"")
            && seen.ends_with("hi"),
        "{seen}"
    );
    let seen = text(
        send(
            request().header("content-type", "application/grpc"),
            full(""),
        )
        .await
        .into_body(),
    )
    .await;
    assert!(seen.contains("/a HTTP/2.0"), "{seen}");
}

#[tokio::test]
async fn a_chunked_get_keeps_its_body_and_another_coding_is_refused() {
    let upstream = Upstream::start(describe).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    let request = |coding| {
        format!(
            "GET / HTTP/1.1\r\nconnection: close\r\ntransfer-encoding: {coding}\r\n\r\n2\r\nhi\r\n0\r\n\r\n"
        )
    };
    assert!(proxy.raw(&request("chunked")).await.ends_with("\n\nhi"));
    assert!(
        proxy
            .raw(&request("gzip, chunked"))
            .await
            .starts_with("HTTP/1.1 501")
    );
}

#[tokio::test]
async fn bodies_stream_both_ways_with_their_trailers() {
    let upstream = Upstream::start(echo).await;
    for args in [&[][..], &["--http2"]] {
        let proxy = Proxy::start(QUICK, &upstream.url, args).await;
        for version in [Version::HTTP_11, Version::HTTP_2] {
            let (mut upload, body) = stream();
            upload.send_data("one".into()).await.unwrap();
            let request = proxy
                .request("PUT", "/")
                .version(version)
                .header("te", "trailers")
                .header("trailer", "x-sum");
            // Each piece comes back before the next is sent, so nothing on the way waits for the end.
            let mut download = send(request, body).await.into_body();
            assert_eq!(next_chunk(&mut download).await, "one");
            upload.send_data("two".into()).await.unwrap();
            assert_eq!(next_chunk(&mut download).await, "two");
            let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), "6".parse().unwrap())]);
            upload.send_trailers(trailers.clone()).await.unwrap();
            drop(upload);
            assert_eq!(
                download.collect().await.unwrap().trailers(),
                Some(&trailers),
                "{args:?} {version:?}"
            );
        }
    }
}

#[tokio::test]
async fn long_heads_pass_in_both_directions_and_versions() {
    let upstream = Upstream::start(|request, _| async move {
        let mut response = reply(200, "");
        *response.headers_mut() = request.headers().clone();
        response
    })
    .await;
    for args in [&[][..], &["--http2"]] {
        let proxy = Proxy::start(QUICK, &upstream.url, args).await;
        for version in [Version::HTTP_11, Version::HTTP_2] {
            let request = proxy.request("GET", "/").version(version);
            let request = (0..300).fold(request, |request, n| {
                request.header("link", format!("{n:0200}"))
            });
            let response = send(request, full("")).await;
            assert_eq!(
                response.headers().get_all("link").iter().count(),
                300,
                "{args:?} {version:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_request_for_another_host_is_not_given_to_the_upstream() {
    let upstream = Upstream::always(200).await;
    let proxy = Proxy::start(QUICK, &upstream.url, &[]).await;
    for (url, status) in [
        ("http://other.test", 421),
        (&upstream.url, 200),
        (&proxy.url(), 200),
    ] {
        let request = format!("GET {url}/x HTTP/1.1\r\nconnection: close\r\n\r\n");
        let reply = proxy.raw(&request).await;
        assert!(
            reply.starts_with(&format!("HTTP/1.1 {status}")),
            "{url}: {reply}"
        );
    }
    assert_eq!(upstream.requests(), 2);
}
