//! The replies of model servers and hosted model APIs.

use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use serde_json::Value;

use super::json;
use crate::http::headers::text;
use crate::outcome::Failure;

const LOADING: &str = "model_loading";
const OVERLOADED: &str = "model_overloaded";
const NOT_READY: &str = "is not at ready state";
const NO_VERSIONS: &str = "has no available versions";

/// Codes that are kept as they are, under any failing status. All but the first mean that money,
/// not time, is lacking.
const OWN_CODES: [&str; 9] = [
    "warmup_required",
    "insufficient_quota",
    "billing_not_active",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "contract_spend_limit_reached",
    "enforced_spend_limit_reached",
];

/// The statuses, the server's code, and ours.
const BY_CODE: [(&[u16], &str, &str); 2] = [
    // TGI
    (&[429], "overloaded", OVERLOADED),
    // Anthropic
    (&[503, 529], "overloaded_error", OVERLOADED),
];

/// The statuses, a part of the server's message in lower case, and our code.
const BY_MESSAGE: [(&[u16], &str, &str); 10] = [
    // llama.cpp
    (&[503], "loading model", LOADING),
    (&[503], "no slot available", OVERLOADED),
    (&[500], "[json.exception.", "model_invalid_json"),
    // Triton
    (&[503], NOT_READY, LOADING),
    (&[503], "server not ready", LOADING),
    (&[503], "exceeds maximum queue size", OVERLOADED),
    (&[503], "request timeout expired", OVERLOADED),
    // Ollama
    (&[503], "server busy", OVERLOADED),
    // Hugging Face
    (&[503], "is currently loading", LOADING),
    // OpenAI
    (&[503], "is currently overloaded", OVERLOADED),
];

pub(super) fn failure(status: u16, body: &Value) -> Option<Failure> {
    let names = |code: &str| json::codes(body).any(|named| named.eq_ignore_ascii_case(code));
    let says = |part: &str| json::messages(body).any(|m| m.to_ascii_lowercase().contains(part));
    let first = |rules: &[(&[u16], &str, &'static str)], holds: &dyn Fn(&str) -> bool| {
        let mut rules = rules.iter();
        let rule = rules.find(|(statuses, sign, _)| statuses.contains(&status) && holds(sign))?;
        Some(rule.2)
    };
    OWN_CODES
        .into_iter()
        .find(|code| names(code))
        .or_else(|| first(&BY_CODE, &names))
        .or_else(|| first(&BY_MESSAGE, &says))
        .or_else(|| is_triton_loading(status, body).then_some(LOADING))
        .map(Failure::from_code)
}

/// Whether the reply is server-sent events or lines of JSON.
pub(super) fn is_stream<B>(response: &Response<B>) -> bool {
    let kind = text(response.headers(), CONTENT_TYPE).unwrap_or_default();
    let kind = kind.split(';').next().unwrap_or_default().trim_end();
    let kinds = ["text/event-stream", "application/x-ndjson"];
    response.status() == StatusCode::OK
        && kinds.iter().any(|known| known.eq_ignore_ascii_case(kind))
}

/// The first whole line of data in a stream.
pub(super) fn first_event(start: &[u8]) -> Option<&[u8]> {
    let lines = start.split_inclusive(|byte| *byte == b'\n');
    lines.filter(|line| line.ends_with(b"\n")).find_map(|line| {
        line.strip_prefix(b"data:")
            .or(line.starts_with(b"{").then_some(line))
    })
}

/// The error that opens a stream, if it is one that the server could have given a status.
pub(super) fn stream_failure(start: &[u8]) -> Option<Failure> {
    let event: Value = serde_json::from_slice(first_event(start)?).ok()?;
    event.get("error").filter(|error| !error.is_null())?;
    let refusal = failure(429, &event).or_else(|| failure(503, &event))?;
    // The server had taken the request, so this does not prove that it did nothing.
    Some(refusal.nested())
}

/// Other servers quote a caller's input under these statuses, and a match holds back every call to
/// the node. So the words must stand where Triton puts them.
fn is_triton_loading(status: u16, body: &Value) -> bool {
    matches!(status, 400 | 404)
        && json::texts(body, &["/error"]).any(|message| {
            message.contains("model")
                && (message.ends_with(NOT_READY) || message.ends_with(NO_VERSIONS))
        })
}
