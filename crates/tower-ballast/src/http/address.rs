//! Sends a request to the endpoint that was chosen for it.

use http::header::HOST;
use http::{HeaderName, HeaderValue, Request, Uri};

use super::credentials;
use crate::protocol::Endpoint;

/// The fallback that a request goes to. The adapter moves it to the response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fallback(Endpoint);

/// A request that cannot be addressed is left with no host, and the engine then refuses it.
pub(super) fn address<B>(request: &mut Request<B>, endpoint: &Endpoint) {
    // The engine has checked this, unless a reload added the fallback after the call began.
    let is_settled =
        endpoint.foreign().is_none() || endpoint.settles(&credentials::doubts(request));
    let own = std::mem::take(request.uri_mut());
    let target = own.path_and_query().map_or("/", |target| target.as_str());
    let target = match endpoint.foreign() {
        Some(group) => &credentials::strip_target(target, group),
        None => target,
    };
    let slash = if target.starts_with('/') { "" } else { "/" };
    let stays_below = endpoint.base_path().is_empty() || !may_climb(own.path());
    let (true, Ok(uri)) = (
        is_settled && stays_below,
        Uri::try_from(format!("{}{slash}{target}", endpoint.url())),
    ) else {
        return;
    };
    *request.uri_mut() = uri;
    request.extensions_mut().insert(endpoint.clone());
    if endpoint.foreign().is_some() {
        request.extensions_mut().insert(Fallback(endpoint.clone()));
    }
    let headers = request.headers_mut();
    if let Some(group) = endpoint.foreign() {
        headers.remove(HOST);
        credentials::strip_headers(headers, group);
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

/// Whether some server would read a segment of `path` as `..`.
pub fn may_climb(path: &str) -> bool {
    let decoded = Vec::from_iter(percent_encoding::percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| segment == b".." || segment.starts_with(b"..;"))
}
