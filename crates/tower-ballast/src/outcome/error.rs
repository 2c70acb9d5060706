use std::borrow::Cow;
use std::error::Error as StdError;
use std::fmt;
use std::time::Duration;

use super::cause::io_failure;
use super::{BoxError, CallId, Category, Effect, Failure, Report, Stop, causes, into_cause};

/// What ended a call with an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The inner service failed. Its error is the [`source`](StdError::source).
    Service,
    /// A time limit or the caller's deadline ran out.
    Timeout,
    /// A circuit breaker is open.
    BreakerOpen,
    /// The node is starting or has asked all callers to pause, for longer than this call can wait.
    Paused,
    /// Governance did not let the request be sent. The failure's code names the rule. If a gate or
    /// the ledger failed, so that a later call may pass, the error has a [`retry_after`](Error::retry_after).
    Denied,
    /// The idempotency key or its scope is missing or malformed, or the request cannot be read.
    KeyInvalid,
    /// The key was first used for a different request.
    KeyReused,
    /// Another call with this key is still running.
    KeyInFlight,
    /// An earlier call with this key may have done the work. It must be resolved first.
    OutcomeUnknown,
    /// The key's work has been done, and its result is not kept.
    ResultGone,
    /// The idempotency store cannot be used now, so the work was not run.
    StoreUnavailable,
    /// The program lacks something that its policy needs.
    Setup,
    /// A concurrency or rate limit had no room for the call in time. The failure's code names it.
    Overloaded,
    /// The policy's `[inject]` failed the attempt on purpose, before it was sent.
    Injected,
}

/// The one error type of every layer.
///
/// It prints one line; `{:#}` adds its causes.
pub struct Error(Box<Inner>);

struct Inner {
    kind: ErrorKind,
    message: Cow<'static, str>,
    report: Report,
    source: Option<BoxError>,
    /// The call that this error belongs to. To any other call it is a nested error.
    call: CallId,
    /// A timeout that gave the backend the whole of its limit.
    full_timeout: bool,
    /// The request was gRPC, so an answer to it must have this content type.
    #[cfg(feature = "http-core")]
    grpc: Option<http::HeaderValue>,
}

impl Error {
    /// An error that one of our layers raises itself.
    pub(crate) fn new(
        kind: ErrorKind,
        call: CallId,
        failure: Failure,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self(Box::new(Inner {
            kind,
            message: message.into(),
            report: Report::of(failure),
            source: None,
            call,
            full_timeout: false,
            #[cfg(feature = "http-core")]
            grpc: None,
        }))
    }

    /// A layer's refusal to send an attempt. It is not retried, and no breaker counts it.
    pub(crate) fn refusal(
        kind: ErrorKind,
        call: CallId,
        code: &'static str,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        let failure = Failure::permanent(code)
            .with_category(Category::Refused)
            .with_effect(Effect::NotApplied);
        Self::new(kind, call, failure, message)
    }

    /// The refusal to send an attempt whose deadline has passed.
    pub(crate) fn expired(call: CallId) -> Self {
        let message = "the deadline passed before the request was sent";
        Self::refusal(ErrorKind::Timeout, call, Failure::DEADLINE_EXPIRED, message)
    }

