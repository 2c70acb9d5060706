//! Learns how many attempts at once a node can answer in time. It reads no clock.
//!
//! A limit is set only when three things show that the node is overloaded, and not merely slow: attempts
//! time out in the order in which they were sent, as at the end of a queue; it has been seen to answer
//! quickly; and now not even its quickest replies are quick.
//!
//! The cut leaves it only a short queue. If it is slow even then, load was not the cause. The limit is lifted,
//! and is not tried again for a while.

use std::time::Duration;

use tokio::time::Instant;

use super::retry_room::RetryRoom;
use crate::learning::{REST, Suspects, had_time_to_spare};
use crate::protocol::Traits;

/// Fewer timeouts in a row may be a few slow requests, or callers who changed their minds.
const LEAST_TIMEOUTS: u32 = 12;
/// Fewer replies than this may all be slow by chance.
const LEAST_REPLIES: u32 = 8;
const LEAST_CALM: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct LearnedConcurrency {
    limit: Option<u32>,
    /// How long callers wait for a reply, as their timeouts show.
    timeout: Duration,
    has_timed_out: bool,
    /// Set by a run of timeouts, when going without a limit yields nothing. It is cleared by a timeout
    /// that was overtaken, which no request in a queue would be.
    has_collapsed: bool,
    /// In a row.
    timeouts: u32,
    /// When the latest success that had time to spare was sent.
    overtaker: Option<Instant>,
    /// When the latest success of any speed was sent, and how long it took.
    last_success: Option<(Instant, Duration)>,
    suspects: Suspects,
    rests_until: Instant,
    /// The quickest reply.
    best: Duration,
    /// The least mean time of replies with no queue before them, where a cut has shown that to be long.
    usual: Duration,
    troubled_until: Instant,
    window: Window,
    /// The last window that had a success.
    last_served: Option<Served>,
    cut: Option<Cut>,
    /// When the limit last grew without a quick reply.
    crept: Instant,
    pub(super) retry_room: RetryRoom,
}

#[derive(Debug)]
struct Window {
    since: Instant,
    replies: u32,
    successes: u32,
    quickest: Duration,
    total_time: Duration,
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
            total_time: Duration::ZERO,
        }
    }
}

