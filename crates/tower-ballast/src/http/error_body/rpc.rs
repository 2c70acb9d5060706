//! gRPC's errors as JSON: those of Connect, Twirp, gRPC gateways and Google's APIs.

use std::time::Duration;

use http::StatusCode;
use serde_json::Value;

use super::json;
use crate::http::hint;
use crate::outcome::Failure;

/// The one code whose status claims too much: it also reports a reply that was too large to send.
pub(super) fn failure(status: StatusCode, body: &Value) -> Option<Failure> {
    let exhausted = body["code"] == "resource_exhausted" || body["code"] == 8;
    (exhausted && status == StatusCode::TOO_MANY_REQUESTS)
        .then(|| Failure::from_code("GRPC_RESOURCE_EXHAUSTED"))
}

/// The wait in a `google.rpc.RetryInfo`. A streaming method wraps its error in a list.
pub(super) fn retry_delay(body: &Value) -> Option<Duration> {
    let details = json::at(body, &["error", "details"])
        .or_else(|| json::at(body, &["0", "error", "details"]))
        .and_then(Value::as_array)
        .or_else(|| body["details"].as_array())?;
    let delay = details
        .iter()
        .find_map(|detail| detail["retryDelay"].as_str())?;
    hint::number(delay.strip_suffix('s')?, 1.0)
}
