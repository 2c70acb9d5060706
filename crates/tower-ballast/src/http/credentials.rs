//! Keeps a caller's credentials from a fallback.

use http::{HeaderMap, Request};

use super::Unseen;
use crate::credential::{self, Secrecy};
use crate::protocol::{FallbackGroup, PossibleCredential};

/// The parts of `request` that a fallback must have a ruling on.
pub(super) fn possible_credentials<B>(request: &Request<B>) -> Vec<PossibleCredential> {
    let headers = (request.headers().iter())
        .filter(|(name, value)| credential::header_field(name, value) == Secrecy::Unclear)
        .map(|(name, _)| PossibleCredential::Header(name.to_string()));
    // Few servers read a path's parameters, and to the others they are part of a name.
    let in_path = (request.uri().path().split('/'))
        .flat_map(|segment| segment.split(';').skip(1))
        .filter(|pair| pair.contains('='))
        .map(credential::query_pair)
        .map(|(name, secrecy)| (name, secrecy.min(Secrecy::Unclear)));
    let parameters = (request.uri().query().into_iter())
        .flat_map(|query| query.split('&').map(credential::query_pair))
        .chain(in_path)
        .filter(|(_, secrecy)| *secrecy == Secrecy::Unclear)
        .map(|(name, _)| PossibleCredential::Parameter(name.into_owned()));
    let unseen = Unseen::of(request)
        .headers
        .then_some(PossibleCredential::UnseenHeaders);
    headers.chain(parameters).chain(unseen).collect()
}

/// `target` with only the parameters that `group` may have.
pub(super) fn strip_target(target: &str, group: &FallbackGroup) -> String {
    let is_kept = |pair: &str| {
        let (name, secrecy) = credential::query_pair(pair);
        group.secrecy(&name, secrecy) == Secrecy::Ordinary
    };
    let Some((path, query)) = target.split_once('?') else {
        return credential::filter_path(target, is_kept).into_owned();
    };
    let path = credential::filter_path(path, is_kept);
    let kept = Vec::from_iter(query.split('&').filter(|pair| is_kept(pair)));
    let mark = if kept.is_empty() { "" } else { "?" };
    format!("{path}{mark}{}", kept.join("&"))
}

/// Leaves only the headers that `group` may have.
pub(super) fn strip_headers(headers: &mut HeaderMap, group: &FallbackGroup) {
    let secret = headers.iter().filter(|(name, value)| {
        group.secrecy(name.as_str(), credential::header_field(name, value)) != Secrecy::Ordinary
    });
    for name in Vec::from_iter(secret.map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
}
