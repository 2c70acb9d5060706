//! Sends a request to the endpoint that was chosen for it.

use http::header::HOST;
use http::{HeaderName, HeaderValue, Request, Uri};

use crate::protocol::Endpoint;
use crate::support::is_credential;

/// The fallback that a request goes to. The adapter moves it to the response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fallback(Endpoint);

/// A request that cannot be addressed is left with no host, and the engine then refuses it.
pub(super) fn address<B>(request: &mut Request<B>, endpoint: &Endpoint) {
    let own = std::mem::take(request.uri_mut());
    let target = own.path_and_query().map_or("/", |target| target.as_str());
    let target = match target.split_once('?') {
        Some((path, query)) if !endpoint.gets_credentials() => {
            let kept = Vec::from_iter(query.split('&').filter(|pair| !is_secret_parameter(pair)));
            let mark = if kept.is_empty() { "" } else { "?" };
            &format!("{path}{mark}{}", kept.join("&"))
        }
        _ => target,
    };
    let slash = if target.starts_with('/') { "" } else { "/" };
    let stays_below = endpoint.base_path().is_empty() || !may_climb(own.path());
    let (true, Ok(uri)) = (
        stays_below,
        Uri::try_from(format!("{}{slash}{target}", endpoint.url())),
    ) else {
        return;
    };
    *request.uri_mut() = uri;
    request.extensions_mut().insert(endpoint.clone());
    if endpoint.is_fallback() {
        request.extensions_mut().insert(Fallback(endpoint.clone()));
    }
    let headers = request.headers_mut();
    if endpoint.is_fallback() {
        headers.remove(HOST);
    } else if let Some(Ok(name)) = endpoint.dns_name().map(HeaderValue::from_str)
        && let Ok(entry) = headers.try_entry(HOST)
    {
        let _ = entry.or_try_insert(name);
    }
    if !endpoint.gets_credentials() {
        let secret = headers
            .iter()
            .filter(|(name, value)| value.is_sensitive() || may_be_secret(name.as_str()));
        for name in Vec::from_iter(secret.map(|(name, _)| name.clone())) {
            headers.remove(name);
        }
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

/// Providers name their keys in too many ways for a list, and a header too few does less harm.
fn may_be_secret(name: &str) -> bool {
    const WORDS: [&str; 9] = [
        "auth",
        "key",
        "token",
        "secret",
        "signature",
        "password",
        "credential",
        "session",
        "jwt",
    ];
    is_credential(name)
        || (name != "idempotency-key" && WORDS.iter().any(|word| name.contains(word)))
}

/// Whether some server would read a segment of `path` as `..`.
pub fn may_climb(path: &str) -> bool {
    let decoded = Vec::from_iter(percent_encoding::percent_decode_str(path));
    let mut segments = decoded.split(|byte| b"/\\".contains(byte));
    segments.any(|segment| segment == b".." || segment.starts_with(b"..;"))
}

/// Only by the whole name, because a parameter too few changes what is asked.
fn is_secret_parameter(pair: &str) -> bool {
    const NAMES: [&str; 9] = [
        "key",
        "apikey",
        "api_key",
        "access_token",
        "client_secret",
        "sig",
        "signature",
        "x-amz-signature",
        "x-goog-signature",
    ];
    let name = pair.split_once('=').map_or(pair, |(name, _)| name);
    let name = percent_encoding::percent_decode_str(name).decode_utf8_lossy();
    is_credential(&name)
        || NAMES
            .iter()
            .any(|secret| secret.eq_ignore_ascii_case(&name))
}
