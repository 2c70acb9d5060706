//! What a breaker learns from the end of a response body.

use std::io::{self, ErrorKind::ConnectionReset};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::time::sleep;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, Http};
use tower_ballast::{CircuitBreakerLayer, Error, ErrorKind, TimeoutLayer};

use crate::scripted::*;

type Client = BoxCloneService<Request<Body>, Response<Body>, Error>;

const POLICY: &str = "timeout.attempt = '5s'
    [breaker]
    failure_threshold = 3
    recovery_timeout = '1m'
    half_open_max_calls = 1
    success_threshold = 1";

/// What the backend sends, and what the caller does with it.
#[derive(Clone, Copy, Debug)]
enum Exchange {
    Whole,
    Cut,
    Stalled,
    Trailers {
        grpc_status: u16,
    },
    Dropped,
    /// The caller starts to read after the deadline, and the data is there.
    ReadLate,
    /// The same, but the data is sent only once it is asked for.
    AskedLate,
    /// The body never ends, and the caller keeps it.
    Held {
        status: u16,
    },
}

use Exchange::*;

impl Exchange {
    fn request(self) -> Request<Body> {
        match self {
            Trailers { .. } => with_header(post(""), "content-type", "application/grpc"),
            // A failed head would be retried, were it safe.
            Held { .. } => post(""),
            _ => get(),
        }
    }

    fn reply(self) -> Reply {
        let data = || io::Result::Ok(Frame::data(Bytes::from("data")));
        let at_once = |frames: Vec<_>| Body::new(StreamBody::new(stream::iter(frames)));
        let body = match self {
            Whole | Dropped | AskedLate => drip(pieces(3, 10), ms(10)),
            Cut => drip(vec![Ok("half".into()), Err(ConnectionReset.into())], ms(10)),
            Stalled => drip(pieces(1, 10), FOREVER),
            ReadLate => at_once(vec![data(), data(), data()]),
            Held { status } => return reply(status, &[], drip(pieces(1, 10), FOREVER)),
            Trailers { grpc_status } => {
                let mut trailers = HeaderMap::new();
                trailers.insert("grpc-status", grpc_status.into());
                let body = at_once(vec![data(), Ok(Frame::trailers(trailers))]);
                return reply(200, &[("content-type", "application/grpc")], body);
            }
        };
        reply(200, &[], body)
    }

    /// Gives back a body that the caller keeps.
    async fn run(self, client: &Client) -> Option<Body> {
        let response = client.clone().oneshot(self.request()).await;
        let mut body = response.expect("the breaker opened early").into_body();
        match self {
            Held { .. } => return Some(body),
            Dropped => drop(body.frame().await),
            Whole | Trailers { .. } => drop(body.collect().await.unwrap()),
            Cut | Stalled => drop(body.collect().await.unwrap_err()),
            ReadLate | AskedLate => {
                sleep(secs(6)).await;
                body.collect().await.unwrap_err();
            }
        }
        None
    }
}

/// The same breaker and limit in each form, over a backend that plays `script` and is then well.
fn clients(script: &[Exchange]) -> [(&'static str, Client, Log<Visit>); 3] {
    let backend = || {
        let script = script.to_vec();
        upstream(move |n| script.get(n).unwrap_or(&Whole).reply())
    };
    let breaker = || {
        CircuitBreakerLayer::new(Http::new())
            .failure_threshold(3)
            .recovery_timeout(secs(60))
            .half_open_max_calls(1)
            .success_threshold(1)
    };
    let timeout = TimeoutLayer::new(secs(5)).propagate(Http::new());
    let adapter = Http::new().adapter();
    let [(a, a_log), (b, b_log), (c, c_log)] = [backend(), backend(), backend()];
    let stack = Client::new(policy(POLICY).http_client().layer(a));
    let above = Client::new(breaker().layer(timeout.layer(adapter.layer(b))));
    let below = Client::new(timeout.layer(breaker().layer(adapter.layer(c))));
    [
        ("a policy's stack", stack, a_log),
        ("a breaker above a timeout", above, b_log),
        ("a breaker below a timeout", below, c_log),
    ]
}

async fn is_open(client: &Client) -> bool {
    let result = client.clone().oneshot(get()).await;
    result.is_err_and(|error| error.kind() == ErrorKind::BreakerOpen)
}

async fn assert_open_after(script: &[Exchange], expected: bool) {
    for (form, client, log) in clients(script) {
        let mut kept = Vec::new();
        for exchange in script {
            kept.push(exchange.run(&client).await);
        }
        assert_eq!(log.count(), script.len(), "{form} retried in {script:?}");
        assert_eq!(is_open(&client).await, expected, "{form} after {script:?}");
    }
}

/// It adds nothing to a run of failures, and it ends one.
async fn assert_success(exchange: Exchange) {
    assert_open_after(&[exchange; 4], false).await;
    assert_open_after(&[Cut, Cut, exchange, Cut, Cut], false).await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_cuts_every_body_opens_the_breaker() {
    assert_open_after(&[Cut; 3], true).await;
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_stalls_in_every_body_opens_the_breaker() {
    assert_open_after(&[Stalled; 3], true).await;
}

#[tokio::test(start_paused = true)]
async fn trailers_that_say_unavailable_open_the_breaker() {
    assert_open_after(&[Trailers { grpc_status: 14 }; 3], true).await;
}

#[tokio::test(start_paused = true)]
async fn trailers_that_blame_the_caller_do_not() {
    assert_open_after(&[Trailers { grpc_status: 3 }; 4], false).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_that_ends_well_is_a_success() {
    assert_success(Whole).await;
    assert_success(Trailers { grpc_status: 0 }).await;
}

#[tokio::test(start_paused = true)]
async fn a_dropped_body_counts_as_its_head_did() {
    assert_success(Dropped).await;
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_is_not_the_backends_fault() {
    assert_success(ReadLate).await;
    assert_success(AskedLate).await;
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_still_open_has_proved_nothing() {
    assert_open_after(&[Cut, Cut, Held { status: 200 }, Cut], true).await;
}

#[tokio::test(start_paused = true)]
async fn a_failed_head_counts_at_once() {
    assert_open_after(&[Held { status: 500 }; 3], true).await;
}

#[tokio::test(start_paused = true)]
async fn a_probe_closes_the_breaker_at_its_head() {
    let (failure, stream) = (Held { status: 500 }, Held { status: 200 });
    for (form, client, _) in clients(&[failure, failure, failure, stream]) {
        for _ in 0..3 {
            failure.run(&client).await;
        }
        assert!(is_open(&client).await, "{form}");
        sleep(secs(120)).await;
        let _still_streaming = stream.run(&client).await;
        assert!(!is_open(&client).await, "{form}");
    }
}
