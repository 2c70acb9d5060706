//! Cypher statements that commit as they go, so that Neo4j's error does not undo all of their work.

use std::sync::Arc;

use http::header::CONTENT_ENCODING;
use http::{Request, Response};
use serde::Deserialize;

use super::body::{ReplayBody, SavedBody};
use super::error_body::{BodyVerdict, begins_neo4j_transaction};

/// Each is the words of a way to commit in batches. They are looked for in any order, because a
/// wrong guess only makes an effect unknown.
const BATCHING: [&[&str]; 2] = [&["call", "in", "transactions"], &["periodic"]];

/// A request extension with the body of a request to Neo4j. It is read only if the request fails.
#[derive(Clone)]
pub(super) struct Statements(Arc<SavedBody>);

/// The Query API takes one `statement`, and the older API a list of such objects.
#[derive(Deserialize)]
struct Query {
    #[serde(default)]
    statement: String,
    #[serde(default)]
    statements: Vec<Query>,
}

impl Statements {
    /// Keeps up to `limit` bytes of the body, if this request begins a transaction in Neo4j.
    #[inline]
    pub(super) fn keep<B: ReplayBody>(
        request: &mut Request<B>,
        limit: impl FnOnce(&Request<B>) -> usize,
    ) {
        if begins_neo4j_transaction(request)
            && request.extensions().get::<Self>().is_none()
            && !request.headers().contains_key(CONTENT_ENCODING)
        {
            let limit = limit(request);
            let saved = request.body_mut().save(limit);
            request.extensions_mut().insert(Self(Arc::new(saved)));
        }
    }

    fn commit_only_at_the_end(&self) -> bool {
        let is_atomic = |query: Query| !query.commits_in_batches();
        (self.0.read_so_far()).is_some_and(|body| {
            body.is_empty() || serde_json::from_slice(&body).is_ok_and(is_atomic)
        })
    }
}

impl Query {
    fn commits_in_batches(&self) -> bool {
        let has = |wanted: &&str| {
            let mut words = (self.statement).split(|c: char| !c.is_alphanumeric() && c != '_');
            words.any(|word| word.eq_ignore_ascii_case(wanted))
        };
        BATCHING.iter().any(|words| words.iter().all(has))
            || self.statements.iter().any(Self::commits_in_batches)
    }
}

/// What it takes to judge the reply to a request that begins a transaction.
pub(super) struct Transaction(Option<Statements>);

impl Transaction {
    #[inline]
    pub(super) fn begun_by<B>(request: &mut Request<B>) -> Option<Self> {
        begins_neo4j_transaction(request).then(|| Self(request.extensions_mut().remove()))
    }

    /// An error proves that nothing was applied only if the statements were seen to be atomic.
    pub(super) fn judge<B>(&self, response: &mut Response<B>) {
        if let Some(BodyVerdict(failure)) = response.extensions_mut().get_mut()
            && failure.code().starts_with("Neo.")
            && !self
                .0
                .as_ref()
                .is_some_and(Statements::commit_only_at_the_end)
        {
            *failure = failure.clone().nested();
        }
    }
}
