//! What every layer knows about a result: whether it failed, whether the work may have happened,
//! and whether it may be done again.

mod account;
mod call_id;
mod catalog;
mod category;
mod cause;
mod error;
mod failure;
mod origin;
mod repeat;
mod report;

pub(crate) use account::Account;
pub(crate) use call_id::CallId;
pub(crate) use catalog::code_matches;
pub use category::Category;
pub(crate) use cause::{causes, into_cause};
pub use error::{Error, ErrorKind};
pub use failure::Failure;
pub(crate) use origin::Origin;
pub use repeat::Repeat;
pub(crate) use repeat::{RepeatFacts, RepeatScope};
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
