//! gRPC, whose failures come under HTTP 200.
//!
//! Only a "trailers-only" reply shows its status in the head. Once any other head has come, the call
//! is committed, and gRPC does not retry it.

#[cfg(feature = "tonic-014")]
mod tonic;

use std::time::Duration;

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::headers::{ATTEMPTS, CODE, EFFECT, SHOULD_RETRY, flag, is_grpc, rare, text};
use super::{Body, hint};
use crate::outcome::{Category, Effect, Error, Failure, Report};

static STATUS: HeaderName = HeaderName::from_static("grpc-status");
static MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
static PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
static PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");
const NO_RETRY: HeaderValue = HeaderValue::from_static("-1");

const UNKNOWN: usize = 2;
const INVALID_ARGUMENT: usize = 3;
const DEADLINE_EXCEEDED: usize = 4;
const PERMISSION_DENIED: usize = 7;
const RESOURCE_EXHAUSTED: usize = 8;
const FAILED_PRECONDITION: usize = 9;
const ABORTED: usize = 10;
const INTERNAL: usize = 13;
const UNAVAILABLE: usize = 14;

/// The catalog's code for each status, by number.
const CODES: [&str; 17] = [
    "GRPC_OK",
    "GRPC_CANCELLED",
    "GRPC_UNKNOWN",
    "GRPC_INVALID_ARGUMENT",
    "GRPC_DEADLINE_EXCEEDED",
    "GRPC_NOT_FOUND",
    "GRPC_ALREADY_EXISTS",
    "GRPC_PERMISSION_DENIED",
    "GRPC_RESOURCE_EXHAUSTED",
    "GRPC_FAILED_PRECONDITION",
    "GRPC_ABORTED",
    "GRPC_OUT_OF_RANGE",
    "GRPC_UNIMPLEMENTED",
    "GRPC_INTERNAL",
    "GRPC_UNAVAILABLE",
    "GRPC_DATA_LOSS",
    "GRPC_UNAUTHENTICATED",
];

/// The content type in which the sender of a request expects a gRPC status, or `None` if it is no
/// gRPC caller. A gRPC-Web caller gets its own, since it reads no other.
#[inline]
pub fn grpc_reply_type(request: &HeaderMap) -> Option<HeaderValue> {
    let own = rare(request, &CONTENT_TYPE)?;
    let variant = own.as_bytes().strip_prefix(b"application/grpc")?;
    Some(if variant.starts_with(b"-web") {
        own.clone()
    } else {
        GRPC
    })
}

/// The status in a response's head, unless it is OK.
#[inline]
fn failing_status(headers: &HeaderMap) -> Option<usize> {
    let number = rare(headers, &STATUS)?.to_str().ok();
    match number.and_then(|number| number.trim().parse().ok()) {
        Some(0) => None,
        // This is how a tonic server says that `grpc-timeout` ran out.
        Some(1) if text(headers, &MESSAGE) == Some("Timeout%20expired") => Some(DEADLINE_EXCEEDED),
        Some(known) if known < CODES.len() => Some(known),
        _ => Some(UNKNOWN),
    }
}

#[inline]
pub(super) fn is_failure(headers: &HeaderMap) -> bool {
    failing_status(headers).is_some()
}

pub(super) fn failure(headers: &HeaderMap) -> Option<Failure> {
    let status = failing_status(headers)?;
    let failure = Failure::from_code(CODES[status]);
    // A pushback alone says only when to come back. A handler may send one after it has done work.
    let turned_away = matches!(status, UNAVAILABLE | RESOURCE_EXHAUSTED)
        && text(headers, &EFFECT) == Some(Effect::NotApplied.as_str())
        && matches!(pushback(headers), Some(Pushback::Wait(_)));
    Some(if turned_away {
        failure.with_effect(Effect::NotApplied)
    } else {
        failure
    })
}

pub(super) enum Pushback {
    Wait(Duration),
    DoNotRetry,
}

pub(super) fn pushback(headers: &HeaderMap) -> Option<Pushback> {
    let value = headers.get(&PUSHBACK)?.to_str().ok();
    let millis = value.and_then(|value| value.trim().parse::<i32>().ok());
    Some(match millis.map(u64::try_from) {
        Some(Ok(millis)) => Pushback::Wait(Duration::from_millis(millis)),
        _ => Pushback::DoNotRetry,
    })
}

/// The code of a refusal by these layers on the server.
pub(super) fn refusal_code(headers: &HeaderMap) -> Option<&str> {
    text(headers, &CODE).filter(|_| is_failure(headers))
}

