//! The headers that the layers read and write, and what a message's head plainly says.

use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};

pub(super) static REQUEST_TIMEOUT: HeaderName = HeaderName::from_static("x-request-timeout-ms");
pub(super) static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
pub(super) static CONNECT_TIMEOUT: HeaderName = HeaderName::from_static("connect-timeout-ms");
pub(super) static ENVOY_TIMEOUT: HeaderName =
    HeaderName::from_static("x-envoy-expected-rq-timeout-ms");
pub(super) static SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
pub(super) static STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");
pub(super) static IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub(super) static REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
pub(super) static ATTEMPTS: HeaderName = HeaderName::from_static("ballast-attempts");
pub(super) static EFFECT: HeaderName = HeaderName::from_static("ballast-effect");
/// What a problem document of ours has as its `code`.
pub(super) static CODE: HeaderName = HeaderName::from_static("ballast-code");

#[inline]
pub(super) fn is_failure(status: StatusCode) -> bool {
    status.is_client_error() || status.is_server_error()
}

/// For a header that is mostly absent: one pass over the names costs less than hashing it.
#[inline]
pub(super) fn rare<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a HeaderValue> {
    let is_there = headers.keys().any(|each| each == name);
    is_there.then(|| headers.get(name))?
}

/// A header's first value, trimmed, if it is text. Most that are asked for are [`rare`].
pub(super) fn text(headers: &HeaderMap, name: impl AsRef<str>) -> Option<&str> {
    let is_asked = |each: &&HeaderName| each.as_str().eq_ignore_ascii_case(name.as_ref());
    Some(
        headers
            .get(headers.keys().find(is_asked)?)?
            .to_str()
            .ok()?
            .trim(),
    )
}

/// A header that says `true` or `false`.
pub(super) fn flag(headers: &HeaderMap, name: &HeaderName) -> Option<bool> {
    text(headers, name)?.to_ascii_lowercase().parse().ok()
}

/// Whether the message is gRPC or gRPC-Web.
#[inline]
pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let content_type = rare(headers, &http::header::CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// Whether the body is a series of events, each of which its reader wants at once.
pub(super) fn is_live_stream(headers: &HeaderMap) -> bool {
    let kind = text(headers, http::header::CONTENT_TYPE).unwrap_or_default();
    let has = |sign: &&str| {
        let mut parts = kind.as_bytes().windows(sign.len());
        parts.any(|part| part.eq_ignore_ascii_case(sign.as_bytes()))
    };
    [
        "event-stream",
        "ndjson",
        "jsonl",
        "json-seq",
        "jolt",
        "grpc",
    ]
    .iter()
    .any(has)
}