impl LearnedConcurrency {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            limit: None,
            timeout: LEAST_CALM,
            has_timed_out: false,
            has_collapsed: false,
            usual: Duration::ZERO,
            timeouts: 0,
            overtaker: None,
            last_success: None,
            suspects: Suspects::default(),
            rests_until: now,
            best: Duration::MAX,
            troubled_until: now,
            window: Window::new(now),
            last_served: None,
            cut: None,
            crept: now,
            retry_room: RetryRoom::new(now),
        }
    }

    pub(super) fn limit(&self) -> Option<u32> {
        self.limit
    }

    pub(super) fn limit_for(&self, call: Option<&Traits>) -> Option<u32> {
        self.limit.filter(|_| self.suspects.include(call))
    }

    /// Lifts a limit that has lost its reason, and says whether the node has lately been in trouble.
    pub(super) fn advance(&mut self, is_server: bool, now: Instant) -> bool {
        let is_troubled = now < self.troubled_until;
        // A limit under which nothing succeeds says nothing about capacity. But a server has no breaker
        // to rest it instead, and its old queue may take any time to drain.
        let is_vain = |cut: &Cut| cut.drained.is_none() && now - cut.at > self.timeout * 3;
        if !is_troubled || (!is_server && self.cut.as_ref().is_some_and(is_vain)) {
            self.lift();
        }
        is_troubled || !self.retry_room.is_as_good_as_new(now)
    }

    fn lift(&mut self) {
        self.limit = None;
        self.cut = None;
        self.timeouts = 0;
        self.has_collapsed = false;
        self.usual = Duration::ZERO;
    }

    /// A call found the limit reached.
    pub(super) fn note_trouble(&mut self, now: Instant) {
        self.troubled_until = now + (self.timeout * 2).max(LEAST_CALM);
    }

    pub(super) fn note_timeout(
        &mut self,
        call: Option<&Traits>,
        (sent, now): (Instant, Instant),
        in_flight: u32,
    ) {
        let took = now - sent;
        self.suspects.blame(call, took, now);
        self.timeout = match std::mem::replace(&mut self.has_timed_out, true) {
            true => (self.timeout * 3 + took) / 4,
            false => took,
        };
        self.timeouts = self.timeouts.saturating_add(1);
        // A queue grows until its last success is barely in time. A hang begins all at once.
        let is_hang =
            (self.last_success).is_some_and(|(_, took)| had_time_to_spare(took, self.timeout));
        self.has_collapsed |= self.timeouts >= LEAST_TIMEOUTS && !is_hang;
        if self.overtaker > Some(sent) {
            self.timeouts = 0;
            self.has_collapsed = false;
        }
        self.retry_room.note_timeout(now);
        self.note_trouble(now);
        if self
            .cut
            .as_ref()
            .is_none_or(|cut| cut.drained.is_some_and(|drained| sent >= drained))
        {
            self.count_reply(took, now, in_flight);
        }
    }

    pub(super) fn note_success(&mut self, sent: Instant, now: Instant, in_flight: u32) {
        let took = now - sent;
        self.best = self.best.min(took);
        self.timeouts = 0;
        self.last_success = self.last_success.max(Some((sent, took)));
        self.retry_room.note_success();
        if had_time_to_spare(took, self.timeout) {
            self.overtaker = self.overtaker.max(Some(sent));
        }
        if took <= self.part_way(4) {
            // Replies tell of the past, so growing until they are slow would go twice too far.
            let keeps_up = |served: Served| served.per_second * self.part_way(4).as_secs_f64();
            let room =
                self.last_served.map_or(f64::MAX, keeps_up) - f64::from(self.limit.unwrap_or(0));
            // A slow node has few round trips in which to catch up.
            let step = 1.0 + (8.0 * self.best.div_duration_f64(self.timeout)).min(2.0);
            self.grow(step.min(room) as u32, in_flight);
            self.retry_room.note_quick_reply(self.timeout / 4, now);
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
                self.count_reply(took, now, in_flight);
            }
        }
    }

    /// The time that lies one of so many `parts` of the way from the best reply to the timeout.
    fn part_way(&self, parts: u32) -> Duration {
        let base = self.best.max(self.usual);
        base.saturating_add(self.timeout.saturating_sub(base) / parts)
    }

    fn grow(&mut self, by: u32, in_flight: u32) {
        if let Some(limit) = self.limit.as_mut().filter(|limit| in_flight >= **limit / 2) {
            *limit = limit.saturating_add(by);
        }
    }

    fn count_reply(&mut self, took: Duration, now: Instant, in_flight: u32) {
        self.window.total_time += took;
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
            replies,
            successes,
            quickest,
            total_time,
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
            self.conclude(total_time / replies, now);
        } else if let Some(served) = self
            .last_served
            .filter(|served| now - served.until <= self.timeout)
        {
            self.judge(served, now, in_flight);
        }
    }

    /// Ends the trial of a cut, under which replies took `mean`.
    fn conclude(&mut self, mean: Duration, now: Instant) {
        if mean > self.timeout / 2 {
            self.lift();
            self.rests_until = now + REST;
        } else if mean > self.timeout / 3 {
            // Much of the work is slow in itself, so slower replies must count as quick. But up to half
            // of that time may be the short queue that the cut has left.
            self.usual = mean / 2;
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
        let has_queue = self.has_collapsed && self.best < self.timeout / 3;
        if self.limit.is_some() || (has_queue && now >= self.rests_until) {
            // Little's law: what it has in flight when it serves as many, and replies take this long.
            let latency = self.best.max(self.usual).max(self.timeout / 5);
            let in_flight = served.per_second * latency.as_secs_f64();
            self.limit = Some((in_flight.ceil() as u32).max(1));
            self.cut = Some(Cut {
                at: now,
                drained: None,
            });
            self.last_served = None;
        }
    }
}
