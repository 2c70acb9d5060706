//! Finds a catalogued code in the start of a response body. Such a code outranks the status.
//!
//! A body is the least trusted part of a reply, because servers relay the errors of their own calls.
//! So each rule names the codes that it can give, and none can give the code of a transport fault.

pub(super) mod decode;
#[cfg(feature = "http")]
mod decoders;
mod json;
mod models;
mod neo4j;
mod rpc;
mod storage;

use std::sync::{Arc, OnceLock};

use http::{Method, Request, Response, StatusCode};
use serde_json::Value;

pub(super) use neo4j::begins_neo4j_transaction;

use super::headers::{IDEMPOTENCY_KEY, is_failure, rare};
use super::inference::is_inference;
use super::model::stream::{self, First, OPENING_LIMIT, Opening};
use super::{Body, grpc};
use crate::outcome::{Category, Failure, Repeat};
use crate::protocol::StreamEnd;

/// The most of an error body that is read, and the most that it is decompressed to.
const PREFIX_LIMIT: usize = 16 * 1024;
const KEY_IN_USE: &str = "idempotency_key_in_use";

/// What the body said. It is kept among the response's extensions, so that the body is parsed once.
#[derive(Clone, Debug)]
pub(super) struct BodyVerdict(pub(super) Failure);

/// What a body that was passed on says at its end, when it can no longer be retried.
#[derive(Clone, Debug, Default)]
pub(super) struct LateVerdict(Arc<OnceLock<Failure>>);

impl LateVerdict {
    /// Whether the body has ended in a failure that another try might not meet.
    pub(super) fn leaves_work_undone(&self) -> bool {
        self.0.get().is_some_and(|failure| !failure.is_rejection())
    }

    /// Has `end` hear of the verdict too.
    pub(super) fn tell(self, end: StreamEnd) -> StreamEnd {
        StreamEnd::new(move |failure| {
            if let Some(failure) = failure.or(self.0.get()) {
                end.fail(failure);
            }
        })
    }
}

/// The rules for the reply to one request.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    api: Option<Api>,
    pub(super) has_key: bool,
}

/// A request that can fail under a successful status.
#[derive(Clone, Copy, Debug)]
enum Api {
    Storage(storage::LongCall),
    Neo4j(neo4j::Endpoint),
    /// Inference that could be sent again, if its reply proves to be a stream of events.
    Model,
}

