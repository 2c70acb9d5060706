//! Neo4j's Query API and its older HTTP API, which list `errors` under any status.
//!
//! Under a successful status they follow the rows, so they are looked for at the reply's end.

use std::borrow::Cow;
use std::io::Read;

use http::{Method, Request, Response};
use serde_json::Value;

use super::{LateVerdict, decode, json};
use crate::http::Body;
use crate::http::headers::is_live_stream;
use crate::outcome::{Effect, Failure};

/// A reply up to this size is held back, so that its error can be retried.
const HELD_LIMIT: usize = 256 * 1024;
/// How much of a reply's end is searched. An error's message may quote a large value.
const END_BYTES: usize = HELD_LIMIT;
/// The most that a held reply is decompressed to.
const DECODED_LIMIT: usize = 16 << 20;
const ERRORS: &str = "\"errors\"";
/// Few members follow the outermost `errors`, so only the last mentions of it are tried.
const MENTIONS_TRIED: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Endpoint {
    /// The request starts its own transaction.
    Begin,
    /// The request goes on with a transaction, which any error ends.
    Continue,
}

impl Endpoint {
    #[inline]
    pub(super) fn of<B>(request: &Request<B>) -> Option<Self> {
        // Every POST comes here, and in a short text this is much the quickest search.
        let path = request.uri().path();
        let at = path
            .as_bytes()
            .array_windows()
            .position(|it| it == b"/db/")?;
        let in_server = &path[at + "/db/".len()..];
        let (_database, endpoint) = in_server.trim_end_matches('/').split_once('/')?;
        match endpoint {
            _ if request.method() != Method::POST => None,
            "query/v2" | "query/v2/tx" | "tx" | "tx/commit" => Some(Self::Begin),
            _ => (endpoint.starts_with("query/v2/tx/") || endpoint.starts_with("tx/"))
                .then_some(Self::Continue),
        }
    }

    /// The failure in an error body.
    pub(super) fn failure(self, body: &Value) -> Option<Failure> {
        Some(self.weigh(first_error(&body["errors"])?))
    }

    /// The failure in a successful reply, if all of it has been `read`. Any less may end in a row
    /// that looks like an error.
    pub(super) fn failure_after_rows(
        self,
        response: &Response<Body>,
        read: &[u8],
    ) -> Option<Failure> {
        if response.body().has_more_data() {
            return None;
        }
        let plain = match decode::is_encoded(response.headers()) {
            true => Cow::Owned(decode::whole(response.headers(), read, DECODED_LIMIT)?),
            false => Cow::Borrowed(read),
        };
        Some(self.weigh(error_at_end(&plain, is_live_stream(response.headers()))?))
    }

    /// Looks for a failure in a successful reply as its reader gets it.
    pub(super) fn watch_rows(self, response: &mut Response<Body>) {
        if decode::is_encoded(response.headers()) {
            return;
        }
        let (verdict, is_lines) = (LateVerdict::default(), is_live_stream(response.headers()));
        response.extensions_mut().insert(verdict.clone());
        let mut end = Vec::new();
        response.body_mut().tap(move |data| match data {
            Some(data) => {
                if end.len() > 2 * END_BYTES {
                    end.drain(..end.len() - END_BYTES);
                }
                end.extend_from_slice(last_bytes(data));
            }
            None => {
                if let Some(failure) = error_at_end(&end, is_lines) {
                    verdict.0.get_or_init(|| self.weigh(failure));
                }
            }
        });
    }

    fn weigh(self, failure: Failure) -> Failure {
        // Only the caller can run the earlier statements again.
        match self {
            Self::Begin => failure,
            Self::Continue => failure.with_transient(false),
        }
    }
}

#[inline]
pub(in crate::http) fn begins_neo4j_transaction<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST && Endpoint::of(request) == Some(Endpoint::Begin)
}

/// How much of a successful reply to hold back: none, if its rows come as a stream of lines.
pub(super) fn limit<B>(response: &Response<B>) -> Option<usize> {
    (response.status().is_success() && !is_live_stream(response.headers())).then_some(HELD_LIMIT)
}

/// Neo4j's error, from a URL that is not Neo4j's. Whatever is there may have done other work.
pub(super) fn relayed(body: &Value) -> Option<Failure> {
    Some(first_error(&body["errors"])?.with_effect(Effect::Unknown))
}

fn last_bytes(bytes: &[u8]) -> &[u8] {
    &bytes[bytes.len().saturating_sub(END_BYTES)..]
}

fn error_at_end(reply: &[u8], is_lines: bool) -> Option<Failure> {
    let end = String::from_utf8_lossy(last_bytes(reply));
    if !end.contains("\"Neo.") {
        return None;
    }
    if is_lines {
        // Jolt sends one more line after its error, and may start each with a record separator.
        return end.trim_end().lines().rev().take(2).find_map(|line| {
            let event: Value = serde_json::from_str(line.trim_start_matches('\x1e')).ok()?;
            match event["$event"] == "Error" {
                true => first_error(&event["_body"]),
                false => first_error(&event["error"]["errors"]),
            }
        });
    }
    // Only from a member of the outermost object is the rest one object. A row's `errors` is not.
    let last_members = end
        .rmatch_indices(ERRORS)
        .take(MENTIONS_TRIED)
        .find_map(|(at, _)| {
            let members = b"{".chain(end[at..].as_bytes());
            serde_json::from_reader::<_, Value>(members).ok()
        });
    first_error(&last_members?["errors"])
}

fn first_error(errors: &Value) -> Option<Failure> {
    let code = json::at(errors, &["0", "code"])?.as_str()?;
    let (class, _) = code.strip_prefix("Neo.")?.split_once('.')?;
    Failure::listed(code).or_else(|| {
        Some(Failure::from_code(match class {
            "TransientError" => "Neo.TransientError.Other",
            "ClientError" => "Neo.ClientError.Other",
            "DatabaseError" => "Neo.DatabaseError.Other",
            _ => return None,
        }))
    })
}
