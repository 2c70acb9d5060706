//! One request, from the caller through the stack and back.

use std::pin::pin;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::task::{self, Waker};

use http::header::{AUTHORIZATION, CONTENT_TYPE, COOKIE, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Version};
use hyper::body::{Body as _, Incoming};
use tower::{Layer, Service};
use tower_ballast::http::{Body, HttpClient, Replayed};
use tower_ballast::{Context, Effect, Error, Report, ServicePolicy};
use tower_http::sensitive_headers::SetSensitiveRequestHeaders;

use super::headers;
use super::upstream::{Transport, Upstream};

const ATTEMPTS: HeaderName = HeaderName::from_static("ballast-attempts");
const EFFECT: HeaderName = HeaderName::from_static("ballast-effect");
const RUN_ID: HeaderName = HeaderName::from_static("ballast-run-id");
const SUBJECT: HeaderName = HeaderName::from_static("ballast-subject");
const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");
const MAX_NAME_BYTES: usize = 1_024;

type Client = SetSensitiveRequestHeaders<HttpClient<Transport>>;

/// Each connection has a clone. One for each request would cost more than the call.
#[derive(Debug)]
pub(crate) struct Forwarder {
    /// Locked only to start a call.
    client: Mutex<Client>,
    upstream: Upstream,
    preserve_host: bool,
}

