//! `Idempotency-Key`, after the IETF draft and Stripe's practice.

mod fields;
mod header;
mod signer;
mod stored;

use std::borrow::Cow;
use std::fmt;
use std::future::poll_fn;
use std::sync::Arc;

use bytes::BytesMut;
use http::{Extensions, HeaderMap, Request, Response, StatusCode};
use http_body::Body as _;
use http_body_util::BodyExt;
use sha2::{Digest, Sha256};

pub use self::fields::Replica;
use super::error_body::LateVerdict;
use super::grpc::{self, Problem};
use super::headers::{EFFECT, REPLAYED, flag, is_failure, text};
use super::{Body, Http, ReplayBody, classify};
use crate::context::Context;
use crate::idempotency::{Claim, Codec, Ending, Field, Fingerprint, TooLong};
use crate::outcome::{BoxError, Effect, Report};

type FindScope = dyn Fn(&HeaderMap, &Extensions) -> Option<String> + Send + Sync;

/// A response extension: this response came from this stack's store, and nothing was sent.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Replayed;

/// The [`Codec`] of HTTP. A key is bound to the method, host, path, query, body and headers, but for
/// headers that describe one try, such as `traceparent`.
#[derive(Clone)]
pub struct HttpCodec {
    http: Http,
    is_server: bool,
    scope: Option<Arc<FindScope>>,
}

impl Http {
    /// The codec for a client. It stores successes and plain rejections, frees the key when the call
    /// was not applied or was sent elsewhere, and otherwise leaves it unknown.
    pub fn client_codec(&self) -> HttpCodec {
        HttpCodec {
            http: self.clone(),
            is_server: false,
            scope: None,
        }
    }

    /// The codec for a server. It stores a handler's response, whatever its status. A 401 frees the key,
    /// and a failure that was made from a nested call's error leaves it unknown. An [`Effect`] among the
    /// response's extensions overrules all that.
    pub fn server_codec(&self) -> HttpCodec {
        HttpCodec {
            is_server: true,
            ..self.client_codec()
        }
    }
}

impl HttpCodec {
    /// Finds whose key it is, for `scope = "code"`: usually an account that authentication has put
    /// among the extensions.
    #[must_use]
    pub fn scope(
        self,
        find: impl Fn(&HeaderMap, &Extensions) -> Option<String> + Send + Sync + 'static,
    ) -> Self {
        Self {
            scope: Some(Arc::new(find)),
            ..self
        }
    }
}

impl HttpCodec {
    /// A nested router has cut off the start of the path, which may name the account.
    #[cfg_attr(not(feature = "axum-08"), allow(unused_variables))]
    fn whole_uri<'a>(&self, uri: &'a http::Uri, extensions: &'a http::Extensions) -> &'a http::Uri {
        #[cfg(feature = "axum-08")]
        if let Some(original) = extensions.get::<axum::extract::OriginalUri>()
            && self.is_server
        {
            return &original.0;
        }
        uri
    }
}

