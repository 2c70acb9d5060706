//! Learns how many attempts at once a node can answer in time. It reads no clock.
//!
//! A limit is set only when three things show that the node is overloaded, and not merely slow: attempts
//! are timing out, it has been seen to answer quickly, and now not even its quickest replies are quick.
//! The cut leaves it no queue. If it is slow even then, load was not the cause, and the limit is lifted.

use std::time::Duration;

use tokio::time::Instant;

/// Fewer timeouts than this may be a few slow requests, or callers who changed their minds.
const LEAST_TIMEOUTS: u32 = 5;
/// Fewer replies than this may all be slow by chance.
const LEAST_REPLIES: u32 = 8;
/// Timeouts that are retried before any quick reply has shown that the node has room. Each of those earns one more.
const FIRST_RETRIES: u32 = 2;
const LEAST_CALM: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct LearnedConcurrency {
    limit: Option<u32>,
    /// How long callers wait for a reply, as their timeouts show.
    timeout: Duration,
    timeouts: u32,
    /// The time of a reply with no queue before it, as far as is known.
    best: Duration,
    troubled_until: Instant,
    window: Window,
    /// The last window that had a success.
    last_served: Option<Served>,
    cut: Option<Cut>,
    /// When the limit last grew without a quick reply.
    crept: Instant,
    first_retries: u32,
    /// The retries that quick replies have earned, and when the last of those came.
    earned_retries: (u32, Instant),
}

#[derive(Debug)]
struct Window {
    since: Instant,
    replies: u32,
    successes: u32,
    quickest: Duration,
}

#[derive(Clone, Copy, Debug)]
struct Served {
    until: Instant,
    per_second: f64,
    quickest: Duration,
}

/// A cut whose effect has not been seen yet.
#[derive(Debug)]
struct Cut {
    at: Instant,
    /// When the first attempt sent after it succeeded, and so the node's old queue was gone.
    drained: Option<Instant>,
}

impl Window {
    fn new(since: Instant) -> Self {
        Self {
            since,
            replies: 0,
            successes: 0,
            quickest: Duration::MAX,
        }
    }
}