/// A request that the proxy cannot pass on faithfully.
pub(super) struct Refusal(StatusCode, &'static str);

impl Forwarder {
    pub(crate) fn new(
        service: &ServicePolicy,
        transport: Transport,
        upstream: Upstream,
        preserve_host: bool,
    ) -> Self {
        Forwarder {
            // HTTP/2 keeps a sensitive header out of the compression table that callers share.
            client: Mutex::new(SetSensitiveRequestHeaders::new(
                service.http_client().layer(transport),
                [AUTHORIZATION, COOKIE],
            )),
            upstream,
            preserve_host,
        }
    }

    pub(super) async fn forward(&self, mut request: Request<Incoming>) -> Response<Body> {
        let context = match self.prepare(&mut request) {
            Ok(context) => context,
            Err(refusal) => return refusal.into_response(0, Effect::NotApplied),
        };
        // Pinned here, so that the scope moves a pointer and not the whole future.
        let call = pin!(async { self.send(request).await });
        Self::relay(context.scope(call).await)
    }

    fn client(&self) -> MutexGuard<'_, Client> {
        self.client.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn send(&self, request: Request<Incoming>) -> <Client as Service<Request<Incoming>>>::Future {
        let mut client = self.client();
        let mut cx = task::Context::from_waker(Waker::noop());
        let readiness = Service::<Request<Incoming>>::poll_ready(&mut *client, &mut cx);
        debug_assert!(
            matches!(readiness, task::Poll::Ready(Ok(()))),
            "the transport is always ready"
        );
        client.call(request)
    }

    /// The caller's response, with the account of the call in its headers.
    fn relay(result: Result<Response<Body>, Error>) -> Response<Body> {
        let mut response = match result {
            Ok(response) => response,
            // Once sending has begun, only the caller's own body makes a request invalid.
            Err(error)
                if error.failure().code() == "InvalidRequest"
                    && error.effect() == Effect::Unknown =>
            {
                tracing::debug!("{error:#}");
                let refusal = Refusal(
                    StatusCode::BAD_REQUEST,
                    "The request is malformed or incomplete",
                );
                return refusal.into_response(error.attempts(), error.effect());
            }
            Err(error) => {
                // Timeouts and refusals explain themselves. The cause of any other is only known here.
                if std::error::Error::source(&error).is_some() {
                    tracing::warn!("{error:#}");
                }
                error.to_response()
            }
        };
        let report = response.extensions_mut().remove::<Report>();
        let sent = response.extensions().get::<Replayed>().is_none();
        let attempts = report.as_ref().map_or(sent.into(), Report::attempts);
        if headers::has_unknown_coding(response.headers()) {
            let refusal = Refusal(
                StatusCode::BAD_GATEWAY,
                "The upstream used an unsupported transfer coding",
            );
            return refusal.into_response(attempts, Effect::Unknown);
        }

        *response.version_mut() = Version::HTTP_11;
        let failed = response.status().is_client_error() || response.status().is_server_error();
        let headers = response.headers_mut();
        headers::strip_hop_by_hop(headers);
        headers.insert(
            ATTEMPTS,
            match attempts {
                1 => HeaderValue::from_static("1"),
                other => other.into(),
            },
        );
        if let Some(report) = report.filter(|report| failed || report.stop().is_some()) {
            headers.insert(EFFECT, HeaderValue::from_static(report.effect().as_str()));
            if report.failure().is_exhausted() {
                headers.insert(SHOULD_RETRY, HeaderValue::from_static("false"));
            }
        } else if failed && !sent {
            // Only work that may have been applied has a stored result.
            headers.insert(EFFECT, HeaderValue::from_static(Effect::Unknown.as_str()));
        }
        response
    }

    /// Points the request at the upstream, and takes the call's context out of its headers.
    fn prepare(&self, request: &mut Request<Incoming>) -> Result<Context, Refusal> {
        if request.method() == Method::CONNECT {
            return Err(Refusal(
                StatusCode::NOT_IMPLEMENTED,
                "Tunnels are not supported",
            ));
        }
        if headers::has_unknown_coding(request.headers()) {
            return Err(Refusal(
                StatusCode::NOT_IMPLEMENTED,
                "The transfer coding is not supported",
            ));
        }
        let uri = self.upstream.uri(request.uri().path_and_query());
        let asked_for = std::mem::replace(request.uri_mut(), uri);
        *request.version_mut() = Version::HTTP_11;
        let has_body = !request.body().is_end_stream();

        let context = take_own_headers(request)?;
        let headers = request.headers_mut();
        headers::prepare_request(headers, has_body);
        if !self.preserve_host {
            headers.remove(HOST);
        } else if let Some(Ok(host)) = asked_for.authority().map(|host| host.as_str().parse()) {
            // HTTP/2 has the host in the URI.
            headers.insert(HOST, host);
        }
        Ok(context)
    }
}

impl Clone for Forwarder {
    fn clone(&self) -> Self {
        Forwarder {
            client: Mutex::new(self.client().clone()),
            upstream: self.upstream.clone(),
            preserve_host: self.preserve_host,
        }
    }
}

/// Takes out the headers that are addressed to the proxy, and gives the call's context.
fn take_own_headers(request: &mut Request<Incoming>) -> Result<Context, Refusal> {
    let mut context = Context::current();
    let is_ours = |name: &HeaderName| name.as_str().starts_with("ballast-");
    if !request.headers().keys().any(is_ours) {
        return Ok(context);
    }
    super::declaration::take(request).map_err(|why| Refusal(StatusCode::BAD_REQUEST, why))?;
    if let Some(run_id) = take_name(request.headers_mut(), RUN_ID)? {
        context = context.with_run_id(run_id);
    }
    if let Some(subject) = take_name(request.headers_mut(), SUBJECT)? {
        context = context.with_subject(subject);
    }
    Ok(context)
}

/// A name that is given twice is refused, since either choice could be the wrong person's.
pub(super) fn take_name(
    headers: &mut HeaderMap,
    name: HeaderName,
) -> Result<Option<String>, Refusal> {
    let once = headers.get_all(&name).iter().count() == 1;
    let Some(value) = headers.remove(name) else {
        return Ok(None);
    };
    match str::from_utf8(value.as_bytes()) {
        Ok(text) if once && text.len() <= MAX_NAME_BYTES => {
            Ok((!text.is_empty()).then(|| text.to_owned()))
        }
        _ => Err(Refusal(
            StatusCode::BAD_REQUEST,
            "ballast-subject and ballast-run-id each take one value, of at most 1024 bytes of UTF-8",
        )),
    }
}

impl Refusal {
    fn into_response(self, attempts: u32, effect: Effect) -> Response<Body> {
        let Refusal(status, title) = self;
        let document = serde_json::json!({ "title": title, "status": status.as_u16(), "code": "NotForwarded" });
        let mut response = Response::new(Body::from(document.to_string()));
        *response.status_mut() = status;
        response.headers_mut().extend([
            (
                CONTENT_TYPE,
                HeaderValue::from_static("application/problem+json"),
            ),
            (ATTEMPTS, attempts.into()),
            (EFFECT, HeaderValue::from_static(effect.as_str())),
            (SHOULD_RETRY, HeaderValue::from_static("false")),
        ]);
        response
    }
}
