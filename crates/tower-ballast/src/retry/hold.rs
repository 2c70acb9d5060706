//! Holds every call to a node back while it starts, or while it has asked for a pause.

use std::time::Duration;

use tokio::time::Instant;

use super::Warmup;

/// How often one of the waiting callers tries a node that is starting.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A start that nobody has seen for this long has probably ended.
const UNSEEN_START: Duration = Duration::from_secs(30);

/// Whether a call may be sent now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Gate {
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
pub(super) struct Hold {
    paused_until: Option<Instant>,
    starting: Option<Starting>,
}

#[derive(Debug)]
struct Starting {
    since: Instant,
    last_seen: Instant,
    last_probe: Instant,
    max: Duration,
}

impl Hold {
    pub(super) fn gate(&mut self, waits_for_warmup: bool, now: Instant) -> Gate {
        self.forget_the_past(now);
        if let Some(until) = self.paused_until {
            return Gate::Paused(until - now);
        }
        match self.starting.as_mut().filter(|_| waits_for_warmup) {
            None => Gate::Open,
            Some(starting) if now - starting.since >= starting.max => Gate::Overdue,
            Some(starting) if now - starting.last_probe < PROBE_INTERVAL => Gate::Starting,
            Some(starting) => {
                starting.last_probe = now;
                Gate::Probe
            }
        }
    }

    pub(super) fn pause(&mut self, wait: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(now.checked_add(wait));
    }

    /// Notes that the node is starting, and says whether it is still worth waiting for.
    pub(super) fn note_starting(&mut self, warmup: Warmup, now: Instant) -> bool {
        self.forget_the_past(now);
        let new = Starting {
            since: now,
            last_seen: now,
            last_probe: now,
            max: warmup.max,
        };
        let starting = self.starting.get_or_insert(new);
        starting.last_seen = now;
        now - starting.since < starting.max
    }

    pub(super) fn note_started(&mut self) {
        self.starting = None;
    }

    pub(super) fn is_empty(&mut self, now: Instant) -> bool {
        self.forget_the_past(now);
        self.paused_until.is_none() && self.starting.is_none()
    }

    fn forget_the_past(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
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
