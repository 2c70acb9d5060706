//! The headers in which a caller names its subject and run, and declares its data to governance.

use http::{HeaderMap, HeaderName, Request};
use tower_ballast::Context;
use tower_ballast::governance::{Declaration, Digest};

const DATASET: &str = "ballast-dataset";
const MASKED: &str = "ballast-masked";
const VALIDATED: &str = "ballast-validated";
const RUN_ID: &str = "ballast-run-id";
const SUBJECT: &str = "ballast-subject";
const MAX_NAME_BYTES: usize = 1_024;

/// Takes out the headers that are addressed to the proxy, and gives the call's context.
pub(crate) fn take<B>(request: &mut Request<B>) -> Result<Context, &'static str> {
    let mut context = Context::current();
    let is_ours = |name: &HeaderName| name.as_str().starts_with("ballast-");
    if !request.headers().keys().any(is_ours) {
        return Ok(context);
    }
    take_declaration(request)?;
    if let Some(run_id) = take_name(request.headers_mut(), RUN_ID)? {
        context = context.with_run_id(run_id);
    }
    if let Some(subject) = take_name(request.headers_mut(), SUBJECT)? {
        context = context.with_subject(subject);
    }
    Ok(context)
}

/// A name that is given twice is refused, since either choice could be the wrong person's.
fn take_name(headers: &mut HeaderMap, name: &'static str) -> Result<Option<String>, &'static str> {
    // Most are absent, and a pass over the names costs less than hashing one.
    let Some(name) = headers.keys().find(|each| each.as_str() == name).cloned() else {
        return Ok(None);
    };
    let once = headers.get_all(&name).iter().count() == 1;
    let value = headers.remove(name).expect("found above");
    match str::from_utf8(value.as_bytes()) {
        Ok(text) if once && text.len() <= MAX_NAME_BYTES => {
            Ok((!text.is_empty()).then(|| text.to_owned()))
        }
        _ => Err(
            "ballast-subject and ballast-run-id each take one value, of at most 1024 bytes of UTF-8",
        ),
    }
}

fn take_declaration<B>(request: &mut Request<B>) -> Result<(), &'static str> {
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
    match take_name(headers, name) {
        // Some clients join repeated headers with a comma.
        Ok(value) if !value.as_ref().is_some_and(|value| value.contains(',')) => Ok(value),
        _ => Err(malformed),
    }
}