impl Rules {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>, repeat: Repeat) -> Self {
        let has_key = rare(request.headers(), &IDEMPOTENCY_KEY).is_some();
        let may_be_model = (has_key || repeat == Repeat::Safe) && is_inference(request);
        let api = match *request.method() {
            Method::POST | Method::PUT => storage::LongCall::of(request)
                .map(Api::Storage)
                .or_else(|| neo4j::Endpoint::of(request).map(Api::Neo4j))
                .or(may_be_model.then_some(Api::Model)),
            _ => None,
        };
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
            _ if self.awaits_output(response) => Some(OPENING_LIMIT),
            _ => is_failure(status).then_some(PREFIX_LIMIT),
        }
    }

    /// Whether the reply is a model's stream, which has given nothing until its first output.
    #[inline]
    pub(super) fn awaits_output<B>(self, response: &Response<B>) -> bool {
        matches!(self.api, Some(Api::Model)) && stream::is_stream(response)
    }

    /// Whether a reply that starts so has no more to say, and must not be held back.
    pub(super) fn has_seen_enough<B>(self, response: &Response<B>, start: &[u8]) -> bool {
        let opening = match self.api {
            _ if is_failure(response.status()) => return false,
            Some(Api::Storage(_)) => b'<',
            Some(Api::Neo4j(_)) => b'{',
            Some(Api::Model) | None => return false,
        };
        let first = start.trim_ascii_start().first();
        !decode::is_encoded(response.headers()) && first.is_some_and(|byte| *byte != opening)
    }

    pub(super) fn verdict(self, response: &Response<Body>, start: &[u8]) -> Option<BodyVerdict> {
        let limit = self.limit(response)?;
        let status = response.status();
        if let (Some(Api::Neo4j(endpoint)), true) = (self.api, status.is_success()) {
            return (endpoint.failure_after_rows(response, start)).map(BodyVerdict);
        }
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

    /// Looks for a verdict in the part of a successful body that is still to come.
    #[inline]
    pub(super) fn watch_rest(self, response: &mut Response<Body>) {
        if let Some(Api::Neo4j(endpoint)) = self.api
            && response.status().is_success()
            && response.body().is_streaming()
        {
            endpoint.watch_rows(response);
        }
    }

    /// The rules for a failing status, whatever the request was.
    fn failure(self, status: StatusCode, text: &str) -> Option<Failure> {
        let by_status = || Failure::from_code(format!("HTTP_{}", status.as_u16()));
        let failure = if text.starts_with('<') {
            // An error that is not listed must not pass for a bare 503, which a wait makes a refusal.
            let unlisted = status == StatusCode::SERVICE_UNAVAILABLE && storage::is_error(text);
            storage::from_xml(text).or_else(|| unlisted.then(by_status))?
        } else {
            // A plain text reads as a bare message.
            let body = json::parse_prefix(text).unwrap_or_else(|| text.into());
            let named = self
                .key_in_use(status, &body)
                .or_else(|| models::failure(status.as_u16(), &body))
                .or_else(|| storage::from_json(&body))
                .or_else(|| neo4j::relayed(&body))
                .or_else(|| rpc::failure(status, &body));
            match rpc::retry_delay(&body) {
                Some(wait) => named.unwrap_or_else(by_status).with_hint(wait),
                None => named?,
            }
        };
        // A server's fault that quotes a refusal or a rejection is telling of some other request's fate.
        let can_refuse = status.is_client_error()
            || (matches!(status.as_u16(), 503 | 529) && failure.category() != Category::Client);
        Some(if can_refuse {
            failure
        } else {
            failure.nested()
        })
    }

    /// Stripe's reply and ours. To a request with no key, it can only be someone else's.
    fn key_in_use(self, status: StatusCode, body: &Value) -> Option<Failure> {
        let named = || json::codes(body).any(|code| code == KEY_IN_USE);
        (self.has_key && status == StatusCode::CONFLICT && named())
            .then(|| Failure::from_code(KEY_IN_USE))
    }
}

/// Whether a model's stream has got past its opening, and if so, whether it has failed. One whose
/// coding cannot be undone is passed on.
pub(super) fn stream_verdict<B>(
    opening: &mut Opening,
    response: &Response<B>,
    start: &[u8],
    is_whole: bool,
) -> Option<Option<BodyVerdict>> {
    let Some(plain) = decode::prefix(response.headers(), start, OPENING_LIMIT) else {
        return Some(None);
    };
    let failure = match opening.first(&plain, is_whole && plain.len() < OPENING_LIMIT) {
        Some(First::Error(event)) => models::stream_failure(&event),
        Some(First::Output) => return Some(None),
        None if plain.len() >= OPENING_LIMIT => return Some(None),
        None if is_whole => Failure::from_code("model_stream_empty"),
        None => return None,
    };
    Some(Some(BodyVerdict(failure)))
}

/// Whether a fallback's reply says that it lacks the model or the route, or may not use it.
pub(super) fn fallback_verdict(
    response: &Response<Body>,
    names_only_a_model: bool,
) -> Option<BodyVerdict> {
    let status = response.status().as_u16();
    let says_so = || {
        let start = response.body().in_memory()?;
        let plain = decode::prefix(response.headers(), &start, PREFIX_LIMIT)?;
        json::parse_prefix(&String::from_utf8_lossy(&plain)).filter(models::lacks_model_or_route)
    };
    let is_named = || response.extensions().get::<BodyVerdict>().is_some();
    let cannot_serve = match status {
        // A model that is still loading has a verdict of its own.
        400 | 402..=405 if is_named() => false,
        402..=405 if names_only_a_model => true,
        400 | 403 | 404 => says_so().is_some(),
        _ => false,
    };
    cannot_serve.then(|| BodyVerdict(Failure::from_code(Failure::FALLBACK_CANNOT_SERVE)))
}
