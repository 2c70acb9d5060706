use std::fmt;

use serde::{Deserialize, Serialize};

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
    /// It failed, and no further attempt will be made.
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
        )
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
