//! A model call's body: it is read before the first attempt, and changed for a fallback's model.

use std::any::Any;
use std::ops::Range;

use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::{Method, Request};
use tokio::time::Instant;

use super::estimate;
use crate::http::inference::is_inference;
use crate::http::{Body, ReplayBody};
use crate::protocol::ReadAhead;
use crate::quota::Cost;

/// Headers that vouch for the very bytes of a body.
const CHECKSUMS: [&str; 4] = ["content-md5", "content-digest", "repr-digest", "digest"];

/// A request extension with what the body says.
#[derive(Clone)]
pub(in crate::http) struct ModelCall {
    /// `None` on a route that is not for inference.
    pub(in crate::http) cost: Option<Cost>,
    /// The call starts a job or adds to a conversation, so a repeat would do that twice.
    pub(in crate::http) keeps_state: bool,
    /// The body may be JSON that names a model, but was too long or too slow to read.
    pub(in crate::http) may_hide_model: bool,
    /// The body, and where in it the value of `model` is.
    model: Option<(Bytes, Range<usize>)>,
}

impl ModelCall {
    /// The value of the body's `model`, as JSON.
    pub(in crate::http) fn model(&self) -> Option<&[u8]> {
        self.model.as_ref().map(|(body, at)| &body[at.clone()])
    }
}

/// Reads the body of a call for inference, or with `any_route` that of any POST. A future means
/// that the body has been taken out of the request, and must be [put back](put_back).
#[inline]
pub(in crate::http) fn read_ahead<B: ReplayBody>(
    request: &mut Request<B>,
    any_route: bool,
    limit: impl FnOnce(&Request<B>) -> usize,
    until: &dyn Fn() -> Option<Instant>,
) -> Option<ReadAhead> {
    if request.method() != Method::POST {
        return None;
    }
    // A forwarded request may still carry what another stack read.
    request.extensions_mut().remove::<ModelCall>();
    if !(any_route || is_inference(request)) {
        return None;
    }
    let limit = limit(request);
    let body = Body::restore(&request.body_mut().save(0))?;
    if let Some(bytes) = body.in_memory() {
        describe(request, Some(bytes).filter(|bytes| bytes.len() <= limit));
        return None;
    }
    let loading = body.load_json(limit, until());
    Some(Box::pin(async move {
        let body = loading.await;
        let json = body.in_memory().filter(|bytes| bytes.len() <= limit);
        Box::new((body, json)) as Box<dyn Any + Send>
    }))
}

pub(in crate::http) fn put_back<B: ReplayBody>(
    request: &mut Request<B>,
    read: Box<dyn Any + Send>,
) {
    let read = read.downcast().expect("made by `read_ahead`");
    let (body, json): (Body, Option<Bytes>) = *read;
    describe(request, json);
    set_body(request, body);
}

fn describe<B>(request: &mut Request<B>, body: Option<Bytes>) {
    let is_responses = request
        .uri()
        .path()
        .trim_end_matches('/')
        .ends_with("/responses");
    let keeps_state = is_responses && body.as_deref().is_none_or(asks_to_keep_state);
    let content_type = request.headers().get(CONTENT_TYPE);
    let content_type = content_type.and_then(|it| it.to_str().ok()).unwrap_or("");
    let may_hide_model = body.is_none()
        && !content_type.starts_with("multipart/")
        && (content_type.contains("json") || is_inference(request));
    let read = body.and_then(|body| Some((estimate::read(&body, request.uri().path())?, body)));
    let cost = read.as_ref().map_or(estimate::UNREAD, |(it, _)| it.cost);
    let call = ModelCall {
        cost: is_inference(request).then_some(cost),
        keeps_state,
        may_hide_model,
        model: read.and_then(|(estimate, body)| Some((body, estimate.model?))),
    };
    request.extensions_mut().insert(call);
}

/// Whether a call of OpenAI's Responses API does more than inference.
fn asks_to_keep_state(body: &[u8]) -> bool {
    #[derive(serde::Deserialize)]
    struct Options {
        background: Option<bool>,
        conversation: Option<serde::de::IgnoredAny>,
    }
    let options = serde_json::from_slice::<Options>(body);
    options.is_ok_and(|it| it.background == Some(true) || it.conversation.is_some())
}

/// Changes the value of the body's `model`, and no other byte. A body with none stays as it is.
pub(in crate::http) fn replace_model<B: ReplayBody>(request: &mut Request<B>, model: &str) {
    let call = request.extensions().get::<ModelCall>();
    let Some((body, at)) = call.and_then(|call| call.model.as_ref()) else {
        return;
    };
    let name = serde_json::Value::from(model).to_string();
    let body = [&body[..at.start], name.as_bytes(), &body[at.end..]].concat();
    let headers = request.headers_mut();
    if let Some(length) = headers.get_mut(CONTENT_LENGTH) {
        *length = body.len().into();
    }
    for name in CHECKSUMS {
        headers.remove(name);
    }
    set_body(request, body.into());
}

fn set_body<B: ReplayBody>(request: &mut Request<B>, mut body: Body) {
    if let Some(body) = B::restore(&body.save(0)) {
        *request.body_mut() = body;
    }
}
