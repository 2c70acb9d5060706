//! The names of an HTTP request.

use std::sync::Arc;

use http::Request;

use crate::outcome::Repeat;
use crate::policy::Policy;
use crate::policy::matcher::{Choice, Lacks};
use crate::protocol::Names;
use crate::stack::ServicePolicy;

/// A request extension that names the kind of work. The policy's `[operations.NAME]` then applies,
/// whatever its `match`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Operation(Arc<str>);

impl Operation {
    /// Names the operation.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// A request extension that names the pipeline stage, for breakers that are keyed by it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage(Arc<str>);

impl Stage {
    /// Names the stage.
    pub fn new(name: impl Into<Arc<str>>) -> Self {
        Self(name.into())
    }
}

/// The operation whose `match` took the request.
#[derive(Clone, Debug)]
struct Matched(Arc<str>);

/// The request's path could be meant for several operations, and none has the safeguards of all.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ambiguous;

/// Matches a request against the policy's operations, once for all the layers.
#[inline]
pub(super) fn match_operation<B>(policy: &Policy, request: &mut Request<B>) {
    let choice = policy.operation_matching(request.method().as_str(), request.uri().path());
    note_match(policy, choice, request);
}

/// The same on a server, where a nested router hides the start of the path that the caller sent.
#[inline]
pub(super) fn match_served_operation<B>(policy: &Policy, request: &mut Request<B>) {
    #[cfg(feature = "axum-08")]
    if let Some(axum::extract::OriginalUri(sent)) = request.extensions().get()
        && sent.path() != request.uri().path()
    {
        let method = request.method().as_str();
        let choice = policy.operation_matching_either(method, sent.path(), request.uri().path());
        return note_match(policy, choice, request);
    }
    match_operation(policy, request);
}

/// Makes the function that gives the operation which `matching` would find for a request.
pub(super) fn naming<B>(
    service: ServicePolicy,
    matching: fn(&Policy, &mut Request<()>),
) -> impl Fn(&Request<B>) -> String {
    move |request| {
        let mut head = head_of(request);
        matching(&service.current_policy(), &mut head);
        operation(&head).to_owned()
    }
}

/// What names a request's operation, and what it declares.
pub(super) fn head_of<B>(request: &Request<B>) -> Request<()> {
    let mut head = Request::new(());
    *head.method_mut() = request.method().clone();
    *head.uri_mut() = request.uri().clone();
    *head.extensions_mut() = request.extensions().clone();
    head
}

#[inline]
fn note_match<B>(policy: &Policy, choice: Choice, request: &mut Request<B>) {
    let extensions = request.extensions_mut();
    match choice.lacks {
        Lacks::Nothing => {}
        _ if extensions.get::<Operation>().is_some() => {}
        Lacks::RetryRules => drop(extensions.insert(Repeat::Never)),
        Lacks::GovernanceOrKeys => drop(extensions.insert(Ambiguous)),
    }
    if let Some(at) = choice.operation {
        let name = policy.operations[at].name.clone();
        request.extensions_mut().insert(Matched(name));
        return;
    }
    // A forwarded request may still carry another service's match.
    if !request.extensions().is_empty() {
        request.extensions_mut().remove::<Matched>();
    }
    // Its method or route now names it, which must not get it past a `match` that left it out.
    let mut operations = policy.operations.iter();
    if operations.any(|known| known.matcher.is_some() && *known.name == *operation(request)) {
        request.extensions_mut().insert(Matched(Arc::default()));
    }
}

#[inline]
pub(super) fn operation<B>(request: &Request<B>) -> &str {
    let extensions = request.extensions();
    let named = extensions.get::<Operation>().map(|name| &*name.0);
    let named = named.or_else(|| extensions.get::<Matched>().map(|name| &*name.0));
    #[cfg(feature = "axum-08")]
    let named = named.or_else(|| extensions.get().map(axum::extract::MatchedPath::as_str));
    #[cfg(feature = "tonic-014")]
    let named = named.or_else(|| extensions.get().map(tonic::GrpcMethod::method));
    named.unwrap_or(request.method().as_str())
}

#[inline]
pub(super) fn names<B>(request: &Request<B>) -> Names<'_> {
    let authority = request
        .uri()
        .authority()
        .map_or("", |authority| authority.as_str());
    Names {
        // Names reach logs, so a user name and password are left out.
        node: memchr::memrchr(b'@', authority.as_bytes())
            .map_or(authority, |at| &authority[at + 1..]),
        transport: request.uri().scheme_str().unwrap_or_default(),
        stage: request
            .extensions()
            .get::<Stage>()
            .map_or("", |stage| &stage.0),
        operation: operation(request),
        traits: None,
    }
}
