//! What every layer knows about a result: whether it failed, whether the work may have happened,
//! and whether it may be done again.

mod account;
mod call_id;
mod catalog;
mod category;
mod cause;
mod error;
mod failure;
mod report;

pub(crate) use account::Account;
pub(crate) use call_id::CallId;
pub(crate) use catalog::code_matches;
pub use category::Category;
pub(crate) use cause::{causes, into_cause};
pub use error::{Error, ErrorKind};
pub use failure::Failure;
pub use report::{Report, Stop};

/// Any error, as tower passes it between layers.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// Whether the work of a failed call may have happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    /// The backend did nothing: the request never reached it, or it said that it refused.
    NotApplied,
    /// The backend may have done some or all of the work.
    Unknown,
}

impl Effect {
    /// The effect of two attempts together. Once one is unknown, nothing later can undo that.
    #[must_use]
    pub fn and(self, other: Effect) -> Effect {
        if self == Effect::NotApplied {
            other
        } else {
            self
        }
    }

    /// `not-applied` or `unknown`.
    pub fn as_str(self) -> &'static str {
        match self {
            Effect::NotApplied => "not-applied",
            Effect::Unknown => "unknown",
        }
    }
}

/// Whether a request may be sent again when it may already have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Repeat {
    /// Doing the work twice is as good as doing it once.
    Safe,
    /// The work must not happen twice. It is retried only when it is known not to have happened.
    Never,
}

impl Repeat {
    /// Joins what the caller said of a request with what the policy says. Either one can forbid.
    pub(crate) fn stated(caller: Option<Repeat>, policy: Option<Repeat>) -> Option<Repeat> {
        if policy == Some(Repeat::Never) {
            policy
        } else {
            caller.or(policy)
        }
    }
}
