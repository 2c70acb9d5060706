//! The headers in which a caller declares its data to governance.

use http::{HeaderMap, Request};
use tower_ballast::governance::{Declaration, Digest};

const DATASET: &str = "ballast-dataset";
const MASKED: &str = "ballast-masked";
const VALIDATED: &str = "ballast-validated";

/// Moves them out of the headers and into the request's [`Declaration`].
pub(super) fn take<B>(request: &mut Request<B>) -> Result<(), &'static str> {
    let headers = request.headers_mut();
    let digest = |text: String| {
        let malformed =
            "ballast-masked and ballast-validated take a SHA-256 digest in 64 hexadecimal digits";
        text.parse::<Digest>().map_err(|_| malformed)
    };
    let mut declaration = Declaration::new();
    if let Some(dataset) = take_one(headers, DATASET)? {
        declaration = declaration.dataset(dataset);
    }
    if let Some(masked) = take_one(headers, MASKED)? {
        declaration = declaration.masked(digest(masked)?);
    }
    if let Some(validated) = take_one(headers, VALIDATED)? {
        declaration = declaration.validated(digest(validated)?);
    }
    if declaration != Declaration::new() {
        request.extensions_mut().insert(declaration);
    }
    Ok(())
}

fn take_one(headers: &mut HeaderMap, name: &'static str) -> Result<Option<String>, &'static str> {
    let malformed = "ballast-dataset, ballast-masked and ballast-validated each take one value";
    match super::forward::take_name(headers, http::HeaderName::from_static(name)) {
        // Some clients join repeated headers with a comma.
        Ok(value) if !value.as_ref().is_some_and(|value| value.contains(',')) => Ok(value),
        _ => Err(malformed),
    }
}