impl LearnedConcurrency {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            limit: None,
            timeout: LEAST_CALM,
            timeouts: 0,
            best: Duration::MAX,
            troubled_until: now,
            window: Window::new(now),
            last_served: None,
            cut: None,
            crept: now,
            first_retries: FIRST_RETRIES,
            earned_retries: (0, now),
        }
    }

    pub(super) fn limit(&self) -> Option<u32> {
        self.limit
    }

    /// Lifts a limit that has lost its reason, and says whether the node has lately been in trouble.
    pub(super) fn advance(&mut self, is_server: bool, now: Instant) -> bool {
        let is_troubled = now < self.troubled_until;
        // A limit under which nothing succeeds says nothing about capacity. But a server has no breaker
        // to rest it instead, and its old queue may take any time to drain.
        let is_vain = |cut: &Cut| cut.drained.is_none() && now - cut.at > self.timeout * 3;
        if !is_troubled || (!is_server && self.cut.as_ref().is_some_and(is_vain)) {
            (self.limit, self.cut, self.timeouts) = (None, None, 0);
        }
        is_troubled
    }

    /// A call found the limit reached.
    pub(super) fn note_trouble(&mut self, now: Instant) {
        self.troubled_until = now + (self.timeout * 2).max(LEAST_CALM);
    }

    pub(super) fn note_timeout(&mut self, sent: Instant, now: Instant, in_flight: u32) {
        let took = now - sent;
        self.timeout = if self.timeouts == 0 {
            took
        } else {
            (self.timeout * 3 + took) / 4
        };
        self.timeouts = self.timeouts.saturating_add(1);
        self.note_trouble(now);
        if self
            .cut
            .as_ref()
            .is_none_or(|cut| cut.drained.is_some_and(|drained| sent >= drained))
        {
            self.count_reply(now, in_flight);
        }
    }

    pub(super) fn note_success(&mut self, sent: Instant, now: Instant, in_flight: u32) {
        let took = now - sent;
        self.best = self.best.min(took);
        if took <= self.part_way(4) {
            // Replies tell of the past, so growing until they are slow would go twice too far.
            let keeps_up = |served: Served| served.per_second * self.part_way(4).as_secs_f64();
            let room =
                self.last_served.map_or(f64::MAX, keeps_up) - f64::from(self.limit.unwrap_or(0));
            // A slow node has few round trips in which to catch up.
            let step = 1.0 + (8.0 * self.best.div_duration_f64(self.timeout)).min(2.0);
            self.grow(step.min(room) as u32, in_flight);
            self.earned_retries = (self.retries_left(now).saturating_add(1), now);
        }
        match &mut self.cut {
            Some(cut) if sent < cut.drained.unwrap_or(cut.at) => {}
            Some(Cut {
                drained: drained @ None,
                ..
            }) => (*drained, self.window) = (Some(now), Window::new(now)),
            _ => {
                self.window.successes += 1;
                self.window.quickest = self.window.quickest.min(took);
                self.count_reply(now, in_flight);
            }
        }
    }

    /// A node that is overloaded still works on what has timed out, so a retry would add to its queue.
    pub(super) fn take_retry(&mut self, now: Instant) -> bool {
        self.earned_retries.0 = self.retries_left(now);
        let mut saved = [&mut self.earned_retries.0, &mut self.first_retries].into_iter();
        saved
            .find(|count| **count > 0)
            .map(|count| *count -= 1)
            .is_some()
    }

    fn retries_left(&self, now: Instant) -> u32 {
        let (count, at) = self.earned_retries;
        if now - at <= self.timeout / 4 {
            count
        } else {
            0
        }
    }

    /// The time that lies one of so many `parts` of the way from the best reply to the timeout.
    fn part_way(&self, parts: u32) -> Duration {
        self.best
            .saturating_add(self.timeout.saturating_sub(self.best) / parts)
    }

    fn grow(&mut self, by: u32, in_flight: u32) {
        if let Some(limit) = self.limit.as_mut().filter(|limit| in_flight >= **limit / 2) {
            *limit = limit.saturating_add(by);
        }
    }

    fn count_reply(&mut self, now: Instant, in_flight: u32) {
        self.window.replies += 1;
        let (span, on_trial) = (
            now - self.window.since,
            self.limit.filter(|_| self.cut.is_some()),
        );
        if span <= self.timeout / 10
            || self.window.replies < on_trial.unwrap_or(u32::MAX).min(LEAST_REPLIES)
        {
            return;
        }
        let Window {
            successes,
            quickest,
            ..
        } = std::mem::replace(&mut self.window, Window::new(now));
        if successes > 0 {
            let per_second = f64::from(successes) / span.as_secs_f64();
            self.last_served = Some(Served {
                until: now,
                per_second,
                quickest,
            });
        }
        if let Some(cut) = self.cut.as_mut().filter(|_| successes == 0) {
            (cut.at, cut.drained) = (now, None);
        } else if self.cut.take().is_some() {
            self.best = quickest;
            self.limit.take_if(|_| quickest > self.timeout / 2);
        } else if let Some(served) = self
            .last_served
            .filter(|served| now - served.until <= self.timeout)
        {
            self.judge(served, now, in_flight);
        }
    }

    fn judge(&mut self, served: Served, now: Instant, in_flight: u32) {
        if served.quickest <= self.part_way(2) {
            // Replies that are neither quick nor slow may be the node's new nature. One step a round trip finds out.
            if now - self.crept >= served.quickest {
                self.crept = now;
                self.grow(self.limit.unwrap_or(0) / 10 + 1, in_flight);
            }
            return;
        }
        if self.limit.is_some() || (self.timeouts >= LEAST_TIMEOUTS && self.best < self.timeout / 3)
        {
            // Little's law: what it serves at once when nothing is queued.
            let unqueued = served.per_second * self.best.max(self.timeout / 20).as_secs_f64();
            self.limit = Some((unqueued.ceil() as u32).max(1));
            (self.cut, self.last_served) = (
                Some(Cut {
                    at: now,
                    drained: None,
                }),
                None,
            );
        }
    }
}
