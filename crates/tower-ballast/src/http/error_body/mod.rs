//! Finds a catalogued code in the start of a response body. Such a code outranks the status.
//!
//! A body is the least trusted part of a reply, because servers relay the errors of their own calls.
//! So each rule names the codes that it can give, and none can give the code of a transport fault.

mod decode;
mod json;
mod models;
mod neo4j;
mod storage;

use http::{Method, Request, Response, StatusCode};
use serde_json::Value;

use super::classify::is_failure;
use super::grpc;
use super::headers::IDEMPOTENCY_KEY;
use crate::outcome::{Effect, Failure};

/// The most of an error body that is read, and the most that it is decompressed to.
const PREFIX_LIMIT: usize = 16 * 1024;
const KEY_IN_USE: &str = "idempotency_key_in_use";

/// What the body said. It is kept among the response's extensions, so that the body is parsed once.
#[derive(Clone, Debug)]
pub(super) struct BodyVerdict(pub(super) Failure);

/// The rules for the reply to one request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    api: Option<Api>,
    has_key: bool,
}

/// A request that can fail under a successful status.
#[derive(Clone, Copy, Debug)]
enum Api {
    Storage(storage::LongCall),
    Neo4j(neo4j::Endpoint),
}

impl Rules {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Self {
        let api = match *request.method() {
            Method::POST | Method::PUT => storage::LongCall::of(request)
                .map(Api::Storage)
                .or_else(|| neo4j::Endpoint::of(request).map(Api::Neo4j)),
            _ => None,
        };
        let has_key = request.headers().contains_key(&IDEMPOTENCY_KEY);
        Self { api, has_key }
    }

    /// The verdict of a reply that has no body. gRPC's "key in flight" is one.
    #[inline]
    pub(super) fn verdict_of_head<B>(self, response: &Response<B>) -> Option<BodyVerdict> {
        (self.has_key && grpc::refusal_code(response.headers()) == Some(KEY_IN_USE))
            .then(|| BodyVerdict(Failure::from_code(KEY_IN_USE)))
    }

    /// How much of this response's body could hold a verdict, if any.
    #[inline]
    pub(super) fn limit<B>(self, response: &Response<B>) -> Option<usize> {
        let status = response.status();
        match self.api {
            Some(Api::Neo4j(_)) if !is_failure(status) => neo4j::limit(response),
            Some(Api::Storage(_)) if status == StatusCode::OK => Some(PREFIX_LIMIT),
            _ => is_failure(status).then_some(PREFIX_LIMIT),
        }
    }

    /// Whether a successful reply that starts so is of another API, and must not be held back.
    pub(super) fn is_mistaken<B>(self, response: &Response<B>, start: &[u8]) -> bool {
        let opening = match self.api {
            Some(Api::Storage(_)) => b'<',
            Some(Api::Neo4j(_)) => b'{',
            None => return false,
        };
        let first = start.trim_ascii_start().first();
        !decode::is_encoded(response.headers()) && first.is_some_and(|byte| *byte != opening)
    }

    pub(super) fn verdict<B>(self, response: &Response<B>, start: &[u8]) -> Option<BodyVerdict> {
        let limit = self.limit(response)?;
        let status = response.status();
        let plain = decode::prefix(response.headers(), start, limit)?;
        let text = String::from_utf8_lossy(&plain);
        let text = text.trim_start_matches('\u{feff}').trim_ascii();
        let failure = match self.api {
            Some(Api::Neo4j(endpoint)) if text.contains("\"Neo.") => {
                endpoint.failure(&json::parse_prefix(text)?)
            }
            Some(Api::Storage(call)) if status == StatusCode::OK => {
                call.failure(text, start.trim_ascii().is_empty())
            }
            Some(Api::Storage(call)) if text.starts_with('<') => {
                self.failure(status, text).map(|failure| call.mark(failure))
            }
            _ if is_failure(status) => self.failure(status, text),
            _ => None,
        };
        failure.map(BodyVerdict)
    }

    /// The rules for a failing status, whatever the request was.
    fn failure(self, status: StatusCode, text: &str) -> Option<Failure> {
        let failure = if text.starts_with('<') {
            storage::from_xml(text)
        } else {
            // A plain text reads as a bare message.
            let body = json::parse_prefix(text).unwrap_or_else(|| text.into());
            self.key_in_use(status, &body)
                .or_else(|| models::failure(status, &body))
                .or_else(|| storage::from_json(&body))
                .or_else(|| neo4j::relayed(&body))
        }?;
        // A 500, 502 or 504 that quotes a refusal is telling of some other request's fate.
        let can_refuse = status.is_client_error() || matches!(status.as_u16(), 503 | 529);
        Some(if can_refuse {
            failure
        } else {
            failure.with_effect(Effect::Unknown)
        })
    }

    /// Stripe's reply and ours. To a request with no key, it can only be someone else's.
    fn key_in_use(self, status: StatusCode, body: &Value) -> Option<Failure> {
        let named = || json::codes(body).any(|code| code == KEY_IN_USE);
        (self.has_key && status == StatusCode::CONFLICT && named())
            .then(|| Failure::from_code(KEY_IN_USE))
    }
}
