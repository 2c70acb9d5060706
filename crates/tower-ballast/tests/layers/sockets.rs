//! hyper's client and server around the stacks, over loopback.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::{Router, routing::any};
use http::{Request, Response, StatusCode};
use hyper::server::conn::http1;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Effect, Stop};

use crate::scripted::*;

fn plain() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .build_http()
}

fn guarded() -> HttpClient<Client<HttpConnector, Body>> {
    policy("retry.base_delay = '1ms'\ntimeout.attempt = '1m'")
        .http_client()
        .layer(plain())
}

fn request(method: &str, address: SocketAddr, body: Body) -> Request<Body> {
    Request::builder()
        .method(method)
        .uri(format!("http://{address}/"))
        .body(body)
        .unwrap()
}

/// Gives each connection to `serve`.
async fn listen<F>(serve: impl Fn(TcpStream) -> F + Send + 'static) -> SocketAddr
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(serve(stream));
        }
    });
    address
}

async fn serve(app: Router) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

async fn read_head(stream: &mut TcpStream) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
}

#[tokio::test]
async fn a_new_connection_for_each_request_still_meets_one_breaker() {
    let log = Log::new();
    let seen = log.clone();
    let handler = move || async move {
        seen.push(());
        StatusCode::INTERNAL_SERVER_ERROR
    };
    let layer = policy("breaker.on_open = 'refuse'").http_server();
    let address = serve(Router::new().route("/", any(handler)).layer(layer)).await;
    for expected in [500, 500, 500, 500, 500, 503, 503, 503] {
        let response = plain()
            .request(request("GET", address, Body::empty()))
            .await
            .unwrap();
        assert_eq!(response.status(), expected);
    }
    assert_eq!(log.count(), 5);
}

#[tokio::test]
async fn a_plain_hyper_service_is_served_with_no_glue_and_gets_a_replayed_upload() {
    let attempts = Log::new();
    let echo = hyper::service::service_fn(move |request: Request<Body>| {
        let status = if attempts.push(()) == 0 { 503 } else { 200 };
        async move {
            let body = Body::from(request.into_body().bytes(1 << 20).await.unwrap());
            Ok::<_, Infallible>(Response::builder().status(status).body(body).unwrap())
        }
    });
    let service = policy("").http_server().around_hyper(echo);
    let address = listen(move |stream| {
        http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone())
    });

    let upload = request("PUT", address.await, drip(pieces(20, 9_000), ms(0)));
    let response = guarded().oneshot(upload).await.unwrap();
    assert_eq!(report(&response).attempts(), 2);
    assert!(response.into_body().bytes(1 << 20).await.unwrap() == joined(pieces(20, 9_000)));
}

#[tokio::test]
async fn a_refused_post_is_retried_and_one_dropped_after_sending_is_not() {
    // Bound but not listening, so the port refuses and nobody else can take it.
    let closed = TcpSocket::new_v4().unwrap();
    closed.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let post = |address| guarded().oneshot(request("POST", address, Body::empty()));
    let error = post(closed.local_addr().unwrap()).await.unwrap_err();
    assert_eq!((error.attempts(), error.effect()), (5, Effect::NotApplied));

    let drops = listen(|mut stream| async move { read_head(&mut stream).await }).await;
    let error = post(drops).await.unwrap_err();
    assert_eq!((error.attempts(), error.is_outcome_unknown()), (1, true));
    let error = guarded()
        .oneshot(request("GET", drops, Body::empty()))
        .await
        .unwrap_err();
    assert_eq!(
        (error.attempts(), error.failure().code()),
        (5, "ConnectionResetError")
    );
}

#[tokio::test]
async fn a_bad_url_gets_one_attempt() {
    for url in ["ftp://127.0.0.1/", "https://127.0.0.1/", "/no/host"] {
        let error = guarded()
            .oneshot(Request::get(url).body(Body::empty()).unwrap())
            .await
            .unwrap_err();
        assert_eq!(
            (error.attempts(), error.stop()),
            (1, Some(Stop::Permanent)),
            "{url}"
        );
        assert_eq!(error.effect(), Effect::NotApplied);
    }
}

#[tokio::test]
async fn a_request_body_that_fails_is_not_the_backends_fault() {
    let address =
        listen(|mut stream| async move { stream.read_to_end(&mut Vec::new()).await }).await;
    let body = drip(
        vec![
            Ok("half".into()),
            Err(std::io::ErrorKind::ConnectionReset.into()),
        ],
        ms(1),
    );
    let error = guarded()
        .oneshot(request("PUT", address, body))
        .await
        .unwrap_err();
    assert_eq!(
        (error.attempts(), error.failure().counts_against_backend()),
        (1, false)
    );
}

/// A server whose handler relays `upstream` through the client stack.
async fn relay(upstream: SocketAddr) -> SocketAddr {
    let client = guarded();
    let handler = move || client.oneshot(request("GET", upstream, Body::empty()));
    serve(
        Router::new()
            .route("/", any(handler))
            .layer(policy("timeout.attempt = '1m'").http_server()),
    )
    .await
}

#[tokio::test]
async fn a_cut_chunked_reply_is_relayed_without_a_final_chunk() {
    let (cut, cut_now) = tokio::sync::watch::channel(());
    let upstream = listen(move |mut stream| {
        let mut cut_now = cut_now.clone();
        async move {
            read_head(&mut stream).await;
            let start = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n";
            stream.write_all(start).await.unwrap();
            cut_now.changed().await
        }
    });
    let mut caller = TcpStream::connect(relay(upstream.await).await)
        .await
        .unwrap();
    caller
        .write_all(b"GET / HTTP/1.1\r\nhost: relay\r\n\r\n")
        .await
        .unwrap();
    read_head(&mut caller).await;
    cut.send(()).unwrap();
    let mut body = String::new();
    caller.read_to_string(&mut body).await.unwrap();
    assert_eq!(body, "4\r\nhalf\r\n");
}

#[tokio::test]
async fn a_caller_that_hangs_up_cancels_the_upstream_call_and_no_retry_follows() {
    let (tell, mut told) = mpsc::unbounded_channel();
    let upstream = listen(move |mut stream| {
        let tell = tell.clone();
        async move {
            read_head(&mut stream).await;
            tell.send("asked").unwrap();
            let _ = stream.read_u8().await;
            tell.send("cancelled").unwrap();
        }
    });
    let mut caller = TcpStream::connect(relay(upstream.await).await)
        .await
        .unwrap();
    caller
        .write_all(b"GET / HTTP/1.1\r\nhost: relay\r\n\r\n")
        .await
        .unwrap();
    assert_eq!(told.recv().await, Some("asked"));
    drop(caller);
    assert_eq!(told.recv().await, Some("cancelled"));
    assert!(
        tokio::time::timeout(ms(100), told.recv()).await.is_err(),
        "a retry followed"
    );
}
