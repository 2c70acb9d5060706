//! The answers that the proxy gives by itself, outside any policy.

use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::{HeaderName, HeaderValue, Response, StatusCode};
use tower_ballast::http::Body;
use tower_ballast::{Effect, Failure};

use super::headers::{ATTEMPTS, EFFECT, GRPC_MESSAGE, GRPC_STATUS, SHOULD_RETRY};

const PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
const CODE: HeaderName = HeaderName::from_static("ballast-code");

/// A request that the proxy cannot pass on faithfully, or a reply that it cannot pass back.
#[derive(Debug)]
pub(crate) struct Refusal {
    status: StatusCode,
    title: &'static str,
    attempts: u32,
    effect: Effect,
}

impl Refusal {
    pub(crate) fn new(status: StatusCode, title: &'static str) -> Self {
        Refusal {
            status,
            title,
            attempts: 0,
            effect: Effect::NotApplied,
        }
    }

    pub(crate) fn bad_request(title: &'static str) -> Self {
        Self::new(StatusCode::BAD_REQUEST, title)
    }

    /// For a request that has been sent.
    pub(crate) fn after(self, attempts: u32) -> Self {
        let effect = Effect::Unknown;
        Refusal {
            attempts,
            effect,
            ..self
        }
    }

    pub(crate) fn into_response(self, grpc_type: Option<HeaderValue>) -> Response<Body> {
        let Refusal {
            status,
            title,
            attempts,
            effect,
        } = self;
        let text = HeaderValue::from_static;
        let is_busy = status == StatusCode::SERVICE_UNAVAILABLE;
        let code = if is_busy {
            Failure::LOCAL_SHORTAGE
        } else {
            "NotForwarded"
        };
        let mut response = Response::new(Body::empty());
        if let Some(content_type) = grpc_type {
            let grpc_status = match status.as_u16() {
                400 => "3",
                404 | 501 => "12",
                _ => "14",
            };
            response.headers_mut().extend([
                (CONTENT_TYPE, content_type),
                (GRPC_STATUS, text(grpc_status)),
                (GRPC_MESSAGE, text(title)),
                (PUSHBACK, text(if is_busy { "1000" } else { "-1" })),
            ]);
        } else {
            let document =
                serde_json::json!({ "title": title, "status": status.as_u16(), "code": code });
            *response.body_mut() = document.to_string().into();
            *response.status_mut() = status;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, text("application/problem+json"));
        }
        response.headers_mut().extend([
            (CODE, text(code)),
            (ATTEMPTS, attempts.into()),
            (EFFECT, text(effect.as_str())),
            if is_busy {
                (RETRY_AFTER, text("1"))
            } else {
                (SHOULD_RETRY, text("false"))
            },
        ]);
        response
    }
}
