use super::{Effect, Failure, Repeat, Report, Stop};

/// What is known of a call's attempts so far. Adding to it can only make it more cautious.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Account {
    pub(crate) attempts: u32,
    /// Whether the caller may repeat the call. `None` unless a layer has been counting attempts.
    pub(crate) repeat: Option<Repeat>,
    pub(crate) may_be_applied: bool,
    /// Layers further out must not retry.
    pub(crate) gave_up: bool,
    /// The layer that gives this account ended in an error.
    pub(crate) ended_in_error: bool,
    /// A breaker or a learned rate will pace the next attempt, so the retry budget need not.
    pub(crate) is_paced: bool,
}

impl Account {
    pub(crate) const EMPTY: Self = Self {
        attempts: 0,
        repeat: None,
        may_be_applied: false,
        gave_up: false,
        ended_in_error: false,
        is_paced: false,
    };

    /// As `== EMPTY`, but with no branches, since every layer asks it of every call.
    #[inline]
    pub(crate) fn is_empty(self) -> bool {
        let has_flag = self.may_be_applied | self.gave_up | self.ended_in_error | self.is_paced;
        !(has_flag | self.repeat.is_some() | (self.attempts > 0))
    }

    /// Two accounts of the same attempts, as one.
    pub(crate) fn merged(self, other: Self) -> Self {
        Self {
            attempts: self.attempts.max(other.attempts),
            repeat: Repeat::stated(self.repeat, other.repeat),
            may_be_applied: self.may_be_applied || other.may_be_applied,
            gave_up: self.gave_up || other.gave_up,
            ended_in_error: self.ended_in_error || other.ended_in_error,
            is_paced: self.is_paced || other.is_paced,
        }
    }

    /// Adds the attempts that ended in `failure`, and says how many those were. `below` is what the
    /// layers further in know of them.
    pub(crate) fn add(&mut self, failure: &Failure, below: Self) -> u32 {
        let sent = below.attempts.max((!failure.is_refusal()).into());
        self.attempts = self.attempts.saturating_add(sent);
        self.may_be_applied |= below.may_be_applied || failure.effect() == Effect::Unknown;
        sent
    }

    pub(crate) fn effect(self) -> Effect {
        if self.may_be_applied {
            Effect::Unknown
        } else {
            Effect::NotApplied
        }
    }

    pub(crate) fn report(self, failure: Failure, stop: Option<Stop>) -> Report {
        Report {
            attempts: self.attempts,
            effect: self.effect(),
            repeat: self.repeat.unwrap_or(Repeat::Never),
            stop,
            ..Report::of(if self.gave_up {
                failure.exhausted()
            } else {
                failure
            })
        }
    }
}
