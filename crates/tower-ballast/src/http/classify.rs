//! What an HTTP response says about a call.

use http::{HeaderValue, Response, StatusCode};

use super::error_body::BodyVerdict;
use super::grpc::{self, Pushback};
pub(super) use super::headers::is_failure;
use super::headers::{CODE, EFFECT, REPLAYED, SHOULD_RETRY, STRIPE_SHOULD_RETRY, flag, text};
use super::hint;
use super::rate_limit;
use super::resend::Resend;
use super::transport;
use crate::context;
use crate::outcome::{Category, Effect, Error, Failure, Report, Stop};

/// What a server or a proxy of ours means by its 503, where that is no fault for a breaker to count.
fn category_of_refusal(code: &str) -> Option<Category> {
    match code {
        "ConcurrencyLimit" | "RateLimit" | "QueueFull" | "NoRoomToRetry" | "NodePaused" => {
            Some(Category::Throttled)
        }
        Failure::LOCAL_SHORTAGE => Some(Category::Throttled),
        "NodeStarting" => Some(Category::Warmup),
        _ => None,
    }
}

/// The rules of HTTP, as the classifier of a closure or an [`FnProtocol`](crate::FnProtocol). It
/// reads a response's head, and not its body.
///
/// It takes a 429 or a refused connection to mean that nothing was applied, so the closure must do
/// nothing but send that one request.
///
/// ```
/// # async fn send(_: &str) -> std::io::Result<http::Response<()>> { Ok(Default::default()) }
/// # async fn run(api: tower_ballast::ServicePolicy) -> Result<(), tower_ballast::Error> {
/// let call = api.call().classifier(tower_ballast::http::classify);
/// let response = call.failover(&["direct", "relay"], send).await?;
/// # Ok(()) }
/// ```
pub fn classify<B>(result: Result<&Response<B>, &Error>) -> Option<Failure> {
    result.map_or_else(transport::classify, response)
}

#[inline]
pub(super) fn response<B>(response: &Response<B>) -> Option<Failure> {
    let failure = as_sent(response)?;
    let Some(report) = response.extensions().get::<Report>() else {
        return Some(failure);
    };
    // Another call's report was relayed by the code around it, which may have done anything.
    let failure = match context::is_lending(report.author.0) {
        true if report.effect() == Effect::Unknown => failure.with_effect(Effect::Unknown),
        true => failure,
        false => failure.nested(),
    };
    Some(if report.failure().is_exhausted() {
        failure.exhausted()
    } else {
        failure
    })
}

/// What the backend said, whichever call it was said to.
#[inline]
pub(super) fn as_sent<B>(response: &Response<B>) -> Option<Failure> {
    let from_body = response.extensions().get::<BodyVerdict>();
    let failed = is_failure(response.status()) || grpc::is_failure(response.headers());
    (failed || from_body.is_some()).then(|| failure(response, from_body))
}

/// SDKs retry these statuses whatever the body says, unless they are told not to.
pub(super) fn mark_permanent<B>(response: &mut Response<B>, report: &Report) {
    let retried_by_sdks = matches!(response.status().as_u16(), 408 | 429 | 500..);
    if retried_by_sdks && report.stop() == Some(Stop::Permanent) {
        let never = HeaderValue::from_static("false");
        let _ = response.headers_mut().try_insert(&SHOULD_RETRY, never);
    }
}

fn failure<B>(response: &Response<B>, from_body: Option<&BodyVerdict>) -> Failure {
    let (status, headers) = (response.status(), response.headers());
    let named = from_body.map(|verdict| verdict.0.clone());
    let invited_back = hint::read(headers);
    let mut failure = named.or_else(|| grpc::failure(headers)).unwrap_or_else(|| {
        let failure = Failure::from_code(["HTTP_", status.as_str()].concat());
        // Only where nothing more exact is said: MinIO names a wait on every 503.
        match status.as_u16() {
            413 | 503 if invited_back.is_some() => failure.with_effect(Effect::NotApplied),
            _ => failure,
        }
    });
    let asked = invited_back.or_else(|| rate_limit::wait_for_room(headers));
    if let Some(wait) = asked.max(failure.hint()) {
        failure = failure.with_hint(wait);
        // A refusal that says when to come back is temporary.
        let refused = failure.effect() == Effect::NotApplied;
        if refused && matches!(failure.code(), "HTTP_403" | "HTTP_413") {
            failure = failure
                .with_category(Category::Throttled)
                .with_transient(true);
        }
    }
    if let Some(category) = text(headers, &CODE).and_then(category_of_refusal) {
        failure = failure.with_category(category);
    }
    failure = match response.extensions().get() {
        Some(Resend::ByCaller) => failure.exhausted(),
        // The IETF draft's "this key is in flight" has no fixed body.
        Some(Resend::WithKey) if status == StatusCode::CONFLICT => failure
            .with_category(Category::Contention)
            .with_transient(true),
        _ => failure,
    };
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
    failure
}