pub(super) fn stamp_attempt(headers: &mut HeaderMap, attempt: u32) {
    if attempt > 1 && is_grpc(headers) {
        // Fails only when the map is full, and then the request goes without.
        let _ = headers.try_insert(&PREVIOUS_ATTEMPTS, (attempt - 1).into());
    }
}

/// Puts a call's facts into its metadata, because a `Status` keeps no extensions.
pub(super) fn annotate(headers: &mut HeaderMap, report: &Report) {
    if is_failure(headers) {
        let _ = headers.try_insert(&ATTEMPTS, report.attempts().into());
        let _ = headers.try_insert(&EFFECT, HeaderValue::from_static(report.effect().as_str()));
    }
}

/// Whether a handler's failure is a nested call's, which `?` passes on with its metadata.
#[inline]
pub(super) fn is_relayed(headers: &HeaderMap) -> bool {
    is_failure(headers) && headers.contains_key(&ATTEMPTS)
}

/// Whether a client's own policy might retry this failure.
pub(super) fn invites_retry(headers: &HeaderMap) -> bool {
    failure(headers).is_some_and(|failure| failure.category() != Category::Client)
}

/// Says "do not retry" in the way that every gRPC client knows.
pub(super) fn forbid_retry(headers: &mut HeaderMap) {
    if is_failure(headers) {
        headers.insert(&PUSHBACK, NO_RETRY);
    }
}

/// Gives the result of a client's call the form that a gRPC caller can read.
pub(super) fn finish_call(
    result: Result<Response<Body>, Error>,
    content_type: &HeaderValue,
) -> Result<Response<Body>, Error> {
    let mut result = result
        .map(|response| translate(response, content_type))
        .map_err(|error| error.of_grpc(content_type.clone()));
    // Also on a gateway's plain 502, which a gRPC client takes for `UNAVAILABLE`.
    if let Ok(response) = &mut result
        && let Some(report) = response.extensions().get::<Report>()
        && report.failure().is_exhausted()
    {
        let _ = response.headers_mut().try_insert(&PUSHBACK, NO_RETRY);
    }
    #[cfg(feature = "tonic-014")]
    let result = result
        .map(|response| response.map(tonic::with_statuses))
        .map_err(tonic::with_status);
    result
}

/// Marks a response as a problem document of ours, so that it can be said again in gRPC.
#[derive(Clone, Debug)]
pub(super) struct Problem {
    pub(super) title: String,
    pub(super) code: String,
}

/// Turns one of our problem documents into a trailers-only reply. Any other response stays as it is.
#[inline]
pub(super) fn translate(
    mut response: Response<Body>,
    content_type: &HeaderValue,
) -> Response<Body> {
    match response.extensions_mut().remove() {
        Some(problem) => refusal(response, &problem, content_type),
        None => response,
    }
}

#[cold]
fn refusal(
    response: Response<Body>,
    Problem { title, code }: &Problem,
    content_type: &HeaderValue,
) -> Response<Body> {
    let (mut head, _) = response.into_parts();
    let report = head.extensions.get::<Report>();
    let category = report.map(|report| report.failure().category());
    let status = match std::mem::take(&mut head.status).as_u16() {
        _ if category == Some(Category::Timeout) => DEADLINE_EXCEEDED,
        _ if category == Some(Category::Other) => UNKNOWN,
        504 => DEADLINE_EXCEEDED,
        502 | 503 => UNAVAILABLE,
        403 => PERMISSION_DENIED,
        409 if head.headers.contains_key(RETRY_AFTER) => ABORTED,
        409 | 410 => FAILED_PRECONDITION,
        400 | 422 => INVALID_ARGUMENT,
        413 | 429 => RESOURCE_EXHAUSTED,
        _ => INTERNAL,
    };
    let headers = &mut head.headers;
    headers.insert(CONTENT_TYPE, content_type.clone());
    headers.insert(&STATUS, status.into());
    for (name, words) in [(&MESSAGE, title), (&CODE, code)] {
        let words = words.replace(|c| c == '%' || !(' '..='~').contains(&c), "?");
        headers.insert(name, words.parse().expect("only printable ASCII is left"));
    }
    if flag(headers, &SHOULD_RETRY) == Some(false) {
        forbid_retry(headers);
    } else if let Some(wait) = hint::read(headers) {
        let millis = i32::try_from(wait.as_millis()).unwrap_or(i32::MAX);
        headers.insert(&PUSHBACK, millis.into());
    }
    Response::from_parts(head, Body::empty())
}
