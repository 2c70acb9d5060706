//! Finds a catalogued code in the start of an error body. Such a code outranks the status.

use serde_json::Value;

use crate::outcome::Failure;

/// The most of an error body that is read before classifying it.
pub(super) const PREFIX_LIMIT: usize = 16 * 1024;

/// What the body said. It is kept among the response's extensions, so that the body is parsed once.
#[derive(Clone, Debug)]
pub(super) struct BodyVerdict(pub(super) Failure);

pub(super) fn verdict(prefix: &[u8]) -> Option<BodyVerdict> {
    let json: Value = serde_json::from_slice(prefix).ok()?;
    let places = ["/error/code", "/error/type", "/code", "/error"];
    let mut codes = places
        .iter()
        .filter_map(|place| json.pointer(place)?.as_str());
    // Only these: a relayed `ConnectionRefusedError` says nothing about this request's effect.
    let known = codes.find(|code| ["idempotency_key_in_use", "warmup_required"].contains(code))?;
    Failure::catalogued(known.to_owned()).map(BodyVerdict)
}
