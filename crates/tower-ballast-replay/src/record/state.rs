use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize, de::IntoDeserializer};

use crate::Error;

/// Where a run or replay stands.
///
/// A replay moves from `Pending` to `Complete` in the order listed. A run starts at `Execute` and has no `Verify`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
#[non_exhaustive]
pub enum State {
    /// A replay was requested.
    Pending,
    /// The frozen inputs are being gathered.
    Snapshot,
    /// Inputs, lineage, consent and approval are being checked.
    Validate,
    /// Steps are running.
    Execute,
    /// Outputs are being compared with the original's.
    Verify,
    /// It succeeded.
    Complete,
    /// It failed, and is about to escalate.
    Fail,
    /// It failed, and no further attempt is made unless a person [asks](crate::Runner::retry).
    Escalate,
    /// What it published, or what its original published, was withdrawn.
    Rollback,
    /// An irreversible step may or may not have happened, and someone must say which.
    Unknown,
    /// Its steps finished, but a run that started later had published first.
    Superseded,
}

impl State {
    pub(crate) fn may_move_to(self, next: Self) -> bool {
        use State::*;
        matches!(
            (self, next),
            (Pending, Snapshot)
                | (Snapshot, Validate)
                | (Validate | Unknown | Superseded, Execute)
                | (Execute, Verify | Complete | Unknown | Superseded)
                | (Verify, Complete)
                | (Pending | Snapshot | Validate | Execute | Verify, Fail)
                | (Fail, Escalate)
                // Only by an approved exception.
                | (Escalate, Complete)
                | (Escalate | Complete, Rollback)
                // Only by a person's resume, and never in a replay.
                | (Escalate, Execute)
        )
    }

    /// Its name, which for a state that needs a runner says if there is none.
    pub(crate) fn described(self, live: bool) -> String {
        match self {
            Self::Snapshot | Self::Execute | Self::Verify | Self::Fail if !live => {
                format!("{self} (no runner)")
            }
            _ => self.to_string(),
        }
    }

    pub(crate) fn has_ended(self) -> bool {
        matches!(
            self,
            Self::Complete | Self::Escalate | Self::Rollback | Self::Superseded
        )
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_uppercase())
    }
}

/// Reads a name in any letter case.
impl FromStr for State {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let name = name.trim().to_ascii_uppercase();
        Self::deserialize(name.into_deserializer())
            .map_err(|error: serde::de::value::Error| Error::usage(error))
    }
}
