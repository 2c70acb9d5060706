//! Every way in which a keyed call ends without its work's own result.

use std::time::Duration;

use super::State;
use crate::outcome::CallId;
use crate::outcome::{BoxError, Category, Effect, Error, ErrorKind, Failure, Repeat};
use crate::protocol::UNSEEN_HEADERS;

const COME_BACK: Duration = Duration::from_secs(1);

/// A request that is too long to be read before it is sent, as a fingerprint requires.
#[derive(Debug)]
pub(crate) struct TooLong(pub(crate) usize);

impl TooLong {
    pub(crate) const CODE: &str = "KeyedRequestTooLong";
}

impl std::fmt::Display for TooLong {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "a streamed request with an idempotency key may have at most {} bytes",
            self.0
        )
    }
}

impl std::error::Error for TooLong {}

#[derive(Debug)]
pub(crate) enum Refusal {
    /// The program lacks something that its policy needs.
    Setup(&'static str),
    Missing,
    Malformed(&'static str),
    /// With the header that should have held it.
    NoScope(Option<String>),
    Unreadable(BoxError),
    /// A code and a message.
    NotNow(&'static str, &'static str),
    StoreDown(BoxError),
    /// The owner's own clock says that its lease has run out.
    Lapsed,
    Reused,
    /// With the header that differs from the first request's.
    Changed(String),
    OtherCaller,
    /// The request has no credential, and its client may add one.
    UnseenCaller,
    /// The record's terms cannot be read.
    NewerRecord,
    InFlight,
    Unknown,
    /// The owner was fenced, or its task ended, in the middle of the work.
    Lost,
    Gone(State),
    Undecodable(BoxError),
}

impl Refusal {
    /// For events.
    pub(super) fn outcome(&self) -> &'static str {
        match self {
            Self::InFlight => "in-flight",
            Self::Reused | Self::Changed(_) | Self::OtherCaller | Self::UnseenCaller => "reused",
            Self::Unknown | Self::NewerRecord => "blocked",
            Self::Lost => "lost",
            Self::Gone(_) | Self::Undecodable(_) => "gone",
            Self::StoreDown(_) | Self::NotNow(..) | Self::Lapsed => "unavailable",
            _ => "invalid",
        }
    }

    pub(crate) fn into_error(self, call: CallId) -> Error {
        use ErrorKind::{
            KeyInFlight, KeyInvalid, KeyReused, OutcomeUnknown, ResultGone, Setup, StoreUnavailable,
        };
        let invalid = |code, message: String| Error::refusal(KeyInvalid, call, code, message);
        let unavailable = |code, message| {
            Error::refusal(StoreUnavailable, call, code, message).with_retry_after(COME_BACK)
        };
        // This call sent nothing, but another with its key did.
        let earlier = |kind, failure: Failure, repeat, message: String| {
            let mut error = Error::new(kind, call, failure.with_effect(Effect::Unknown), message);
            (error.report_mut().attempts, error.report_mut().repeat) = (0, repeat);
            error
        };
        let last_word = |code| {
            Failure::permanent(code)
                .with_category(Category::Refused)
                .exhausted()
        };
        let gone = |code, message: &str| {
            earlier(ResultGone, last_word(code), Repeat::Safe, message.into())
        };
        // This may be a true repeat, whose sender would be wrong to think that nothing has happened.
        let mismatch =
            |code, message: String| earlier(KeyReused, last_word(code), Repeat::Never, message);
        let unknown = |message: &str| {
            earlier(
                OutcomeUnknown,
                last_word("OutcomeUnknown"),
                Repeat::Never,
                message.into(),
            )
        };
        match self {
            Self::Setup(message) => Error::refusal(Setup, call, "IdempotencyNotSetUp", message),
            Self::Missing => invalid("KeyMissing", "this request needs an idempotency key".into()),
            Self::Malformed(why) => invalid("KeyMalformed", format!("the idempotency key {why}")),
            Self::NoScope(header) => {
                let place = header.map_or("a scope".into(), |name| format!("one `{name}` header"));
                invalid(
                    "ScopeMissing",
                    format!(
                        "a request with an idempotency key needs {place}, of 1 to 255 characters"
                    ),
                )
            }
            Self::Unreadable(cause) if cause.is::<TooLong>() => {
                invalid(TooLong::CODE, cause.to_string())
            }
            Self::Unreadable(cause) => {
                invalid("RequestUnreadable", "the request could not be read".into())
                    .with_source(cause)
            }
            Self::NotNow(code, message) => unavailable(code, message),
            Self::StoreDown(cause) => unavailable(
                "StoreUnavailable",
                "the idempotency store is unavailable, so the work was not run",
            )
            .with_source(cause),
            Self::Reused => Error::refusal(
                KeyReused,
                call,
                "KeyReused",
                "this idempotency key was used for a different request",
            ),
            Self::Changed(name) => mismatch(
                "KeyReused",
                format!(
                    "this idempotency key was used for a request with another `{name}`; \
                     if that may change between tries, add it to `idempotency.ignore_headers`"
                ),
            ),
            Self::OtherCaller => mismatch(
                "KeyOfAnotherCaller",
                "this idempotency key was used with other credentials".into(),
            ),
            Self::UnseenCaller => mismatch(
                "KeyOfAnotherCaller",
                format!(
                    "the work has been done, perhaps with other credentials, since the client may add its own; \
                     put the credential on the request, or set `idempotency.same_credentials = false`, or {UNSEEN_HEADERS}"
                ),
            ),
            Self::NewerRecord => {
                unknown("this idempotency key's record cannot be read: a newer release wrote it")
            }
            Self::Lapsed => unavailable(
                "LeaseLapsed",
                "the lease on the idempotency key ran out, so no further attempt was sent",
            ),
            Self::InFlight => {
                let failure = Failure::from_code("idempotency_key_in_use").with_hint(COME_BACK);
                earlier(
                    KeyInFlight,
                    failure,
                    Repeat::Safe,
                    "an earlier request with this idempotency key is still running".into(),
                )
            }
            Self::Unknown => unknown(
                "an earlier request with this idempotency key may have been applied; it must be resolved first",
            ),
            Self::Lost => {
                unknown("the work lost its claim on the idempotency key, and was stopped partway")
            }
            Self::Gone(State::TooLarge) => gone(
                "ResultTooLarge",
                "the work has been run, and its reply was too large to store",
            ),
            Self::Gone(State::Purged) => gone(
                "ResultPurged",
                "the work has been done, and its result has been purged",
            ),
            Self::Gone(_) => gone(
                "ResultNotStored",
                "the work has been done, and no result was stored",
            ),
            Self::Undecodable(cause) => gone(
                "ResultUnreadable",
                "the work has been done, and its stored result cannot be read",
            )
            .with_source(cause),
        }
    }
}
