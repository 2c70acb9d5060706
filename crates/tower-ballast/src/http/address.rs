//! Sends a request to the endpoint that was chosen for it.

use http::header::{ACCEPT_ENCODING, HOST};
use http::{HeaderName, HeaderValue, Request, Response, Uri};

use super::inference::is_inference;
use super::{Body, ReplayBody, credentials, echo, model};
use crate::credential;
use crate::protocol::Endpoint;

/// The fallback that a request goes to. The adapter moves it to the response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fallback {
    endpoint: Endpoint,
    /// The route names no resource but a model, so a 404 means that the model or the route is missing.
    pub(super) names_only_a_model: bool,
}

impl Fallback {
    /// Takes the group's own parameters, which may hold its key, out of its response.
    pub(super) fn hide_query(&self, response: &mut Response<Body>) {
        let group = self.endpoint.fallback_group();
        if let Some(own) = group.and_then(|group| group.query.as_deref()) {
            echo::hide(own, response);
        }
    }
}

/// A request that cannot be addressed is left with no host, and the engine then refuses it.
pub(super) fn address<B: ReplayBody>(request: &mut Request<B>, endpoint: &Endpoint) {
    // The engine has checked this, unless a reload added the fallback after the call began.
    let is_settled = endpoint.fallback_group().is_none()
        || endpoint.settles(&credentials::possible_credentials(request));
    // A request for a response may name an earlier one.
    let names_only_a_model = endpoint.fallback_group().is_some()
        && is_inference(request)
        && !request.uri().path().contains("/responses");
    let own = std::mem::take(request.uri_mut());
    let target = own.path_and_query().map_or("/", |target| target.as_str());
    let target = match endpoint.fallback_group() {
        Some(group) => &with_query(
            credentials::strip_target(target, group),
            group.query.as_deref(),
        ),
        None => target,
    };
    let slash = if target.starts_with('/') { "" } else { "/" };
    let stays_below = endpoint.base_path().is_empty() || !may_climb(own.path());
    let (true, Ok(uri)) = (
        is_settled && stays_below,
        Uri::try_from([endpoint.url(), slash, target].concat()),
    ) else {
        return;
    };
    *request.uri_mut() = uri;
    request.extensions_mut().insert(endpoint.clone());
    if let Some(group) = endpoint.fallback_group() {
        let endpoint = endpoint.clone();
        request.extensions_mut().insert(Fallback {
            endpoint,
            names_only_a_model,
        });
        if let Some(model) = &group.model {
            model::replace_model(request, model);
        }
    }
    let headers = request.headers_mut();
    if let Some(group) = endpoint.fallback_group() {
        headers.remove(HOST);
        credentials::strip_headers(headers, group);
        if group.query.as_deref().is_some_and(echo::has_secret) {
            // An echo of it could not be found in a compressed reply.
            let _ = headers.try_insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
    } else if let Some(Ok(name)) = endpoint.dns_name().map(HeaderValue::from_str)
        && let Ok(entry) = headers.try_entry(HOST)
    {
        let _ = entry.or_try_insert(name);
    }
    for (name, value) in endpoint.headers() {
        if let (Ok(name), Ok(mut value)) = (
            HeaderName::try_from(name),
            HeaderValue::from_bytes(value.as_bytes()),
        ) {
            value.set_sensitive(true);
            let _ = headers.try_insert(name, value);
        }
    }
}

/// Adds a group's own parameters, in place of any that the request has by the same names.
fn with_query(target: String, own: Option<&str>) -> String {
    let Some(own) = own else { return target };
    let (path, query) = target.split_once('?').unwrap_or((&target, ""));
    let name = |pair| credential::query_pair(pair).0;
    let is_kept = |pair: &&str| {
        !pair.is_empty()
            && own
                .split('&')
                .all(|it| name(it) != credential::query_pair(pair).0)
    };
    let pairs = Vec::from_iter(query.split('&').filter(is_kept).chain([own]));
    format!("{path}?{}", pairs.join("&"))
}

/// Whether some server would read a segment of `path` as `..`.
pub fn may_climb(path: &str) -> bool {
    let decoded = Vec::from_iter(percent_encoding::percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| segment == b".." || segment.starts_with(b"..;"))
}