impl<B: ReplayBody + Send> Codec<Request<B>, Response<Body>> for HttpCodec {
    fn key<'a>(&'a self, request: &'a Request<B>) -> Result<Option<Cow<'a, str>>, &'static str> {
        if request.method().is_safe() {
            Ok(None)
        } else {
            header::key(request.headers())
        }
    }

    fn scope(&self, request: &Request<B>, header: Option<&str>) -> Option<String> {
        let Some(name) = header else {
            return self.scope.as_ref()?(request.headers(), request.extensions());
        };
        let mut values = request.headers().get_all(name).iter();
        let only = values.next().filter(|_| values.next().is_none())?;
        Some(str::from_utf8(only.as_bytes()).ok()?.trim().to_owned())
    }

    async fn fingerprint(
        &self,
        request: Request<B>,
    ) -> Result<(Request<B>, Fingerprint), BoxError> {
        let limit = self.http.replay_limit_of(&request);
        let (head, mut body) = request.into_parts();
        let saved = body.save(limit);
        drop(body);

        let (mut reader, mut digest) =
            (Body::restore(&saved).ok_or(TooLong(limit))?, Sha256::new());
        while let Some(frame) = reader.frame().await {
            digest.update(frame?.into_data().unwrap_or_default());
            if saved.is_lost() {
                break;
            }
        }
        let body = B::restore(&saved).ok_or_else(|| saved.why_lost(TooLong(limit)))?;
        let uri = self.whole_uri(&head.uri, &head.extensions);
        let target = [
            head.method.as_str(),
            uri.path(),
            uri.query().unwrap_or_default(),
        ];
        let fingerprint = Fingerprint::of(
            target
                .map(str::as_bytes)
                .into_iter()
                .chain([&digest.finalize()[..]]),
        );
        Ok((Request::from_parts(head, body), fingerprint))
    }

    fn fields(&self, request: &Request<B>) -> Vec<Field> {
        fields::of(request, self.is_server)
    }

    fn path(&self, request: &Request<B>) -> Option<String> {
        let uri = self.whole_uri(request.uri(), request.extensions());
        let path = crate::credential::path_for_logs(uri.path());
        Some([request.method().as_str(), " ", &path].concat())
    }

    fn may_replace_key(&self, request: &Request<B>) -> bool {
        !self.is_server && !signer::covers_key(request)
    }

    fn judge(&self, response: &Response<Body>, judged: Result<(), Effect>) -> Result<(), Effect> {
        let (headers, extensions) = (response.headers(), response.extensions());
        if self.is_server {
            return effect_of_handler(response).map_or(Ok(()), Err);
        }
        let report = extensions.get::<Report>();
        let replayed = flag(headers, &REPLAYED) == Some(true);
        let unknown_upstream =
            text(headers, &EFFECT) == Some(Effect::Unknown.as_str()) && !replayed;
        // These ask for the same request elsewhere, or answer a header, which no fingerprint covers.
        if matches!(response.status().as_u16(), 304 | 307 | 308) && !replayed {
            let earlier = report.map_or(Effect::NotApplied, Report::effect);
            return Err(if unknown_upstream {
                Effect::Unknown
            } else {
                earlier
            });
        }
        // A refusal that follows an unknown attempt does not say how that attempt ended.
        let refused = report.is_some_and(|report| report.failure().effect() == Effect::NotApplied);
        // The IETF draft's "this key is in flight" has no fixed body. Where the work may have been sent
        // before, any 409 could be that, and storing it would hide a success for good.
        let perhaps_in_flight = response.status() == StatusCode::CONFLICT
            && Claim::current().is_some_and(|claim| claim.rerun);
        if perhaps_in_flight
            || classify::as_sent(response).is_some_and(|failure| refused || !failure.is_rejection())
            || (unknown_upstream && is_failure(response.status()))
        {
            judged.and(Err(Effect::Unknown))
        } else {
            judged
        }
    }

    async fn encode(&self, response: Response<Body>, limit: usize) -> (Response<Body>, Ending) {
        let (head, mut body) = response.into_parts();
        let mut read = BytesMut::new();
        let known_too_large = body.size_hint().lower() > limit as u64;
        if known_too_large || head.status.is_informational() {
            let ending = if known_too_large {
                Ending::TooLarge
            } else {
                Ending::NoResult
            };
            return (Response::from_parts(head, body), ending);
        }
        poll_fn(|cx| body.poll_read_ahead(cx, &mut read, limit)).await;
        if read.len() > limit || body.has_error() {
            let ending = if body.has_error() {
                Ending::Unknown
            } else {
                Ending::TooLarge
            };
            body.unread(read.freeze());
            return (Response::from_parts(head, body), ending);
        }
        let trailers = body
            .frame()
            .await
            .and_then(|frame| frame.ok()?.into_trailers().ok());
        // Not released, because the code that relayed this reply may have done work of its own.
        let ending = match head.extensions.get::<LateVerdict>() {
            Some(verdict) if verdict.leaves_work_undone() => Ending::Unknown,
            _ => stored::encode(head.status, &head.headers, &read, trailers.as_ref()),
        };
        (
            Response::from_parts(head, stored::body(read.freeze(), trailers)),
            ending,
        )
    }

    fn decode(&self, stored: Vec<u8>) -> Result<Response<Body>, BoxError> {
        stored::decode(stored.into(), None)
    }

    fn replay(&self, stored: Vec<u8>, request: &Request<B>) -> Result<Response<Body>, BoxError> {
        stored::decode(stored.into(), Some(request.headers()))
    }
}

/// The effect of a handler whose response is not the work's result, or `None` if it is.
fn effect_of_handler(response: &Response<Body>) -> Option<Effect> {
    let (status, headers, extensions) =
        (response.status(), response.headers(), response.extensions());
    if let Some(stated) = extensions.get() {
        return Some(*stated);
    }
    let is_nested = extensions.get::<Report>().is_some() || grpc::is_relayed(headers);
    if status == StatusCode::UNAUTHORIZED || text(headers, "grpc-status") == Some("16") {
        // A nested call's refusal says nothing of what the handler did before it.
        return Some(if is_nested {
            Effect::Unknown
        } else {
            Effect::NotApplied
        });
    }
    let is_our_error = is_nested && extensions.get::<Problem>().is_some();
    let is_fault = status.is_server_error() || grpc::invites_retry(headers);
    (is_our_error || (is_fault && Context::current().nested_call_gave_up()))
        .then_some(Effect::Unknown)
}

impl fmt::Debug for HttpCodec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HttpCodec")
            .field("is_server", &self.is_server)
            .finish_non_exhaustive()
    }
}
