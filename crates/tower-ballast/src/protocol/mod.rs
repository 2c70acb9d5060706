//! How a family of requests is described to the layers.

mod closures;
mod declaration;
mod digest;

use std::hash::{Hash, Hasher};
use std::time::Duration;

use tokio::time::Instant;

pub use closures::FnProtocol;
pub use declaration::Declaration;
pub use digest::{Digest, DigestFuture};

use crate::outcome::{Category, Error, ErrorKind, Failure, Repeat, Report};

/// Describes a family of requests and their responses: which results are failures, which requests
/// may be repeated, and how to send one again.
///
/// [`FnProtocol`] builds one from closures. A protocol is cloned for each call, so keep it small; one
/// with no fields costs nothing.
///
/// ```
/// use tower_ballast::{Protocol, Repeat};
///
/// #[derive(Clone)]
/// struct Lookups;
///
/// impl Protocol<String, u64> for Lookups {
///     type Saved = String;
///
///     fn save(&self, name: &mut String) -> String {
///         name.clone()
///     }
///     fn restore(&self, saved: &String) -> Option<String> {
///         Some(saved.clone())
///     }
///     fn repeat(&self, _: &String) -> Repeat {
///         Repeat::Safe
///     }
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not describe calls from `{Req}` to `{Res}`",
    note = "for HTTP layers built by hand, put `Http::adapter()` last, next to the client"
)]
#[allow(unused_variables)]
pub trait Protocol<Req, Res>: Clone {
    /// What is kept of a request so that it can be sent again.
    type Saved;

    /// Keeps what [`restore`](Self::restore) needs. Called once, before the first attempt; it may
    /// change the request, for one to record a stream as it is sent.
    fn save(&self, request: &mut Req) -> Self::Saved;

    /// Makes the request for another attempt, or `None` if it has proved not to be replayable.
    fn restore(&self, saved: &Self::Saved) -> Option<Req>;

    /// Says how an attempt failed, or `None` if there is nothing to say.
    ///
    /// `None` for a response is success. `None` for an error keeps [`Error::failure`], which knows
    /// I/O errors and takes anything else as permanent. The layers' own timeouts and refusals are
    /// never passed here.
    fn classify(&self, result: Result<&Res, &Error>) -> Option<Failure> {
        None
    }

    /// Whether requests like this one may be repeated. A policy's `repeat` overrides it.
    fn repeat(&self, request: &Req) -> Repeat {
        Repeat::Never
    }

    /// What the caller said of this very request, if anything. Only a policy's `repeat = "never"`
    /// overrides it.
    fn marked(&self, request: &Req) -> Option<Repeat> {
        None
    }

    /// Where the request goes and what it does.
    fn names<'a>(&'a self, request: &'a Req) -> Names<'a> {
        Names::new()
    }

    /// The idempotency key that the request carries.
    fn key<'a>(&'a self, request: &'a Req) -> Option<&'a str> {
        None
    }

    /// The time that the request itself says its caller will wait.
    fn time_left(&self, request: &Req) -> Option<Duration> {
        None
    }

    /// What the caller says about the data in the request, for governance.
    fn declaration<'a>(&'a self, request: &'a Req) -> Option<&'a Declaration> {
        None
    }

    /// The digest of the payload that this very request would send. Asked before each attempt, and
    /// only where governance requires a masked or validated payload; `None` is then a denial.
    fn digest(&self, request: &mut Req) -> Option<DigestFuture> {
        None
    }

    /// Writes a fact about the attempt into the request, if the protocol has a place for it.
    fn stamp(&self, request: &mut Req, stamp: Stamp<'_>) {}

    /// Attaches the facts of a call to its response, if the protocol has a place for them.
    fn annotate(&self, response: &mut Res, report: Report) {}

    /// Bounds the part of a response that is still to be streamed.
    fn limit_stream(&self, response: &mut Res, limit: StreamLimit) {}
}

/// A fact that a layer asks a [`Protocol`] to write into a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stamp<'a> {
    /// The time that this attempt has.
    TimeLeft(Duration),
    /// This attempt's number, from 1.
    Attempt(u32),
    /// An idempotency key for a request that has none. Every attempt will carry it.
    Key(&'a str),
}

/// The bound on a response that is still streaming when its call returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamLimit {
    /// The stream must end by this time.
    Deadline(Instant),
    /// The stream may go on while no gap is longer than this.
    Idle(Duration),
}

