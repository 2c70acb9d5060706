//! What an HTTP response says about a call.

use http::{Response, StatusCode};

use super::error_body::BodyVerdict;
use super::grpc::{self, Pushback};
use super::headers::{EFFECT, REPLAYED, SHOULD_RETRY, STRIPE_SHOULD_RETRY, flag, text};
use super::hint;
use crate::outcome::{Effect, Failure, Report};

pub(super) fn is_failure(status: StatusCode) -> bool {
    status.is_client_error() || status.is_server_error()
}

#[inline]
pub(super) fn response<B>(response: &Response<B>) -> Option<Failure> {
    let from_body = response.extensions().get::<BodyVerdict>();
    let failed = is_failure(response.status()) || grpc::is_failure(response.headers());
    (failed || from_body.is_some()).then(|| failure(response, from_body))
}

fn failure<B>(response: &Response<B>, from_body: Option<&BodyVerdict>) -> Failure {
    let (status, headers) = (response.status(), response.headers());
    let mut failure = match from_body {
        Some(BodyVerdict(failure)) => failure.clone(),
        None => grpc::failure(headers)
            .unwrap_or_else(|| Failure::from_code(format!("HTTP_{}", status.as_u16()))),
    };
    if let Some(wait) = hint::read(headers) {
        failure = failure.with_hint(wait);
        if status == StatusCode::SERVICE_UNAVAILABLE {
            failure = failure.with_effect(Effect::NotApplied);
        }
    }
    failure = match grpc::pushback(headers) {
        Some(Pushback::Wait(wait)) => failure.with_hint(wait),
        Some(Pushback::DoNotRetry) => failure.exhausted(),
        None => failure,
    };

    let advice = flag(headers, &SHOULD_RETRY).or_else(|| flag(headers, &STRIPE_SHOULD_RETRY));
    failure = match advice {
        Some(true) => failure.with_transient(true),
        Some(false) => failure.exhausted(),
        None => failure,
    };
    // A stored result would only be served again.
    if flag(headers, &REPLAYED) == Some(true) {
        failure = failure.with_effect(Effect::Unknown).exhausted();
    }
    // The next hop knows of an earlier attempt, or of a handler's work, that the status hides.
    if text(headers, &EFFECT) == Some(Effect::Unknown.as_str()) {
        failure = failure.with_effect(Effect::Unknown);
    }
    // A report that is already there is a nested call's, relayed by the code around it.
    if let Some(nested) = response.extensions().get::<Report>() {
        failure = failure.nested();
        if nested.failure().is_exhausted() {
            failure = failure.exhausted();
        }
    }
    failure
}
