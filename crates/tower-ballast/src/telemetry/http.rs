//! OpenTelemetry's conventions for HTTP spans, and the `traceparent` header.

use std::any::Any;
use std::sync::Arc;

use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode, Uri};
use tracing::field::Empty;
use tracing::{Span, info_span, record_all};

use super::propagation::propagator;
use super::spans::{self, ATTEMPT, TARGET};
use crate::credential::path_for_logs;
use crate::policy::Spans;
use crate::support::{OTHER, clip};

static TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
static TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

fn resume(headers: &HeaderMap) -> Option<Box<dyn Any>> {
    let propagator = propagator()?;
    let parent = headers.get(&TRACEPARENT)?.to_str().ok()?;
    let states = headers
        .get_all(&TRACESTATE)
        .iter()
        .flat_map(HeaderValue::to_str);
    propagator.resume(parent, &states.collect::<Vec<_>>().join(","))
}

/// Continues the trace that an outgoing request already names, as a proxied one does, unless the
/// call is made within a span.
#[inline]
pub(crate) fn resume_relayed(headers: &HeaderMap) -> Option<Box<dyn Any>> {
    propagator()?;
    Span::current().is_none().then(|| resume(headers))?
}

/// Describes a request on its attempt's span, and names that span in the request.
#[inline]
pub(crate) fn note_request<B>(request: &mut Request<B>, attempt: u32) {
    if let Some(span) = spans::current(ATTEMPT) {
        describe_request(&span, request.method(), request.uri(), attempt);
    }
    if let Some((parent, state)) = propagator().and_then(|propagator| propagator.current())
        && !signs_trace_headers(request)
    {
        let headers = request.headers_mut();
        for (name, value) in [(&TRACEPARENT, parent), (&TRACESTATE, state)] {
            match HeaderValue::try_from(value) {
                // Fails only when the map is full, and then the request goes without.
                Ok(value) if !value.is_empty() => drop(headers.try_insert(name, value)),
                _ => drop(headers.remove(name)),
            }
        }
    }
}

/// Whether a signature (SigV4 or RFC 9421) covers a trace header, which then must not change.
fn signs_trace_headers<B>(request: &Request<B>) -> bool {
    let headers = request.headers();
    let lists = [headers.get(AUTHORIZATION), headers.get("signature-input")];
    let lists = lists.into_iter().flatten().flat_map(HeaderValue::to_str);
    let mut lists = lists.chain(request.uri().query());
    lists.any(|list| list.contains(TRACEPARENT.as_str()) || list.contains(TRACESTATE.as_str()))
}

fn describe_request(span: &Span, method: &Method, uri: &Uri, attempt: u32) {
    let address = uri.scheme_str().zip(uri.host());
    let usual_port = |scheme| if scheme == "https" { 443 } else { 80 };
    // Built from its parts, so that the user, password and query stay out.
    let url = address.map(|(scheme, host)| {
        let port = uri.port();
        let (colon, port) = port.as_ref().map_or(("", ""), |port| (":", port.as_str()));
        let path = path_for_logs(uri.path());
        [scheme, "://", clip(host), colon, port, clip(&path)].concat()
    });
    // At once, because each call of a log subscriber looks the span up and locks it.
    record_all!(
        span,
        http.request.method = known_method(method).unwrap_or(OTHER),
        http.request.resend_count = (attempt > 1).then(|| i64::from(attempt - 1)),
        server.address = address.map(|(_, host)| clip(host.trim_matches(['[', ']']))),
        server.port =
            address.map(|(scheme, _)| i64::from(uri.port_u16().unwrap_or(usual_port(scheme)))),
        url.full = url.as_deref(),
    );
}

/// Writes a response's status on its attempt's span.
#[inline]
pub(crate) fn note_status(status: StatusCode) {
    if let Some(span) = spans::current(ATTEMPT) {
        span.record("http.response.status_code", i64::from(status.as_u16()));
    }
}

/// `None` for a made-up method, of which there can be any number.
fn known_method(method: &Method) -> Option<&str> {
    match method.as_str() {
        known @ ("GET" | "HEAD" | "POST" | "PUT" | "DELETE" | "CONNECT" | "OPTIONS" | "TRACE"
        | "PATCH" | "QUERY") => Some(known),
        _ => None,
    }
}

/// The span of a request that a server is handling.
pub(crate) struct ServerSpan(Option<Arc<Span>>);

impl ServerSpan {
    #[inline]
    pub(crate) fn new<B>(service: &str, spans: Spans, request: &Request<B>) -> Self {
        Self(spans::wanted(spans.are_wanted(), || {
            Some(server_span(service, request))
        }))
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<spans::Entered> {
        spans::enter(&self.0)
    }

    #[inline]
    pub(crate) fn end(&mut self, status: StatusCode) {
        let Some(span) = self.0.take() else { return };
        span.record("http.response.status_code", i64::from(status.as_u16()));
        if status.is_server_error() {
            span.record("error.type", status.as_str());
            span.record("otel.status_code", "error");
        }
    }
}

impl Drop for ServerSpan {
    fn drop(&mut self) {
        // An exported span ends when it was last left, and a hang-up comes later than that.
        drop(self.enter());
    }
}

fn server_span<B>(service: &str, request: &Request<B>) -> Span {
    #[cfg(feature = "axum-08")]
    let route = request
        .extensions()
        .get()
        .map(axum::extract::MatchedPath::as_str);
    #[cfg(not(feature = "axum-08"))]
    let route: Option<&str> = None;
    let method = known_method(request.method());
    let name = method.unwrap_or("HTTP");
    let _remote_parent = resume(request.headers());
    let path = path_for_logs(request.uri().path());
    let probe = super::exporter::probe();
    info_span!(
        target: TARGET,
        "ballast.serve",
        otel.kind = "server",
        otel.name = route.map_or_else(|| name.to_owned(), |route| format!("{name} {route}")),
        ballast.service = service,
        http.request.method = method.unwrap_or(OTHER),
        http.route = route,
        // An HTTP/1.1 target names no scheme, and TLS, if there is any, has ended before this layer.
        url.scheme = request.uri().scheme_str().unwrap_or("http"),
        url.path = clip(&path),
        log.probe = probe,
        http.response.status_code = Empty,
        "error.type" = Empty,
        otel.status_code = Empty,
    )
}
