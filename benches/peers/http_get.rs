//! The allocations that `http_client()` adds to a GET, around a service that answers from memory.

use std::fmt::Debug;

use http::header::{ACCEPT, USER_AGENT};
use http::{HeaderName, HeaderValue, Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::http::Body;

use crate::harness::{Backend, Scenario, allocations_per_call};
use crate::ours;

pub(crate) type Headers = &'static [(HeaderName, HeaderValue)];

pub(crate) static TWO_HEADERS: [(HeaderName, HeaderValue); 2] = [
    (ACCEPT, HeaderValue::from_static("application/json")),
    (USER_AGENT, HeaderValue::from_static("bench/1")),
];

/// For a call that is pending once, and whose response is read to its end.
pub(crate) fn added_allocations(headers: Headers, calls: u64) -> f64 {
    let plain = service_fn(|_: Request<Body>| async {
        let waited = Backend { yields: true }.answer(0).await;
        waited.map(|_| Response::new(String::from("sunny")))
    });
    let guarded = ours::policy().http_client().layer(plain);
    allocations(guarded, headers, calls) - allocations(plain, headers, calls)
}

fn allocations<S, B>(client: S, headers: Headers, calls: u64) -> f64
where
    S: Service<Request<Body>, Response = Response<B>, Error: Debug> + Clone,
    B: BodyExt<Error: Debug>,
{
    let runtime = Scenario::Yield.runtime();
    let get = async |client: &mut S| {
        let mut request = Request::get("http://weather.internal:8080/v1/forecast?days=3");
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let request = request.body(Body::empty()).expect("a valid request");
        let client = client.ready().await.expect("a ready client");
        let response = client.call(request).await.expect("a response");
        let mut body = std::pin::pin!(response.into_body());
        while let Some(frame) = body.frame().await {
            frame.expect("a whole body");
        }
    };
    let make_calls = |calls| {
        let mut client = client.clone();
        runtime.block_on(async {
            for _ in 0..calls {
                get(&mut client).await;
            }
        });
    };
    allocations_per_call(make_calls, calls)
}
