//! A GET by hyper's client over loopback, with the stack from a policy and without.

mod rounds;

use std::convert::Infallible;
use std::fmt::Debug;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use http::{HeaderName, HeaderValue, Request, Response, StatusCode, Uri};
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::{Body, Bytes, Incoming};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tokio::runtime::{Builder, Runtime};
use tower::{Layer, Service, ServiceExt};
use tower_ballast::{BoxError, Policies};

const TARGET: f64 = 1.05;
const ANSWER: &[u8] = br#"{"city":"Oslo","celsius":4.5,"sky":"overcast"}"#;

fn main() -> Result<ExitCode, BoxError> {
    let (rounds, calls) = if rounds::is_benchmark() {
        (101, 384)
    } else {
        (1, 64)
    };
    let here = Builder::new_current_thread().enable_all().build()?;
    let apart = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()?;
    let policies = Policies::parse("weather", "preset = 'http-api'")?;
    let stack = policies.service("weather")?.http_client();

    println!("µs per GET, median of {rounds} rounds\n");
    println!(
        "| Server | In flight | Without | With the stack | Ratio | A timer and the header alone |"
    );
    println!("| --- | --- | --- | --- | --- | --- |");
    let mut met = true;
    for (place, runtime) in [("on its own thread", &apart), ("on the client's", &here)] {
        let uri = serve(runtime)?;
        for in_flight in [1, 64] {
            let mut connector = HttpConnector::new();
            connector.set_nodelay(true);
            // Both sides use this one pool, and so the very same connections.
            let bare = Client::builder(TokioExecutor::new()).build(connector);
            let stacked = stack.layer(bare.clone());
            let each = calls / in_flight;
            let times = rounds::compare(
                rounds,
                || micros_per_call(&here, &bare, &uri, in_flight, each),
                || micros_per_call(&here, &stacked, &uri, in_flight, each),
            );
            let least = timer_and_header(bare.clone());
            let floor = rounds::compare(
                rounds,
                || micros_per_call(&here, &bare, &uri, in_flight, each),
                || micros_per_call(&here, &least, &uri, in_flight, each),
            );
            println!(
                "| {place} | {in_flight} | {:.1} | {:.1} | {:.3} | {:.3} |",
                times.base, times.other, times.ratio, floor.ratio
            );
            met &= times.ratio <= TARGET;
        }
    }
    Ok(rounds::verdict(met))
}

/// The least that any client with a deadline does: it arms a timer, and tells the server.
fn timer_and_header(
    client: Client<HttpConnector, Empty<Bytes>>,
) -> impl Service<
    Request<Empty<Bytes>>,
    Response = Response<Incoming>,
    Error = hyper_util::client::legacy::Error,
    Future: Send,
> + Clone {
    const NAME: HeaderName = HeaderName::from_static("x-request-timeout-ms");
    const VALUE: HeaderValue = HeaderValue::from_static("5000");
    tower::service_fn(move |mut request: Request<Empty<Bytes>>| {
        request.headers_mut().insert(NAME, VALUE);
        let response = tokio::time::timeout(Duration::from_secs(5), client.request(request));
        async { response.await.expect("a response in time") }
    })
}

/// Starts a server that does nothing but answer.
fn serve(runtime: &Runtime) -> Result<Uri, BoxError> {
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let uri = format!("http://{}/weather?city=Oslo", listener.local_addr()?).parse()?;
    let answer = service_fn(|_| async {
        let response = Response::builder().header(CONTENT_TYPE, "application/json");
        let response = response.body(Full::new(Bytes::from_static(ANSWER)));
        Ok::<_, Infallible>(response.expect("a valid response"))
    });
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).expect("an open socket");
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
        }
    });
    Ok(uri)
}

fn micros_per_call<S, B>(runtime: &Runtime, client: &S, uri: &Uri, tasks: u32, each: u32) -> f64
where
    S: Service<Request<Empty<Bytes>>, Response = Response<B>> + Clone + Send + 'static,
    S::Future: Send,
    S::Error: Debug + Send,
    B: Body<Data: Send, Error: Debug> + Send,
{
    let spawn = |_| {
        let (mut client, uri) = (client.clone(), uri.clone());
        runtime.spawn(async move {
            for _ in 0..each {
                let ready = client.ready().await.expect("a ready client");
                let response = ready.call(get(&uri)).await.expect("a response");
                assert_eq!(response.status(), StatusCode::OK);
                let body = response.into_body().collect().await.expect("a whole body");
                assert_eq!(body.to_bytes(), ANSWER);
            }
        })
    };
    let start = Instant::now();
    for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
        runtime.block_on(task).expect("no task panics");
    }
    start.elapsed().as_secs_f64() * 1e6 / f64::from(tasks * each)
}

fn get(uri: &Uri) -> Request<Empty<Bytes>> {
    Request::get(uri)
        .header(ACCEPT, "application/json")
        .header(USER_AGENT, "bench/1.0")
        .header(AUTHORIZATION, "Bearer 0123456789abcdef")
        .body(Empty::new())
        .expect("a valid request")
}
