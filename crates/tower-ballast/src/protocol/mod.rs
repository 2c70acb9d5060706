//! How a family of requests is described to the layers.

mod closures;
mod declaration;
mod digest;
mod endpoint;
mod fallback;
mod names;
mod rest;
mod served;
mod stream;
mod traits;
mod upload;

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::time::Instant;

pub use closures::FnProtocol;
pub use declaration::Declaration;
pub use digest::{Digest, DigestFuture};
pub use endpoint::{Endpoint, InvalidEndpoint};
pub(crate) use fallback::{FallbackGroup, PossibleCredential, UNSEEN_HEADERS};
pub use names::Names;
pub(crate) use names::OwnedNames;
pub use served::Served;
pub use stream::{StreamEnd, StreamLimit};
pub(crate) use traits::MAX_TRAITS;
pub use traits::Traits;
pub(crate) use upload::{UploadProgress, Uploaded};

use crate::context::Priority;
use crate::idempotency::Trail;
use crate::outcome::{Error, ErrorKind, Failure, Repeat, Report};
use crate::quota::{Cost, Reading};
use crate::support::Internal;

/// Reads a body that has been taken out of its request, and gives what to put back.
pub(crate) type ReadAhead = BoxFuture<'static, Box<dyn Any + Send>>;
/// Takes the tokens that a reply says were used, or `None` if it does not say.
pub(crate) type CountUsage = Box<dyn FnOnce(Option<Cost>) + Send>;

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

    /// Makes a request for a hedge, which is in flight beside an earlier attempt and must not
    /// disturb it. With `None`, nothing is hedged.
    fn duplicate(&self, saved: &Self::Saved) -> Option<Req> {
        None
    }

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

    /// Adds what may set this request apart from others to its node, such as its tenant. The operation
    /// and the stage are there already. It is asked only while a node is in trouble.
    fn traits(&self, request: &Req, traits: &mut Traits) {}

    /// The idempotency key that the request carries.
    fn key<'a>(&'a self, request: &'a Req) -> Option<&'a str> {
        None
    }

    /// Where this request's work has been sent before, if its sender keeps a note of that. Such a
    /// request is repeated only where it was sent.
    fn trail(&self, request: &Req) -> Option<Arc<dyn Trail>> {
        None
    }

    /// The time that the request itself says its caller will wait.
    fn time_left(&self, request: &Req) -> Option<Duration> {
        None
    }

    /// The priority that the request itself asks for. The [`Context`](crate::Context)'s overrides it.
    fn priority(&self, request: &Req) -> Option<Priority> {
        None
    }

    /// What each attempt is expected to spend of `limit.max_tokens`. With `None` it spends nothing.
    fn cost(&self, request: &Req) -> Option<Cost> {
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

    /// Whether requests have no credentials, or [`stamp`](Self::stamp) removes them for an endpoint
    /// that does not [get them](Endpoint::gets_credentials). With `false`, a call skips each
    /// fallback that has no `forward_credentials`.
    fn strips_credentials(&self) -> bool {
        false
    }

    /// Attaches the facts of a call to its response, if the protocol has a place for them.
    fn annotate(&self, response: &mut Res, report: Report) {}

    /// Bounds the part of a response that is still to be streamed.
    fn limit_stream(&self, response: &mut Res, limit: StreamLimit) {}

    /// Whether part of a response is still to come. Its attempt is then judged when that part ends.
    fn is_streaming(&self, response: &Res) -> bool {
        false
    }

    /// Keeps `end` with a response that [is streaming](Self::is_streaming), until its stream ends.
    fn on_stream_end(&self, response: &mut Res, end: StreamEnd) {}

    /// Watches the request's body as it is sent, if that may take long.
    #[doc(hidden)]
    fn watch_upload(
        &self,
        request: &mut Req,
        idle: Duration,
        _: Internal,
    ) -> Option<UploadProgress> {
        None
    }

    /// Reads a body that has the call's cost or its model in it, giving up at `until`.
    #[doc(hidden)]
    fn read_ahead(
        &self,
        request: &mut Req,
        needs_model: bool,
        until: &dyn Fn() -> Option<Instant>,
        _: Internal,
    ) -> Option<ReadAhead> {
        None
    }

    /// Takes what the future of [`read_ahead`](Self::read_ahead) gave.
    #[doc(hidden)]
    fn put_back(&self, request: &mut Req, read: Box<dyn Any + Send>, _: Internal) {}

    /// A digest that is the same for the requests that spend the same quota at a node.
    #[doc(hidden)]
    fn account(&self, request: &Req, _: Internal) -> Option<u64> {
        None
    }

    /// What the response says is left of its account's quotas.
    #[doc(hidden)]
    fn quota_left(&self, response: &Res, _: Internal) -> Vec<Reading> {
        Vec::new()
    }

    /// Calls `count` once the response has said how many tokens were used, or has ended.
    #[doc(hidden)]
    fn on_usage(&self, response: &mut Res, estimate: Cost, count: CountUsage, _: Internal) {
        count(None);
    }

    /// The parts of the request that may or may not be credentials.
    #[doc(hidden)]
    fn possible_credentials(&self, request: &Req, _: Internal) -> Vec<PossibleCredential> {
        Vec::new()
    }

    /// Whether the client may send the request on to a node that its names do not give.
    #[doc(hidden)]
    fn may_be_redirected(&self, request: &Req, _: Internal) -> bool {
        false
    }

    /// Whether the request could be meant for several operations, whose safeguards conflict.
    #[doc(hidden)]
    fn is_ambiguous(&self, request: &Req, _: Internal) -> bool {
        false
    }

    /// Tells the caller how a successful call was served.
    #[doc(hidden)]
    fn note_served(&self, response: &mut Res, served: Served, _: Internal) {}

    /// Whether the response to this request might be resumed.
    #[doc(hidden)]
    fn is_download(&self, request: &Req, _: Internal) -> bool {
        false
    }

    /// Hands over the saved request of a call that has succeeded, with its deadline.
    #[doc(hidden)]
    fn keep_for_resume(
        &self,
        saved: Self::Saved,
        deadline: Option<Instant>,
        response: &mut Res,
        _: Internal,
    ) {
    }
}

/// A fact that a layer asks a [`Protocol`] to write into a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stamp<'a> {
    /// The time that this attempt has.
    TimeLeft(Duration),
    /// This attempt's number, from 1.
    Attempt(u32),
    /// An idempotency key, for a request that has none or in place of its own. Every attempt will carry it.
    Key(&'a str),
    /// Where this attempt goes, under a policy with endpoints or fallbacks. The request's
    /// [`names`](Protocol::names) must then give that [`node`](Endpoint::node), or it is not sent.
    Endpoint(&'a Endpoint),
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

/// What kind of call `request` makes.
#[cold]
pub(crate) fn traits_of<Req, Res>(
    protocol: &impl Protocol<Req, Res>,
    request: &Req,
) -> Arc<Traits> {
    let (names, mut traits) = (protocol.names(request), Traits::new());
    traits.add(":operation", names.operation);
    traits.add(":stage", names.stage);
    protocol.traits(request, &mut traits);
    Arc::new(traits)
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
        && !error.failure().is_refusal();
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
