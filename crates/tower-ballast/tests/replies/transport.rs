//! What hyper-util's client shows of a request that got no reply.

use std::future::{Pending, pending};
use std::io;

use http::{Request, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{HttpConnector, capture_connection, dns::Name};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{Effect, ErrorKind};

use crate::script::{request, service};

const THRICE: &str = "retry = { max_attempts = 3, base_delay = '1ms' }\n";

#[tokio::test(start_paused = true)]
async fn a_post_that_times_out_while_connecting_was_not_applied() {
    let connect = |_: Uri| -> Pending<io::Result<TokioIo<TcpStream>>> { pending() };
    let plain = Client::builder(TokioExecutor::new()).build(service_fn(connect));
    let layer = service(THRICE).http_client();
    let post = || request("POST /pay", &[]);

    let error = layer
        .layer(plain.clone())
        .oneshot(post())
        .await
        .unwrap_err();
    let seen = (error.kind(), error.effect(), error.attempts());
    assert_eq!(seen, (ErrorKind::Timeout, Effect::NotApplied, 3));

    // Nothing is claimed of code that may have sent something else, or of a request that is not watched.
    let layer = service(THRICE).http_client();
    let client = plain.clone();
    let wrapped = service_fn(move |request: Request<Body>| client.clone().oneshot(request));
    let stripped = plain.clone().map_request(|mut request: Request<Body>| {
        request.extensions_mut().clear();
        request
    });
    let mut captured = post();
    let _own = capture_connection(&mut captured);
    for error in [
        layer.layer(wrapped).oneshot(post()).await.unwrap_err(),
        layer.layer(stripped).oneshot(post()).await.unwrap_err(),
        layer.layer(plain).oneshot(captured).await.unwrap_err(),
    ] {
        assert_eq!((error.effect(), error.attempts()), (Effect::Unknown, 1));
    }
}

async fn listen() -> (TcpListener, Request<Body>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/pay", listener.local_addr().unwrap());
    (listener, Request::post(url).body(Body::empty()).unwrap())
}

#[tokio::test]
async fn a_post_that_times_out_on_a_connection_is_unknown() {
    let (listener, post) = listen().await;
    let plain = Client::builder(TokioExecutor::new()).build_http();
    let call = tokio::spawn(service(THRICE).http_client().layer(plain).oneshot(post));
    let (mut socket, _) = listener.accept().await.unwrap();
    socket.read_u8().await.unwrap();
    tokio::time::pause();
    let error = call.await.unwrap().unwrap_err();
    let seen = (error.kind(), error.effect(), error.attempts());
    assert_eq!(seen, (ErrorKind::Timeout, Effect::Unknown, 1));
}

/// Reads HTTP/2 up to the first request, sends a `GOAWAY`, and closes.
async fn go_away(mut socket: TcpStream, last_stream: u8, code: u8) -> io::Result<()> {
    const HEADERS: u8 = 1;
    let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
    socket.write_all(&settings).await?;
    socket.read_exact(&mut [0; 24]).await?;
    let mut head = [0; 9];
    while head[3] != HEADERS {
        socket.read_exact(&mut head).await?;
        let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
        socket.read_exact(&mut vec![0; length as usize]).await?;
    }
    let frame = [
        0,
        0,
        8,
        7,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        0,
        last_stream,
        0,
        0,
        0,
        code,
    ];
    socket.write_all(&frame).await?;
    socket.shutdown().await?;
    socket.read_to_end(&mut Vec::new()).await.map(drop)
}

#[tokio::test]
async fn a_goaway_with_any_code_frees_only_the_streams_after_its_last() {
    for code in [0, 2, 11] {
        for (last_stream, effect) in [(0, Effect::NotApplied), (1, Effect::Unknown)] {
            let (listener, post) = listen().await;
            tokio::spawn(
                async move { go_away(listener.accept().await?.0, last_stream, code).await },
            );
            let plain = Client::builder(TokioExecutor::new())
                .http2_only(true)
                .build_http();
            let client = service("retry.max_attempts = 1").http_client().layer(plain);
            let error = client.oneshot(post).await.unwrap_err();
            assert_eq!(error.effect(), effect, "code {code}: {error:#}");
            assert!(error.failure().is_transient(), "code {code}: {error:#}");
        }
    }
}

// hyper shows the next three only in its errors' text, which is no API. Each test fails if it changes.

#[tokio::test]
async fn a_post_that_a_closed_connection_gives_back_was_not_applied() {
    let (listener, post) = listen().await;
    let listener = std::sync::Arc::new(listener);
    let closed = service_fn(move |_: Uri| {
        let listener = listener.clone();
        Box::pin(async move {
            let socket = TcpStream::connect(listener.local_addr()?).await?;
            drop(listener.accept().await?);
            socket.readable().await?;
            io::Result::Ok(TokioIo::new(socket))
        })
    });
    let plain = Client::builder(TokioExecutor::new()).build(closed);
    let client = service("retry.max_attempts = 1").http_client().layer(plain);
    let error = client.oneshot(post).await.unwrap_err();
    let seen = (error.failure().code(), error.effect());
    assert_eq!(seen, ("ConnectError", Effect::NotApplied), "{error:#}");
}

#[tokio::test]
async fn a_name_that_cannot_be_looked_up_is_tried_again() {
    type Addresses = std::vec::IntoIter<std::net::SocketAddr>;
    let resolver = service_fn(|_: Name| {
        std::future::ready(Err::<Addresses, _>(io::Error::other("no answer")))
    });
    let plain =
        Client::builder(TokioExecutor::new()).build(HttpConnector::new_with_resolver(resolver));
    let post = Request::post("http://api.test/")
        .body(Body::empty())
        .unwrap();
    let error = service(THRICE)
        .http_client()
        .layer(plain)
        .oneshot(post)
        .await
        .unwrap_err();
    assert_eq!(
        (error.effect(), error.attempts()),
        (Effect::NotApplied, 3),
        "{error:#}"
    );
}

#[tokio::test]
async fn a_request_body_that_fails_on_http2_is_not_the_backends_fault() {
    let (listener, post) = listen().await;
    tokio::spawn(async move {
        let mut connection = h2::server::handshake(listener.accept().await.unwrap().0)
            .await
            .unwrap();
        let _unanswered = connection.accept().await;
        connection.accept().await;
    });
    let broken = futures_util::stream::once(async {
        tokio::task::yield_now().await;
        Err::<http_body::Frame<bytes::Bytes>, _>(io::Error::from(io::ErrorKind::ConnectionReset))
    });
    let post = post.map(|_| Body::new(http_body_util::StreamBody::new(broken)));
    let plain = Client::builder(TokioExecutor::new())
        .http2_only(true)
        .build_http();
    let error = service(THRICE)
        .http_client()
        .layer(plain)
        .oneshot(post)
        .await
        .unwrap_err();
    assert_eq!(
        (error.failure().code(), error.attempts()),
        ("InvalidRequest", 1),
        "{error:#}"
    );
}