/// Where a request goes and what it does. Breakers and budgets are keyed by these names, and the
/// operation chooses a policy's overrides. An empty name is no name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Names<'a> {
    pub(crate) node: &'a str,
    pub(crate) transport: &'a str,
    pub(crate) stage: &'a str,
    pub(crate) operation: &'a str,
}

impl Hash for Names<'_> {
    #[inline]
    fn hash<H: Hasher>(&self, state: &mut H) {
        // Most are empty, and a breaker hashes them on every call.
        for name in self.parts() {
            if !name.is_empty() {
                state.write(name.as_bytes());
            }
            state.write_u8(0xff);
        }
    }
}

impl<'a> Names<'a> {
    /// No names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the machine or endpoint, such as `db-3:7687`.
    #[must_use]
    pub fn with_node(self, node: &'a str) -> Self {
        Self { node, ..self }
    }

    /// Sets the way to the node, such as `https` or `ssh`.
    #[must_use]
    pub fn with_transport(self, transport: &'a str) -> Self {
        Self { transport, ..self }
    }

    /// Sets the pipeline stage, such as `export`.
    #[must_use]
    pub fn with_stage(self, stage: &'a str) -> Self {
        Self { stage, ..self }
    }

    /// Sets the kind of work, such as `upload`.
    #[must_use]
    pub fn with_operation(self, operation: &'a str) -> Self {
        Self { operation, ..self }
    }

    /// The machine or endpoint.
    pub fn node(&self) -> &'a str {
        self.node
    }

    /// The way to the node.
    pub fn transport(&self) -> &'a str {
        self.transport
    }

    /// The pipeline stage.
    pub fn stage(&self) -> &'a str {
        self.stage
    }

    /// The kind of work.
    pub fn operation(&self) -> &'a str {
        self.operation
    }

    #[inline]
    pub(crate) fn parts(&self) -> [&'a str; 4] {
        [self.node, self.transport, self.stage, self.operation]
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.parts().iter().all(|name| name.is_empty())
    }

    /// Whether each name that `wanted` gives is the same here.
    pub(crate) fn includes(&self, wanted: Names<'_>) -> bool {
        let mut pairs = self.parts().into_iter().zip(wanted.parts());
        pairs.all(|(own, wanted)| wanted.is_empty() || wanted == own)
    }

    /// Whether a node is the only name.
    pub(crate) fn is_node(&self) -> bool {
        !self.node.is_empty() && *self == Names::new().with_node(self.node)
    }
}

/// The protocol that knows nothing about its requests: they have no names and are never sent twice.
#[derive(Clone, Copy, Debug, Default)]
pub struct Opaque;

impl<Req, Res> Protocol<Req, Res> for Opaque {
    type Saved = ();

    fn save(&self, _: &mut Req) {}

    fn restore(&self, (): &()) -> Option<Req> {
        None
    }
}

/// Classifies a result for a layer. An error is updated to match, and is always a failure.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(crate) fn judge<P: Protocol<Req, Res>, Req, Res>(
    protocol: &P,
    result: &mut Result<Res, Error>,
) -> Option<Failure> {
    match result {
        Ok(response) => protocol.classify(Ok(response)),
        Err(error) => Some(judge_error(protocol, error)),
    }
}

#[cold]
fn judge_error<P: Protocol<Req, Res>, Req, Res>(protocol: &P, error: &mut Error) -> Failure {
    let open_to_judgement = error.kind() == ErrorKind::Service
        && error.stop().is_none()
        && error.failure().category() != Category::Refused;
    if open_to_judgement && let Some(failure) = protocol.classify(Err(error)) {
        let exhausted = error.failure().is_exhausted();
        *error.report_mut() = Report::of(if exhausted {
            failure.exhausted()
        } else {
            failure
        });
    }
    error.failure().clone()
}
