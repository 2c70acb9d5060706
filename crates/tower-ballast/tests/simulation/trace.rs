//! What really happened, as seen from above and below the stacks.

use std::fmt;

use tower_ballast::breaker::BreakerState;
use tower_ballast::{Effect, ErrorKind};

use crate::scenario::Millis;

/// An index into [`Trace::calls`].
pub(crate) type CallId = usize;
/// The index in [`Trace::notes`] of the note that began an attempt or a pass.
pub(crate) type NoteId = usize;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Trace {
    pub(crate) calls: Vec<Call>,
    pub(crate) notes: Vec<(Millis, Note)>,
}

/// What a caller wants done.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Job {
    pub(crate) node: usize,
    pub(crate) subject: usize,
    pub(crate) safe: bool,
    pub(crate) key: Option<u64>,
}

/// One call of one hop's stack.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Call {
    pub(crate) hop: usize,
    pub(crate) job: Job,
    /// The call and attempt whose handler made this call.
    pub(crate) parent: Option<(CallId, NoteId)>,
    /// When the call must be over, worked out apart from the layers.
    pub(crate) deadline: Option<Millis>,
    /// Its work runs under a key, in a task that outlives the caller's wait.
    pub(crate) detached: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Note {
    Started {
        call: CallId,
    },
    Ended {
        call: CallId,
        outcome: Outcome,
    },
    /// A request left the bottom of a stack. `expired`: the ambient deadline had passed.
    Sent {
        call: CallId,
        expired: bool,
    },
    /// `answer` is `None` if the stack stopped waiting.
    Answered {
        call: CallId,
        attempt: NoteId,
        answer: Option<Answer>,
    },
    /// A hop's server made its response.
    Served {
        call: CallId,
        attempt: NoteId,
    },
    /// The backend or handler that `call` reached did the work.
    Applied {
        call: CallId,
    },
    /// A breaker let a call through.
    Passed {
        call: CallId,
    },
    Returned {
        pass: NoteId,
    },
    /// It changed at some time from `since` to now.
    Breaker {
        hop: usize,
        node: usize,
        state: BreakerState,
        since: Millis,
    },
    Consent {
        call: CallId,
        given: bool,
    },
    /// The ledger made an entry for an attempt durable.
    Recorded {
        call: CallId,
    },
    Reloaded {
        hop: usize,
        version: usize,
    },
    /// Long after the last call, with every service still alive.
    PermitsHeld {
        hop: usize,
        count: usize,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Answer {
    pub(crate) hint: Option<Millis>,
    /// The hint is about the whole node.
    pub(crate) is_about_node: bool,
    pub(crate) throttled: bool,
    pub(crate) starting: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Outcome {
    /// With the attempt that did the work.
    Done {
        receipt: NoteId,
    },
    Failed {
        kind: Option<ErrorKind>,
        effect: Option<Effect>,
    },
    Cancelled,
}

impl Trace {
    /// `call`, and then each call that it was made for.
    pub(crate) fn lineage(&self, call: CallId) -> impl Iterator<Item = CallId> {
        std::iter::successors(Some(call), |call| Some(self.calls[*call].parent?.0))
    }

    pub(crate) fn per_call<T: Clone>(&self, start: T) -> Vec<T> {
        vec![start; self.calls.len()]
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, (at, note)) in self.notes.iter().enumerate() {
            write!(f, "#{id} {at} ms {note:?}")?;
            match note {
                Note::Started { call } => writeln!(f, " {:?}", self.calls[*call])?,
                _ => writeln!(f)?,
            }
        }
        Ok(())
    }
}
