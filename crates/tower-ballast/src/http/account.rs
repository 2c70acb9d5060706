//! Tells apart the calls that may spend different quotas at one host.

use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;

use http::Request;

use super::inference::is_inference;
use super::model::ModelCall;
use crate::credential::{self, Secrecy};

/// Words in the name of a header that says whom a call is billed to.
const PAYERS: [&str; 6] = [
    "tenant",
    "account",
    "organization",
    "project",
    "workspace",
    "client-id",
];

/// Runs for each header of each call, so it compares in place and sets up no `str` searcher.
fn names_a_payer(name: &[u8]) -> bool {
    let is_at = |at| (PAYERS.iter()).any(|word| name[at..].starts_with(word.as_bytes()));
    (0..name.len()).any(is_at)
}

/// A digest of the credentials, the route and the model. It is keyed, and means nothing elsewhere.
pub(super) fn digest<B>(request: &Request<B>) -> u64 {
    static KEY: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    // A sum, because the order of headers and parameters does not matter.
    let headers = request.headers().iter().filter(|(name, value)| {
        credential::header_field(name, value) != Secrecy::Ordinary
            || names_a_payer(name.as_str().as_bytes())
    });
    let parameters = (request.uri().query().into_iter())
        .flat_map(|query| query.split('&'))
        .filter(|pair| credential::query_pair(pair).1 != Secrecy::Ordinary);
    let secrets = (headers.map(|header| KEY.hash_one(header)))
        .chain(parameters.map(|pair| KEY.hash_one(pair)))
        .fold(0, u64::wrapping_add);

    let mut hasher = KEY.build_hasher();
    let model = request.extensions().get().and_then(ModelCall::model);
    (secrets, request.method(), model).hash(&mut hasher);
    // A segment with a digit is mostly an id, but on a route for inference it may be the model.
    let keeps_all = is_inference(request);
    for segment in request.uri().path().split('/') {
        let is_id = !keeps_all && segment.contains(|c: char| c.is_ascii_digit());
        (!is_id).then_some(segment).hash(&mut hasher);
    }
    hasher.finish()
}
