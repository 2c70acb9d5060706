//! The replies of model servers and hosted model APIs.

use serde_json::Value;

use super::json;
use crate::outcome::Failure;

const LOADING: &str = "model_loading";
const OVERLOADED: &str = "model_overloaded";
const NOT_READY: &str = "is not at ready state";
const NO_VERSIONS: &str = "has no available versions";

/// Codes that are kept as they are, under any failing status. All but the first mean that money,
/// not time, is lacking.
const OWN_CODES: [&str; 13] = [
    "warmup_required",
    "insufficient_quota",
    "billing_not_active",
    "credit_balance_exhausted",
    "organization_spend_limit_exceeded",
    "project_spend_limit_exceeded",
    "api_key_spend_limit_exceeded",
    "contract_spend_limit_reached",
    "enforced_spend_limit_reached",
    "linked_organization_spend_limit_reached",
    "usage_limit_exceeded",
    "organization_usage_limit_exceeded",
    "billing_error",
];

/// The statuses, the server's code, and ours.
const BY_CODE: [(&[u16], &str, &str); 4] = [
    // OpenAI
    (&[503, 529], "server_is_overloaded", OVERLOADED),
    (&[503, 529], "server_overloaded", OVERLOADED),
    // TGI
    (&[429], "overloaded", OVERLOADED),
    // Anthropic
    (&[503, 529], "overloaded_error", OVERLOADED),
];

/// The statuses, a part of the server's message in lower case, and our code.
const BY_MESSAGE: [(&[u16], &str, &str); 12] = [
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
    (
        &[413, 429],
        "request too large for",
        "model_request_too_large",
    ),
    // Gemini
    (&[503], "model is overloaded", OVERLOADED),
];

/// What a stream's error calls a rate limit.
const THROTTLES: [&str; 4] = [
    "rate_limit_exceeded",
    "rate_limit_error",
    "too_many_requests",
    "resource_exhausted",
];
/// Parts of the codes with which a stream's error blames the request.
#[rustfmt::skip]
const REJECTIONS: [&str; 13] = [
    "invalid", "context", "policy", "filter", "image", "validation", "bad_request", "badrequest",
    "not_found", "authentication", "permission", "too_large", "mismatch",
];

pub(super) fn failure(status: u16, body: &Value) -> Option<Failure> {
    let codes = Vec::from_iter(json::codes(body));
    let names = |code: &str| codes.iter().any(|named| named.eq_ignore_ascii_case(code));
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

/// OpenAI's and Groq's codes for a model or a route that does not exist, and Azure's.
pub(super) fn lacks_model_or_route(body: &Value) -> bool {
    let codes = [
        "model_not_found",
        "model_decommissioned",
        "unknown_url",
        "DeploymentNotFound",
    ];
    json::own_codes(body).any(|code| codes.contains(&code))
}

/// What a stream's error event says, when no output came before it.
pub(super) fn stream_failure(event: &Value) -> Failure {
    // Some servers put the status that they would have sent in the code.
    let status = event["error"]["code"].as_u64().unwrap_or(500);
    let names = |parts: &[&str]| {
        let mut codes = json::own_codes(event).map(str::to_ascii_lowercase);
        codes.any(|code| parts.iter().any(|part| code.contains(part)))
    };
    let known = failure(429, event).or_else(|| failure(503, event));
    let failure = match known {
        Some(failure) => failure,
        None if status == 429 || names(&THROTTLES) => Failure::from_code("model_rate_limited"),
        None if (400..500).contains(&status) || names(&REJECTIONS) => {
            return Failure::from_code("model_stream_rejected");
        }
        None => Failure::from_code("model_stream_error"),
    };
    // The server had taken the request, so this does not prove that it did nothing.
    failure.nested()
}

/// Other servers quote a caller's input under these statuses, and a match holds back every call to
/// the node. So the words must stand where Triton puts them.
fn is_triton_loading(status: u16, body: &Value) -> bool {
    matches!(status, 400 | 404)
        && json::texts(body, &[&["error"]]).any(|message| {
            message.contains("model")
                && (message.ends_with(NOT_READY) || message.ends_with(NO_VERSIONS))
        })
}
