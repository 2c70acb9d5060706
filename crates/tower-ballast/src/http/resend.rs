//! Requests that have been sent before.

use http::HeaderMap;

/// Why a request is not the first of its kind. The adapter notes it on the response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resend {
    /// The caller is retrying by itself, and retries here would multiply with its own.
    ByCaller,
    /// An earlier attempt of this call had the same key, and may still be running.
    WithKey,
}

/// Whether an SDK or a proxy has numbered this request as a retry.
#[inline]
pub(super) fn is_numbered_retry(headers: &HeaderMap) -> bool {
    headers.iter().any(|(name, value)| {
        // The text before the number, and the number of a first try.
        let (label, first) = match name.as_str() {
            "amz-sdk-request" => ("attempt=", 1),
            "x-goog-api-client" => ("gccl-attempt-count/", 1),
            "x-envoy-attempt-count" => ("", 1),
            "x-stainless-retry-count" | "grpc-previous-rpc-attempts" => ("", 0),
            _ => return false,
        };
        let parts = value.to_str().unwrap_or_default().split([';', ' ']);
        parts
            .filter_map(|part| part.strip_prefix(label)?.parse::<u32>().ok())
            .any(|number| number > first)
    })
}
