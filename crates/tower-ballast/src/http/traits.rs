//! What may tell one kind of HTTP request from another.

use http::Request;

use super::model::ModelCall;
use crate::protocol::Traits;

/// Each is a trait of its own, so that an id in one segment does not hide the route in another. The
/// last stands for the rest of the path.
const SEGMENTS: [&str; 7] = ["/0", "/1", "/2", "/3", "/4", "/5", "/6"];
/// A longer query must leave room for the headers.
const MAX_PARAMETERS: usize = 12;

/// These follow from the one call, the time, the attempt or the body's size, and say nothing of the
/// kind of call.
const INCIDENTAL: [&str; 13] = [
    "idempotency-key",
    "traceparent",
    "x-request-id",
    "content-length",
    "date",
    "x-amz-date",
    "x-ms-date",
    "x-request-timeout-ms",
    "x-envoy-expected-rq-timeout-ms",
    "connect-timeout-ms",
    "grpc-timeout",
    "grpc-previous-rpc-attempts",
    "x-stainless-retry-count",
];

pub(super) fn add<B>(request: &Request<B>, traits: &mut Traits) {
    traits.add(":method", request.method().as_str());
    if let Some(model) = request.extensions().get().and_then(ModelCall::model) {
        traits.add(":model", model);
    }
    let path = request.uri().path().trim_start_matches('/');
    for (name, segment) in SEGMENTS.iter().zip(path.splitn(SEGMENTS.len(), '/')) {
        traits.add(name, segment);
    }
    let parameters = request
        .uri()
        .query()
        .into_iter()
        .flat_map(|it| it.split('&'));
    for parameter in parameters.take(MAX_PARAMETERS) {
        let (name, value) = parameter.split_once('=').unwrap_or(("?", parameter));
        traits.add(name, value);
    }
    for (name, value) in request.headers() {
        if !INCIDENTAL.contains(&name.as_str()) {
            traits.add(name, value);
        }
    }
}
