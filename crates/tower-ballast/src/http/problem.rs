//! Errors as `application/problem+json` responses.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderValue, Response, StatusCode};

use super::Body;
use super::grpc::{self, Problem};
use super::headers::{CODE, EFFECT, SHOULD_RETRY};
use crate::idempotency::TooLong;
use crate::outcome::{Category, Effect, Error, ErrorKind};

impl Error {
    /// This error as an `application/problem+json` response, for a proxy to answer with. If
    /// the request was gRPC, it is the matching gRPC status instead.
    ///
    /// It names the kind of failure but none of its causes, which may hold internal addresses. The
    /// [`Report`](crate::Report) is among its extensions.
    pub fn to_response(&self) -> Response<Body> {
        match self.grpc_type() {
            Some(content_type) => grpc::translate(self.to_problem(), content_type),
            None => self.to_problem(),
        }
    }

    pub(super) fn to_problem(&self) -> Response<Body> {
        let (status, title) = match self.kind() {
            ErrorKind::Timeout => (StatusCode::GATEWAY_TIMEOUT, "The deadline passed"),
            ErrorKind::Denied if self.retry_after().is_some() => (
                StatusCode::SERVICE_UNAVAILABLE,
                "Governance could not check or record the request",
            ),
            ErrorKind::Denied => (StatusCode::FORBIDDEN, "Governance denied the request"),
            ErrorKind::BreakerOpen => (StatusCode::SERVICE_UNAVAILABLE, "The breaker is open"),
            ErrorKind::Overloaded => (
                StatusCode::SERVICE_UNAVAILABLE,
                "There is no room for the request",
            ),
            ErrorKind::Injected => {
                let status = self
                    .failure()
                    .code()
                    .strip_prefix("HTTP_")
                    .and_then(|status| status.parse().ok());
                (
                    status.unwrap_or(StatusCode::BAD_GATEWAY),
                    "The failure was injected on purpose",
                )
            }
            ErrorKind::Paused => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The upstream is not taking calls",
            ),
            ErrorKind::KeyInvalid if self.failure().code() == TooLong::CODE => {
                (StatusCode::PAYLOAD_TOO_LARGE, self.message())
            }
            ErrorKind::KeyInvalid => (StatusCode::BAD_REQUEST, self.message()),
            ErrorKind::KeyReused => (StatusCode::UNPROCESSABLE_ENTITY, self.message()),
            ErrorKind::KeyInFlight | ErrorKind::OutcomeUnknown => {
                (StatusCode::CONFLICT, self.message())
            }
            ErrorKind::ResultGone => (StatusCode::GONE, self.message()),
            ErrorKind::StoreUnavailable => (StatusCode::SERVICE_UNAVAILABLE, self.message()),
            ErrorKind::Setup => (StatusCode::INTERNAL_SERVER_ERROR, self.message()),
            ErrorKind::Service if self.failure().code() == crate::Failure::TOO_COSTLY => {
                (StatusCode::PAYLOAD_TOO_LARGE, self.message())
            }
            ErrorKind::Service if self.failure().code() == crate::Failure::LOCAL_SHORTAGE => (
                StatusCode::SERVICE_UNAVAILABLE,
                "The proxy is short of connections or descriptors",
            ),
            ErrorKind::Service
                if self.failure().category() == Category::Timeout
                    && self.failure().effect() == Effect::NotApplied =>
            {
                (StatusCode::GATEWAY_TIMEOUT, "The deadline passed")
            }
            // "Not reached" invites sending the request again, so it is said only when it is certain.
            ErrorKind::Service
                if self.failure().category() == Category::Connection
                    && self.effect() == Effect::NotApplied =>
            {
                (StatusCode::BAD_GATEWAY, "The upstream could not be reached")
            }
            ErrorKind::Service => (StatusCode::BAD_GATEWAY, "The upstream call failed"),
        };
        let mut response = problem(status, title, self.failure().code());
        let headers = response.headers_mut();
        if let Some(wait) = self.retry_after() {
            let seconds = wait
                .as_secs()
                .saturating_add(u64::from(wait.subsec_nanos() > 0));
            headers.insert(RETRY_AFTER, seconds.into());
        }
        if status == StatusCode::SERVICE_UNAVAILABLE
            && let Ok(code) = HeaderValue::from_str(self.failure().code())
        {
            headers.insert(&CODE, code);
        }
        if self.failure().is_exhausted() {
            headers.insert(&SHOULD_RETRY, HeaderValue::from_static("false"));
        }
        // A 503 with `Retry-After` would otherwise be read as "nothing happened".
        headers.insert(&EFFECT, HeaderValue::from_static(self.effect().as_str()));
        response.extensions_mut().insert(self.report().clone());
        response
    }

    /// An injected status reaches the caller as a real one would.
    #[cold]
    pub(super) fn into_injected_response(self) -> Result<Response<Body>, Self> {
        let is_status =
            self.kind() == ErrorKind::Injected && self.failure().code().starts_with("HTTP_");
        if is_status {
            Ok(self.to_problem())
        } else {
            Err(self)
        }
    }

    /// The response of a handler that failed with this error, after doing who knows what.
    pub(super) fn to_handler_response(&self) -> Response<Body> {
        let mut response = self.to_problem();
        mark_effect_unknown(&mut response);
        response
    }
}

pub(super) fn problem(status: StatusCode, title: &str, code: &str) -> Response<Body> {
    let document = serde_json::json!({ "title": title, "status": status.as_u16(), "code": code });
    let mut response = Response::new(Body::from(document.to_string()));
    *response.status_mut() = status;
    let content_type = HeaderValue::from_static("application/problem+json");
    response.headers_mut().insert(CONTENT_TYPE, content_type);
    let (title, code) = (title.to_owned(), code.to_owned());
    response.extensions_mut().insert(Problem { title, code });
    response
}

pub(super) fn mark_effect_unknown<B>(response: &mut Response<B>) {
    response
        .headers_mut()
        .insert(&EFFECT, HeaderValue::from_static(Effect::Unknown.as_str()));
}

/// Lets a handler pass a nested call's error on with `?`.
#[cfg(feature = "axum-08")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        self.to_handler_response().map(axum::body::Body::new)
    }
}

/// Lets a handler relay a nested call's response.
#[cfg(feature = "axum-08")]
impl axum::response::IntoResponse for Body {
    fn into_response(self) -> axum::response::Response {
        Response::new(axum::body::Body::new(self))
    }
}