    /// `Ok` for an error that is already `call`'s own. Any other is wrapped in one that is.
    #[cold]
    pub(crate) fn of_call<E: Into<BoxError> + 'static>(
        error: E,
        call: CallId,
    ) -> Result<Self, Self> {
        match into_cause(error).downcast::<Error>() {
            Ok(ours) if ours.0.call == call => Ok(*ours),
            Ok(nested) => Err(Self::wrap(nested, call)),
            Err(foreign) => Err(Self::wrap(foreign, call)),
        }
    }

    /// Takes over an error from `poll_ready`, which comes before anything is sent.
    #[cold]
    pub(crate) fn from_readiness<E: Into<BoxError> + 'static>(error: E) -> Self {
        into_cause(error).downcast::<Error>().map_or_else(
            |foreign| {
                let message = "the service could not become ready";
                Self::refusal(ErrorKind::Service, CallId::NONE, "NotReady", message)
                    .with_source(foreign)
            },
            |ours| *ours,
        )
    }

    pub(crate) fn wrap(source: BoxError, call: CallId) -> Self {
        // The code around a nested call may have done anything before that call failed.
        let nested = causes(&*source).find_map(|cause| cause.downcast_ref::<Error>());
        let mut failure = nested.map_or_else(
            // The same holds for a connection that was refused. Only a protocol can say more.
            || io_failure(&*source).with_effect(Effect::Unknown),
            |nested| nested.failure().clone().nested(),
        );
        if failure.is_refusal() {
            // The refusal was a nested call's. This call's own attempt did run.
            failure = failure.with_category(Category::Client).exhausted();
        }
        Self::new(ErrorKind::Service, call, failure, "the service failed").with_source(source)
    }

    /// Gives the error a cause, unless it has one.
    pub(crate) fn with_source(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source.get_or_insert_with(|| source.into());
        self
    }

    pub(crate) fn with_retry_after(mut self, wait: Duration) -> Self {
        self.0.report.failure = self.0.report.failure.clone().with_hint(wait);
        self
    }

    pub(crate) fn with_full_timeout(mut self, full: bool) -> Self {
        self.0.full_timeout = full;
        self
    }

    pub(crate) fn is_full_timeout(&self) -> bool {
        self.0.full_timeout
    }

    /// Moves an error that was raised outside any call into `call`.
    pub(crate) fn in_call(mut self, call: CallId) -> Self {
        self.0.call = call;
        self
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn of_grpc(mut self, content_type: http::HeaderValue) -> Self {
        self.0.grpc = Some(content_type);
        self
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn grpc_type(&self) -> Option<&http::HeaderValue> {
        self.0.grpc.as_ref()
    }

    #[cfg(feature = "tonic-014")]
    pub(crate) fn take_source(&mut self) -> Option<BoxError> {
        self.0.source.take()
    }

    pub(crate) fn report_mut(&mut self) -> &mut Report {
        &mut self.0.report
    }

    #[cfg(feature = "http-core")]
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// The error of a request that could not be built, for an adapter to return in place of a call.
    pub fn invalid_request(cause: impl Into<BoxError>) -> Self {
        let message = "the request is not valid";
        Self::refusal(ErrorKind::Service, CallId::NONE, "InvalidRequest", message)
            .with_source(cause)
    }

    /// What ended the call.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// All the facts about the call, in the form that a response carries them.
    pub fn report(&self) -> &Report {
        &self.0.report
    }

    /// Whether any attempt may have done the work.
    pub fn effect(&self) -> Effect {
        self.0.report.effect()
    }

    /// How many attempts were sent, counting the first.
    pub fn attempts(&self) -> u32 {
        self.0.report.attempts()
    }

    /// Why retrying stopped. `None` if the call met no retry layer.
    pub fn stop(&self) -> Option<Stop> {
        self.0.report.stop()
    }

    /// How the last attempt was classified.
    pub fn failure(&self) -> &Failure {
        self.0.report.failure()
    }

    /// How long to wait before calling again, if the backend or a breaker said.
    pub fn retry_after(&self) -> Option<Duration> {
        self.0.report.retry_after()
    }

    /// Whether work that must not be repeated may have happened. Find out before running it again.
    pub fn is_outcome_unknown(&self) -> bool {
        match self.0.kind {
            ErrorKind::OutcomeUnknown => true,
            ErrorKind::ResultGone => false,
            _ => self.0.report.is_outcome_unknown(),
        }
    }

    /// The first cause of type `T`, however deep it lies.
    pub fn downcast_ref<T: StdError + 'static>(&self) -> Option<&T> {
        causes(self.source()?).find_map(|cause| cause.downcast_ref())
    }

    /// The inner service's own error, if there was one.
    pub fn into_source(self) -> Option<BoxError> {
        self.0.source
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Inner {
            message, report, ..
        } = &*self.0;
        match (report.service(), report.endpoint()) {
            (Some(service), Some(endpoint)) => {
                write!(f, "{service} at {}: ", endpoint.escape_debug())?
            }
            (Some(name), None) | (None, Some(name)) => write!(f, "{}: ", name.escape_debug())?,
            (None, None) => {}
        }
        let plural = if report.attempts == 1 { "" } else { "s" };
        write!(
            f,
            "{message} ({}, {} attempt{plural}",
            report.failure.code(),
            report.attempts
        )?;
        if let Some(stop) = report.stop {
            write!(f, "; {stop}")?;
        }
        f.write_str(match report.effect {
            Effect::NotApplied => "; not applied",
            Effect::Unknown if report.is_outcome_unknown() => "; outcome unknown",
            Effect::Unknown => "",
        })?;
        if report.origin.is_known() {
            write!(
                f,
                "; took {:.1?}, waited {:.1?}",
                report.elapsed(),
                report.waited()
            )?;
        }
        f.write_str(")")?;
        if f.alternate() {
            let mut last = String::new();
            for cause in causes(self).skip(1).map(ToString::to_string) {
                // A wrapper such as `io::Error` prints the words of the error inside it.
                if cause != last {
                    write!(f, ": {cause}")?;
                }
                last = cause;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Error")
            .field("kind", &self.0.kind)
            .field("message", &self.0.message)
            .field("report", &self.0.report)
            .field("source", &self.0.source)
            .finish()
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        self.0.source.as_deref().map(|source| source as _)
    }
}
