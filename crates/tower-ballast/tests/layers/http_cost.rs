//! The allocations that `http_client()` adds to a successful GET.

use std::fmt::Debug;
use std::pin::pin;

use axum::{Router, routing::get};
use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Empty};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use tokio::runtime::{Builder, Runtime};
use tower::{Layer, Service, ServiceExt};

use crate::scripted::policy;

const CALLS: u64 = 100;
const HEADERS: [(&str, &str); 8] = [
    ("accept", "application/json"),
    ("user-agent", "test/1.0"),
    ("authorization", "Bearer 0123456789abcdef"),
    ("x-request-id", "7f3c9a1e-52b4-4d0e-9c1a-0b8e6f2d4a57"),
    ("accept-encoding", "gzip"),
    ("accept-language", "nb, en"),
    ("if-none-match", "\"v17\""),
    ("x-tenant", "north"),
];

/// Allocations on this thread in `CALLS` GETs, once the connection and the tables exist.
fn allocations<S, B>(runtime: &Runtime, client: &mut S, uri: &Uri, headers: usize) -> u64
where
    S: Service<Request<Empty<Bytes>>, Response = Response<B>, Error: Debug>,
    B: http_body::Body<Error: Debug>,
{
    let mut make_calls = async |calls| {
        for _ in 0..calls {
            let mut request = Request::get(uri);
            for (name, value) in &HEADERS[..headers] {
                request = request.header(*name, *value);
            }
            let request = request.body(Empty::new()).unwrap();
            let response = client.ready().await.unwrap().call(request).await.unwrap();
            let body = response.into_body().collect().await.unwrap();
            assert_eq!(body.to_bytes(), "overcast");
        }
    };
    runtime.block_on(make_calls(5));
    // Pinned here, because a debug build of tokio would box a future of this size.
    let counted = pin!(make_calls(CALLS));
    allocation_counter::measure(|| runtime.block_on(counted)).count_total
}

/// What the stack adds to one GET, for each number of headers from none to all.
fn added(toml: &str) -> Vec<i64> {
    // The server has a thread of its own, so that what it allocates is not counted.
    let server = Builder::new_multi_thread()
        .worker_threads(1)
        .enable_all()
        .build()
        .unwrap();
    let listener = server
        .block_on(tokio::net::TcpListener::bind("127.0.0.1:0"))
        .unwrap();
    let uri = format!(
        "http://{}/weather?city=Oslo",
        listener.local_addr().unwrap()
    );
    let uri: Uri = uri.parse().unwrap();
    let app = Router::new().route("/weather", get("overcast"));
    server.spawn(axum::serve(listener, app).into_future());

    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    let mut bare = Client::builder(TokioExecutor::new()).build_http();
    let mut stacked = policy(toml).http_client().layer(bare.clone());
    let difference = |headers| {
        let without = allocations(&runtime, &mut bare, &uri, headers);
        let with = allocations(&runtime, &mut stacked, &uri, headers);
        assert!(without >= CALLS, "the counter sees hyper's own");
        ((with as f64 - without as f64) / CALLS as f64).round() as i64
    };
    (0..=HEADERS.len()).map(difference).collect()
}

#[test]
fn the_stack_adds_at_most_three_allocations_to_a_get() {
    let operation = "operations.forecast.match = { method = 'GET', path = '/weather' }";
    for toml in [
        "",
        "preset = 'http-api'",
        "preset = 's3-metadata'",
        operation,
    ] {
        let added = added(toml);
        assert!(added.iter().all(|count| *count <= 3), "{toml}: {added:?}");
    }
}

#[test]
fn being_ready_to_resume_adds_no_allocation_to_a_get_that_cannot_be_resumed() {
    assert_eq!(added(""), added("http.resume = true"));
}
