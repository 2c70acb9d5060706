//! The parts of a request's head that a repeat must have unchanged.
//!
//! Any header may say what a request does, as `X-Amz-Target` does. So all count, but for those that
//! are known to describe only one try.

use std::net::IpAddr;

use http::header::{ACCEPT, HOST};
use http::uri::Authority;
use http::{HeaderName, Request};

use super::signer;
use crate::credential::{self, Secrecy};
use crate::http::Unseen;
use crate::http::headers::text;
use crate::idempotency::Field;

/// A request extension: the URI's host is one of several replicas, which the caller has chosen.
/// A repeat of its idempotency key may then name another, and is still the same request.
#[derive(Clone, Copy, Debug)]
pub struct Replica;

#[rustfmt::skip]
const PER_TRY: &[&str] = &[
    "accept-charset", "accept-encoding", "accept-language", "b3", "baggage", "cache-control", "cdn-loop",
    "cf-ew-via", "cf-ipcountry", "cf-ray", "cf-visitor", "connection", "content-length", "date", "dnt",
    "expect", "forwarded", "grpc-accept-encoding", "idempotency-key", "keep-alive", "newrelic", "origin",
    "postman-token", "pragma", "proxy-connection", "referer", "te", "traceparent",
    "tracestate", "trailer", "transfer-encoding", "via", "x-amz-cf-id", "x-amz-date", "x-arr-log-id",
    "x-azure-ref", "x-date", "x-forwarded-for", "x-forwarded-port", "x-forwarded-proto",
    "x-forwarded-scheme", "x-forwarded-server", "x-goog-api-client", "x-goog-date", "x-ms-date",
    "x-original-forwarded-for", "x-request-start", "x-requested-with", "x-scheme", "x-varnish",
];

#[rustfmt::skip]
const PER_TRY_PREFIXES: &[&str] = &[
    "amz-sdk-", "cloudfront-", "sec-ch-", "sec-fetch-", "sec-gpc", "sw8", "x-b3-", "x-datadog-", "x-envoy-",
    "x-instana-", "x-newrelic-", "x-ot-", "x-stainless-", "x-vercel-",
];

/// Words that mark such a header, whichever vendor's it is.
#[rustfmt::skip]
const PER_TRY_WORDS: &[&str] = &[
    "attempt", "attempts", "client-ip", "connecting-ip", "correlation", "correlationid", "deadline",
    "invocation-id", "nonce", "priority", "real-ip", "req-id", "request-context", "request-id", "requestid",
    "retries", "retry", "span", "spanid", "telemetry", "timeout", "timestamp", "trace", "traceid",
    "traceparent", "user-agent",
];

fn is_per_try(name: &HeaderName) -> bool {
    let (name, words) = (name.as_str(), name.as_str().replace('_', "-"));
    let begins_at = |at: usize| {
        let ends_word = |rest: &str| rest.is_empty() || rest.starts_with('-');
        (PER_TRY_WORDS.iter()).any(|it| words[at..].strip_prefix(it).is_some_and(ends_word))
    };
    let is_listed = PER_TRY.contains(&name)
        || PER_TRY_PREFIXES.iter().any(|it| name.starts_with(it))
        || begins_at(0)
        || words.match_indices('-').any(|(at, _)| begins_at(at + 1));
    // A vendor's prefix also covers its tokens, such as `X-Vercel-Oidc-Token`.
    is_listed && credential::header(name, b"") == Secrecy::Ordinary
}

pub(super) fn of<B>(request: &Request<B>, is_server: bool) -> Vec<Field> {
    let (mut fields, mut proofs, mut is_named) = (place(request, is_server), Vec::new(), false);
    for (name, value) in request.headers() {
        if name == HOST || is_per_try(name) || (name == ACCEPT && value == "*/*") {
            continue;
        }
        let (secrecy, name) = (credential::header_field(name, value), name.as_str());
        let value = value.as_bytes();
        if let Some(signer) = signer::of(name, value) {
            is_named = true;
            fields.push(Field::credential(name, signer));
        } else if secrecy != Secrecy::Ordinary && signer::is_proof(name) {
            proofs.push(Field::credential(name, value));
        } else if secrecy == Secrecy::Credential {
            is_named = true;
            fields.push(Field::credential(name, value));
        } else {
            fields.push(Field::new(name, value));
        }
    }
    // A signature changes with each try. It is compared only if nothing else says who is calling.
    fields.extend(proofs.into_iter().filter(|_| !is_named));
    if !is_named && !is_server && Unseen::of(request).headers {
        fields.push(Field::unseen_credential());
    }
    fields
}

/// Where the request goes, without the listener's own address or a chosen replica's.
fn place<B>(request: &Request<B>, is_server: bool) -> Vec<Field> {
    let (uri, mut fields) = (request.uri(), Vec::new());
    if !is_server && request.extensions().get::<Replica>().is_none() {
        let usual_port = if uri.scheme_str() == Some("https") {
            443
        } else {
            80
        };
        let (host, port) = (uri.host().unwrap_or_default(), uri.port_u16());
        let address = format!("{}:{}", plain(host), port.unwrap_or(usual_port));
        fields.push(Field::new("host", address));
    }
    // HTTP/2 has a server's `Host` in the URI.
    let named = uri.authority().filter(|_| is_server).cloned();
    let named = named.or_else(|| text(request.headers(), HOST)?.parse::<Authority>().ok());
    let is_address = |host: &String| {
        host == "localhost" || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
    };
    let name = named.map(|named| plain(named.host()));
    fields.extend(
        name.filter(|name| !is_address(name))
            .map(|name| Field::new("host", name)),
    );
    fields
}

fn plain(host: &str) -> String {
    host.trim_end_matches('.').to_ascii_lowercase()
}
