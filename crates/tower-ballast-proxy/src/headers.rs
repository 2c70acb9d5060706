//! The headers that the proxy reads or writes, and those that belong to one connection.

use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HeaderMap, HeaderName, HeaderValue, TE,
    TRANSFER_ENCODING, UPGRADE,
};

pub(crate) const ATTEMPTS: HeaderName = HeaderName::from_static("ballast-attempts");
pub(crate) const EFFECT: HeaderName = HeaderName::from_static("ballast-effect");
pub(crate) const GRPC_STATUS: HeaderName = HeaderName::from_static("grpc-status");
pub(crate) const GRPC_MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
pub(crate) const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub(crate) const SHOULD_RETRY: HeaderName = HeaderName::from_static("x-should-retry");

pub(crate) fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// The protocols that a message asks or agrees to switch to. Other forms of HTTP are left out,
/// because their requests would pass the policy unseen.
pub(crate) fn upgrade(headers: &HeaderMap) -> Option<HeaderValue> {
    if !tokens(headers, CONNECTION).any(|token| token.eq_ignore_ascii_case(b"upgrade")) {
        return None;
    }
    let is_http = |protocol: &[u8]| {
        let name = protocol
            .split(|byte| *byte == b'/')
            .next()
            .unwrap_or_default();
        ["", "h2", "h2c", "http", "tls"]
            .iter()
            .any(|http| name.eq_ignore_ascii_case(http.as_bytes()))
    };
    let protocols = Vec::from_iter(tokens(headers, UPGRADE).filter(|protocol| !is_http(protocol)));
    let joined = HeaderValue::from_bytes(&protocols.join(&b", "[..]));
    joined.ok().filter(|joined| !joined.is_empty())
}

pub(crate) fn set_upgrade(headers: &mut HeaderMap, protocols: HeaderValue) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, protocols);
}

fn is_hop_by_hop(name: &[u8]) -> bool {
    matches!(
        name,
        b"connection"
            | b"keep-alive"
            | b"proxy-authenticate"
            | b"proxy-authorization"
            | b"proxy-connection"
            | b"te"
            | b"transfer-encoding"
            | b"upgrade"
    )
}

fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let values = headers.get_all(name).into_iter();
    values
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let next = |headers: &HeaderMap| {
        let mut names = headers.keys();
        names
            .find(|name| is_hop_by_hop(name.as_str().as_bytes()))
            .cloned()
    };
    let mut found = next(headers);
    if found.is_none() {
        return;
    }
    let named: Vec<_> = tokens(headers, CONNECTION)
        .filter(|name| !is_hop_by_hop(name))
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .collect();
    // The chunks framed the message, so a length beside them is wrong.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    for name in named {
        headers.remove(name);
    }
    while let Some(name) = found {
        headers.remove(name);
        found = next(headers);
    }
}

/// hyper undoes only `chunked`. Passing on any other coding without its header would corrupt the body.
pub(crate) fn has_unknown_coding(headers: &HeaderMap) -> bool {
    tokens(headers, TRANSFER_ENCODING).any(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
}

pub(crate) fn prepare_request(headers: &mut HeaderMap, has_body: bool) {
    let takes_trailers = tokens(headers, TE).any(|token| token.eq_ignore_ascii_case(b"trailers"));
    strip_hop_by_hop(headers);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    // Without this, hyper takes a GET of unknown length to have no body.
    if has_body && !headers.contains_key(CONTENT_LENGTH) {
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    // HTTP/2 may split cookies over several fields, where HTTP/1.1 allows one.
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let cookies: Vec<_> = headers
            .get_all(COOKIE)
            .iter()
            .map(HeaderValue::as_bytes)
            .collect();
        if let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}
