//! URLs in headers, on their way through the proxy.

use http::{Request, Response};
use hyper::body::Incoming;

use super::rig::{Body, Proxy, QUICK, Upstream, full, reply, send, summary, text};

/// Says what its `Destination` was, and links to `x` beside the request, by its `Host` and by its path.
async fn links(request: Request<Incoming>, _: usize) -> Response<Body> {
    let header = |name| {
        request
            .headers()
            .get(name)
            .map_or("", |it| it.to_str().unwrap())
    };
    let (host, path) = (header("host"), request.uri().path());
    let is_beside = header("destination") == format!("http://{host}{path}/moved");
    let mut response = reply(201, is_beside.to_string());
    for (name, link) in [
        ("location", format!("http://{host}{path}/x")),
        ("content-location", format!("{path}/x")),
    ] {
        response.headers_mut().insert(name, link.parse().unwrap());
    }
    response
}

#[tokio::test]
async fn links_are_mapped_both_ways_whichever_replica_answers() {
    let (one, other) = (Upstream::start(links).await, Upstream::start(links).await);
    let replica = format!("{}/other", other.url);
    let policy = format!("{QUICK}proxy.path_prefix = '/dav'");
    for flags in [
        &[][..],
        &["--preserve-host"],
        &["--upstream", &replica],
        &["--upstream", &replica, "--preserve-host"],
    ] {
        let proxy = Proxy::start(&policy, &format!("{}/v1", one.url), flags).await;
        let before = [one.requests(), other.requests()];
        while one.requests() == before[0] || (flags.len() > 1 && other.requests() == before[1]) {
            let moved = format!("{}/dav/a/moved", proxy.url());
            let response = send(
                proxy.request("MOVE", "/dav/a").header("destination", moved),
                full(""),
            )
            .await;
            assert_eq!(
                response.headers()["location"],
                format!("{}/dav/a/x", proxy.url()),
                "{flags:?}"
            );
            assert_eq!(
                response.headers()["content-location"],
                "/dav/a/x",
                "{flags:?}"
            );
            assert_eq!(text(response.into_body()).await, "true", "{flags:?}");
        }
        for outside in ["/other/a", "/dav/../a"] {
            let response = send(
                proxy
                    .request("MOVE", "/dav/a")
                    .header("destination", outside),
                full(""),
            )
            .await;
            assert_eq!(summary(&response), "502 0 not-applied");
        }
    }
}

#[tokio::test]
async fn a_grpc_web_caller_is_refused_in_its_own_content_type() {
    let upstream = Upstream::always(200).await;
    let policy = "proxy.path_prefix = '/a'\ngovernance.require = ['masked']";
    let proxy = Proxy::start(policy, &upstream.url, &[]).await;
    for content_type in ["application/grpc-web+proto", "application/grpc-web-text"] {
        // By the policy, and by the proxy itself.
        for (path, status) in [("/a/b.C/D", "7"), ("/b.C/D", "12")] {
            let response = send(
                proxy
                    .request("POST", path)
                    .header("content-type", content_type),
                full(""),
            )
            .await;
            assert_eq!(response.headers()["content-type"], content_type);
            assert_eq!(response.headers()["grpc-status"], status);
        }
    }
}
