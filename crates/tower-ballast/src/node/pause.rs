//! Holds every call back while a node has asked for a pause, and like calls while it starts.

use std::time::Duration;

use tokio::time::Instant;

use crate::learning::Suspects;
use crate::policy::WarmupSettings;
use crate::protocol::Traits;

/// How often one of the waiting callers tries a node that is starting.
pub(crate) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A start that nobody has seen for this long has probably ended.
const UNSEEN_START: Duration = Duration::from_secs(30);

/// Whether a call may be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PauseDecision {
    Open,
    /// Send it, and report back: its result says whether the node has started.
    Probe,
    /// Send it, and report back, but the time allowed for starting has run out.
    Overdue,
    /// The node is starting, and another caller has the probe.
    Starting,
    Paused(Duration),
}

#[derive(Debug, Default)]
pub(crate) struct Pause {
    paused_until: Option<Instant>,
    /// Calls that have a choice go elsewhere until then.
    avoided_until: Option<Instant>,
    starting: Option<Starting>,
}

#[derive(Debug)]
struct Starting {
    since: Instant,
    last_seen: Instant,
    last_probe: Instant,
    max: Duration,
    /// One model may be loading while the node serves another.
    suspects: Suspects,
}

impl Pause {
    /// `call` is `None` for one that any start holds back.
    pub(crate) fn decide(
        &mut self,
        waits_for_warmup: bool,
        call: Option<&Traits>,
        now: Instant,
    ) -> PauseDecision {
        self.forget_the_past(now);
        if let Some(until) = self.paused_until {
            return PauseDecision::Paused(until - now);
        }
        let applies = |it: &&mut Starting| waits_for_warmup && it.suspects.may_include(call);
        match self.starting.as_mut().filter(applies) {
            None => PauseDecision::Open,
            Some(starting) if now - starting.since >= starting.max => PauseDecision::Overdue,
            Some(starting) if now - starting.last_probe < PROBE_INTERVAL => PauseDecision::Starting,
            Some(starting) => {
                starting.last_probe = now;
                PauseDecision::Probe
            }
        }
    }

    /// `is_spared` says that the throttles were of other kinds of call.
    pub(crate) fn is_avoided(&mut self, is_spared: bool, now: Instant) -> bool {
        self.forget_the_past(now);
        let has_probe = |starting: &Starting| now - starting.last_probe < PROBE_INTERVAL;
        self.paused_until.is_some()
            || (self.avoided_until.is_some() && !is_spared)
            || self.starting.as_ref().is_some_and(has_probe)
    }

    pub(crate) fn avoid(&mut self, time: Duration, now: Instant) {
        self.avoided_until = self.avoided_until.max(now.checked_add(time));
    }

    pub(crate) fn extend(&mut self, wait: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(now.checked_add(wait));
    }

    /// Notes that the node is starting, and says whether it is still worth waiting for.
    pub(crate) fn note_starting(
        &mut self,
        warmup: WarmupSettings,
        call: Option<&Traits>,
        now: Instant,
    ) -> bool {
        self.forget_the_past(now);
        let new = Starting {
            since: now,
            last_seen: now,
            last_probe: now,
            max: warmup.max,
            suspects: Suspects::default(),
        };
        let starting = self.starting.get_or_insert(new);
        starting.last_seen = now;
        // Only one call a second is sent, so the blame must last for many.
        starting.suspects.blame(call, UNSEEN_START, now);
        now - starting.since < starting.max
    }

    pub(crate) fn note_started(&mut self) {
        self.starting = None;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.paused_until.or(self.avoided_until).is_none() && self.starting.is_none()
    }

    pub(super) fn forget_the_past(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
        self.avoided_until.take_if(|until| *until <= now);
        // After so long a silence, "starting" would be a new start that deserves its own wait.
        self.starting.take_if(|starting| {
            let was_overdue = starting.last_seen - starting.since >= starting.max;
            let memory = if was_overdue {
                starting.max
            } else {
                starting.max.min(UNSEEN_START)
            };
            now - starting.last_seen > memory.saturating_add(PROBE_INTERVAL)
        });
    }
}
