//! Time limits while a request's body is being sent.

use std::convert::Infallible;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep, timeout};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::http::{Body, Http};
use tower_ballast::{Context, Error, TimeoutLayer};

use crate::scripted::*;

const LIMITS: &str = "timeout = { attempt = '3s', total = '5s', idle = '4s' }\n";
const ONCE: &str = "retry.max_attempts = 1\n";

type Backend = BoxCloneService<Request<Body>, Response<Body>, Error>;

/// Takes `pace` over each piece, and answers `status` when it has `thought` after the last.
fn backend(pace: Duration, thought: Duration, status: u16) -> Backend {
    BoxCloneService::new(service_fn(move |request: Request<Body>| async move {
        let mut body = request.into_body();
        while let Some(frame) = body.frame().await {
            frame?;
            sleep(pace).await;
        }
        sleep(thought).await;
        let response = Response::builder().status(status);
        Ok(response.body(Body::empty()).unwrap())
    }))
}

fn quick() -> Backend {
    backend(Duration::ZERO, Duration::ZERO, 200)
}

/// Each piece comes after its number of seconds.
fn put(gaps: &[u64]) -> Request<Body> {
    use futures_util::{StreamExt, stream};
    let frames = stream::iter(gaps.to_vec()).then(|gap| async move {
        sleep(secs(gap)).await;
        Ok::<_, Infallible>(http_body::Frame::data(Bytes::from_static(b"x")))
    });
    let body = Body::new(http_body_util::StreamBody::new(frames));
    Request::put("http://node/").body(body).unwrap()
}

/// The status, or 0 for a timeout, and the seconds that the call took.
async fn outcome(call: impl Future<Output = Result<Response<Body>, Error>>) -> (u16, u64) {
    let start = Instant::now();
    let status = call.await.map_or_else(
        |error| {
            assert_eq!(error.kind(), tower_ballast::ErrorKind::Timeout, "{error:#}");
            0
        },
        |response| response.status().as_u16(),
    );
    (status, start.elapsed().as_secs())
}

async fn send(toml: &str, backend: Backend, request: Request<Body>) -> (u16, u64) {
    outcome(policy(toml).http_client().layer(backend).oneshot(request)).await
}

#[tokio::test(start_paused = true)]
async fn a_steady_upload_outlives_both_limits_only_under_an_idle_limit() {
    let steady = || put(&[1, 3, 3, 3, 3]);
    assert_eq!(send(LIMITS, quick(), steady()).await, (200, 13));
    let without = format!("{ONCE}timeout = {{ attempt = '3s', total = '5s' }}");
    assert_eq!(send(&without, quick(), steady()).await, (0, 3));

    let server = policy(LIMITS).http_server().layer(quick());
    assert_eq!(server.oneshot(steady()).await.unwrap().status(), 200);
    let by_hand = ServiceBuilder::new()
        .layer(
            TimeoutLayer::new(secs(3))
                .propagate(Http::new())
                .idle(secs(4)),
        )
        .service(quick());
    assert_eq!(outcome(by_hand.oneshot(steady())).await, (200, 13));
}

#[tokio::test(start_paused = true)]
async fn a_body_in_memory_moves_as_fast_as_the_backend_takes_it() {
    let slow = backend(secs(1), Duration::ZERO, 200);
    let large = post(vec![0; 20 * 64 * 1024]);
    assert_eq!(send(LIMITS, slow, large).await, (200, 20));
}

#[tokio::test(start_paused = true)]
async fn a_stalled_upload_and_a_silent_backend_still_run_out_of_time() {
    let limits = format!("{ONCE}{LIMITS}");
    assert_eq!(send(&limits, quick(), put(&[0, 3, 3, 60])).await, (0, 10));
    let silent = backend(Duration::ZERO, secs(60), 200);
    assert_eq!(send(&limits, silent, put(&[0, 3, 3])).await, (0, 9));
}

#[tokio::test(start_paused = true)]
async fn retries_share_what_the_upload_has_left_of_the_total() {
    let limits = format!("{LIMITS}retry.base_delay = '0s'");
    let failing = backend(Duration::ZERO, secs(2), 503);
    // Two attempts fail in 2 s each, and the third has 1 s.
    assert_eq!(send(&limits, failing, put(&[0, 3, 3])).await, (0, 11));
}

#[tokio::test(start_paused = true)]
async fn an_upload_does_not_outlive_its_callers_deadline() {
    let context = Context::current().with_timeout(secs(8));
    let call = send(LIMITS, quick(), put(&[1; 20]));
    assert_eq!(context.scope(call).await, (0, 8));
}

#[tokio::test(start_paused = true)]
async fn a_long_upload_that_is_given_up_does_not_count_against_the_backend() {
    let breaker = "breaker = { failure_threshold = 1, recovery_timeout = '1h', slow_after = '3s' }";
    let service = policy(&format!("{LIMITS}{breaker}"));
    let client = service.http_client().layer(quick());
    let given_up = timeout(secs(15), client.clone().oneshot(put(&[1; 20])));
    given_up.await.unwrap_err();
    assert_eq!(outcome(client.oneshot(put(&[]))).await, (200, 0));
}
