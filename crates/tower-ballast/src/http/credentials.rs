//! Keeps a caller's credentials from a fallback.

use http::{HeaderMap, Request};

use super::Unseen;
use super::model::ModelCall;
use crate::credential::{self, Secrecy};
use crate::protocol::{FallbackGroup, PossibleCredential};

/// These name the caller's account at the first provider, and another would reject the call for them.
/// They are no secret, so they are not credentials anywhere else.
const ACCOUNT_HEADERS: [&str; 2] = ["openai-organization", "openai-project"];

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
    let unread = (request.extensions().get::<ModelCall>())
        .is_some_and(|call| call.may_hide_model)
        .then_some(PossibleCredential::UnreadModel);
    headers
        .chain(parameters)
        .chain(unseen)
        .chain(unread)
        .collect()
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
        let general = match ACCOUNT_HEADERS.contains(&name.as_str()) {
            true => Secrecy::Credential,
            false => credential::header_field(name, value),
        };
        group.secrecy(name.as_str(), general) != Secrecy::Ordinary
    });
    for name in Vec::from_iter(secret.map(|(name, _)| name.clone())) {
        headers.remove(name);
    }
}
