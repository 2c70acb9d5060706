//! Neo4j's Query API and its older HTTP API, which list `errors` under any status.

use http::{Method, Request, Response};
use serde_json::Value;

use super::json;
use crate::http::headers::is_live_stream;
use crate::outcome::{Effect, Failure};

/// Errors follow the rows that were sent before them, so more is read than of an error body.
const RESULT_LIMIT: usize = 256 * 1024;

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

    pub(super) fn failure(self, body: &Value) -> Option<Failure> {
        let failure = first_error(body)?;
        // Only the caller can run the earlier statements again.
        Some(match self {
            Self::Begin => failure,
            Self::Continue => failure.with_transient(false),
        })
    }
}

#[inline]
pub(in crate::http) fn begins_neo4j_transaction<B>(request: &Request<B>) -> bool {
    request.method() == Method::POST && Endpoint::of(request) == Some(Endpoint::Begin)
}

/// How much of a successful reply to read: none, if its rows come as a stream of lines.
pub(super) fn limit<B>(response: &Response<B>) -> Option<usize> {
    (response.status().is_success() && !is_live_stream(response.headers())).then_some(RESULT_LIMIT)
}

/// Neo4j's error, from a URL that is not Neo4j's. Whatever is there may have done other work.
pub(super) fn relayed(body: &Value) -> Option<Failure> {
    Some(first_error(body)?.with_effect(Effect::Unknown))
}

fn first_error(body: &Value) -> Option<Failure> {
    let code = json::at(body, &["errors", "0", "code"])?.as_str()?;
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
