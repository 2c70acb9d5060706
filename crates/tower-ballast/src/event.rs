//! What the layers report. Logs, metrics, the run summary and subscribers all derive from [`Event`].

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::outcome::{Failure, Report};
use crate::protocol::{Names, OwnedNames};

/// Something that a layer did.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub(crate) service: Arc<str>,
    pub(crate) run_id: Option<Arc<str>>,
    pub(crate) kind: EventKind,
}

impl Event {
    /// The name of the policy, or the one given to [`Events::new`](crate::Events::new).
    pub fn service(&self) -> &str {
        &self.service
    }

    /// The run that the call belongs to. See [`Context::with_run_id`](crate::Context::with_run_id).
    pub fn run_id(&self) -> Option<&str> {
        self.run_id.as_deref()
    }

    /// What happened.
    pub fn kind(&self) -> &EventKind {
        &self.kind
    }
}

/// What an [`Event`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// An attempt failed, and another will follow.
    #[non_exhaustive]
    Retrying {
        /// The number of the attempt that failed, from 1.
        attempt: u32,
        /// The sleep before the next one.
        delay: Duration,
        /// How it failed.
        failure: Failure,
        /// The most attempts that the policy allows.
        max_attempts: u32,
        /// The policy's longest first sleep.
        base_delay: Duration,
        /// The policy's longest sleep.
        max_delay: Duration,
    },
    /// A response's body was cut, and the rest of it will be asked for.
    #[non_exhaustive]
    Resuming {
        /// How many bytes the reader has had.
        delivered: u64,
        /// How the body failed.
        failure: Failure,
    },
    /// A call began to wait for a node that is starting. That is not a retry.
    #[non_exhaustive]
    WarmingUp {},
    /// A call ended in failure.
    #[non_exhaustive]
    Failed {
        /// The attempts, the effect and why retrying stopped.
        report: Report,
    },
    /// Governance denied a call or an attempt.
    #[non_exhaustive]
    Denied {
        /// The kind of rule, such as `NoConsent`.
        code: &'static str,
    },
    /// An entry was added to a ledger.
    #[non_exhaustive]
    Recorded {
        /// The ledger's [location](crate::governance::Ledger::location).
        ledger: String,
    },
    /// A time limit ran out while waiting for a response.
    #[non_exhaustive]
    TimedOut {
        /// How long the wait was.
        after: Duration,
    },
    /// Edited policy files were put in force. The event names no service.
    #[non_exhaustive]
    PolicyReloaded,
    /// Edited policy files were refused, and the old settings stay. The event names no service.
    #[non_exhaustive]
    PolicyRejected {
        /// Every problem, with its file and line.
        reason: String,
    },
    /// A call with an idempotency key ended.
    #[non_exhaustive]
    Key {
        /// Work that ran: `done`, `too-large`, `no-result`, `released`, `unknown` or `lost`. A repeat:
        /// `replayed`, `in-flight`, `reused`, `blocked` or `gone`. Otherwise `invalid` or `unavailable`.
        outcome: &'static str,
    },
    /// A call has left a queue, to be sent or refused.
    #[non_exhaustive]
    Waited {
        /// For what: `breaker`, `concurrency`, `rate`, `tokens`, `quota` or `endpoint`.
        cause: &'static str,
        /// For how long.
        time: Duration,
    },
    /// A second attempt was sent beside a slow one.
    #[non_exhaustive]
    Hedged {},
    /// A call moved on to a fallback group.
    #[non_exhaustive]
    FellBack {
        /// The group's number in the policy, from 1.
        group: usize,
    },
    /// The policy's `[inject]` failed an attempt on purpose.
    #[non_exhaustive]
    Injected {},
    /// A breaker changed state.
    #[non_exhaustive]
    Breaker {
        /// Which breaker.
        key: BreakerKey,
        /// Its new state.
        state: BreakerState,
    },
}

/// The state of one circuit breaker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BreakerState {
    /// Calls pass.
    Closed,
    /// Calls are refused.
    Open,
    /// A few calls pass, to find out whether the backend has recovered.
    HalfOpen,
}

impl BreakerState {
    /// `closed`, `open` or `half-open`.
    pub fn as_str(self) -> &'static str {
        match self {
            BreakerState::Closed => "closed",
            BreakerState::Open => "open",
            BreakerState::HalfOpen => "half-open",
        }
    }
}

/// The name of a policy's `[breaker]`, and of a layer that is built by hand.
pub(crate) const DEFAULT_BREAKER: &str = "default";

/// The names that tell one breaker from the others of its service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BreakerKey(OwnedNames, Arc<str>);

impl BreakerKey {
    pub(crate) fn new(breaker: &Arc<str>, names: Names<'_>) -> Self {
        Self(OwnedNames::of(names), breaker.clone())
    }

    #[inline]
    pub(crate) fn has_names(&self, names: Names<'_>) -> bool {
        self.0.are(names)
    }

    /// The NAME of `[breakers.NAME]`, or else `default`. A server's own has `server.` before it.
    pub fn breaker(&self) -> &str {
        &self.1
    }

    /// The names. Those that the breaker is not keyed by are empty.
    #[inline]
    pub fn names(&self) -> Names<'_> {
        self.0.names()
    }
}

impl std::hash::Hash for BreakerKey {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.names().hash(state);
    }
}

/// For logs and errors, so a node that is a URL loses its credentials.
impl fmt::Display for BreakerKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.names();
        let names = names.with_node(names.public_node()).parts();
        let mut names = names.into_iter().filter(|name| !name.is_empty());
        f.write_str(names.next().unwrap_or("all calls"))?;
        names.try_for_each(|name| write!(f, " {name}"))
    }
}

/// Which end of a call some layers are at. A server never retries, and has a breaker only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
    /// A client's layers with no stack around them.
    ByHand,
}
