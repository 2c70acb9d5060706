//! The account of one call's attempts, and the decision that follows each. It never sleeps or sends.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::hold::{Gate, PROBE_INTERVAL};
use super::nodes::{Node, NodeId};
use super::{Plan, Safety, backoff};
use crate::context::{Call, Progress};
use crate::event::EventKind;
use crate::outcome::{Category, Effect, Error, ErrorKind, Failure, Repeat, Report, Stop};

const MAX_TIME_TO_ANSWER: Duration = Duration::from_millis(100);

/// What is known of a call before its first attempt.
pub(super) struct Start {
    pub(super) plan: Arc<Plan>,
    pub(super) call: Call,
    pub(super) node: NodeId,
    pub(super) safety: Safety,
}

pub(super) struct Run {
    pub(super) plan: Arc<Plan>,
    pub(super) call: Call,
    node: NodeId,
    safety: Safety,
    pub(super) deadline: Option<Instant>,
    /// Attempts that have ended. Those that met a node still starting are not among them.
    attempts: u32,
    effect: Effect,
    /// How the gate stood for the attempt in hand.
    gate: Gate,
    /// When this call began to wait for a start.
    waiting_since: Option<Instant>,
    /// How long pauses have held this call back so far.
    paused_for: Duration,
    /// The budget has paid for the attempt in hand, and gets that back if it is never sent.
    paid: bool,
}

impl Run {
    pub(super) fn new(start: Start, deadline: Option<Instant>) -> Self {
        Self {
            plan: start.plan,
            call: start.call,
            node: start.node,
            safety: start.safety,
            deadline,
            attempts: 0,
            effect: Effect::NotApplied,
            gate: Gate::Open,
            waiting_since: None,
            paused_for: Duration::ZERO,
            paid: false,
        }
    }

    /// How long the node holds the next attempt back: `None` to send it now.
    pub(super) fn hold(&mut self) -> Result<Option<Duration>, Error> {
        let warmup = self.plan.settings.warmup;
        let gate = self.if_in_trouble(|node, now| node.hold.gate(warmup.is_some(), now));
        self.gate = gate.unwrap_or(Gate::Open);
        let may_be_starting =
            self.plan.settings.refusal_means_starting() && self.gate != Gate::Overdue;
        self.call
            .set_attempt(self.attempts.saturating_add(1), may_be_starting);
        match self.gate {
            Gate::Open | Gate::Probe | Gate::Overdue => Ok(None),
            Gate::Starting => self.wait_for_start().map(Some),
            Gate::Paused(pause) => self.wait_out(pause).map(Some),
        }
    }

    fn wait_for_start(&mut self) -> Result<Duration, Error> {
        let now = self.call.now();
        self.until_next_look(Duration::ZERO, now)
            .map_err(|_| self.held("NodeStarting", "the node is still starting", PROBE_INTERVAL))
    }

    fn wait_out(&mut self, pause: Duration) -> Result<Duration, Error> {
        let now = self.call.now();
        // The longer the pauses, the more callers they gather, and the wider those must be spread.
        let spread = self
            .plan
            .settings
            .base_delay
            .max(self.paused_for.saturating_add(pause / 2));
        let wait = self
            .delay(Some(pause), spread, now)
            .map_err(|_| self.held("NodePaused", "the node has asked for a pause", pause))?;
        self.paused_for = self.paused_for.saturating_add(wait);
        Ok(wait)
    }

    fn held(&self, code: &'static str, message: &'static str, wait: Duration) -> Error {
        Error::refusal(ErrorKind::Paused, self.call.id, code, message).with_retry_after(wait)
    }

    /// Takes a success into account, and says whether the call had failed before.
    pub(super) fn succeed(&mut self) -> bool {
        self.note_answered();
        self.attempts > 0
    }

    /// Takes a failure into account, and decides: a sleep before the next attempt, or a stop.
    ///
    /// `below` is the account of a retry layer further in, if the call has one.
    pub(super) fn fail(
        &mut self,
        failure: &Failure,
        below: Option<Progress>,
        now: Instant,
    ) -> Result<Duration, Stop> {
        self.effect = self
            .effect
            .and(below.map_or(failure.effect(), |below| below.effect));
        let refused = failure.category() == Category::Refused;
        let sent = below.map_or(u32::from(!refused), |below| below.attempts);
        if sent == 0 {
            self.refund();
        }
        self.paid = false;
        self.attempts = self.attempts.saturating_add(sent);
        if refused {
            let expired = failure.code() == Failure::DEADLINE_EXPIRED;
            return Err(if expired {
                Stop::Deadline
            } else {
                Stop::Refused
            });
        }

        self.leave_time_to_answer(now);
        let still_starting = self.tell_other_calls(failure, now);
        let settings = &self.plan.settings;
        let may_repeat = self.safety.within_call == Repeat::Safe
            || self.effect == Effect::NotApplied
            || failure.proves_repeatable();
        if failure.is_exhausted() || below.is_some_and(|below| below.gave_up) {
            return Err(Stop::Exhausted);
        } else if !settings.is_transient(failure) {
            return Err(Stop::Permanent);
        } else if !may_repeat {
            return Err(Stop::UnsafeToRepeat);
        }

        match still_starting {
            Some(true) => {
                let wait = self.until_next_look(failure.hint().unwrap_or_default(), now)?;
                self.attempts -= sent;
                Ok(wait)
            }
            Some(false) if self.waiting_since.is_some() => Err(Stop::Warmup),
            _ => self.pay_for_retry(failure, now),
        }
    }

    /// Ends retries a little before a deadline that is the caller's. A caller whose own timer fired
    /// first would never hear that they were made, and would multiply them.
    fn leave_time_to_answer(&mut self, now: Instant) {
        if self.call.has_callers_deadline()
            && let Some(deadline) = &mut self.deadline
        {
            *deadline -= ((*deadline - now) / 10).min(MAX_TIME_TO_ANSWER);
        }
        self.call.set_callers_deadline(false);
    }

    fn pay_for_retry(&mut self, failure: &Failure, now: Instant) -> Result<Duration, Stop> {
        let settings = &self.plan.settings;
        if self.attempts >= settings.max_attempts {
            return Err(Stop::Attempts);
        }
        let retries_made = self.attempts.saturating_sub(1);
        let ceiling = backoff::ceiling(settings.base_delay, settings.max_delay, retries_made);
        let delay = self.delay(failure.hint(), ceiling, now)?;
        self.paid = self.plan.nodes.list(self.node, now, |node| {
            node.bucket.withdraw(settings.budget, now)
        });
        if self.paid {
            Ok(delay)
        } else {
            Err(Stop::Budget)
        }
    }

    /// Passes on what a failure says about the whole node. If that is "starting", says whether the
    /// node is still worth waiting for.
    fn tell_other_calls(&mut self, failure: &Failure, now: Instant) -> Option<bool> {
        let Plan {
            settings, nodes, ..
        } = &*self.plan;
        // A hint that comes with contention is about this request, not about the node.
        if settings.pause_on_throttle
            && failure.category() != Category::Contention
            && let Some(hint) = failure.hint()
        {
            nodes.list(self.node, now, |node| {
                node.hold.pause(hint.min(settings.max_hint), now)
            });
        }
        if let Some(warmup) = settings.warmup_for(failure) {
            return Some(nodes.list(self.node, now, |node| node.hold.note_starting(warmup, now)));
        }
        // A connection that fails or hangs does not show that the start is over.
        if !matches!(failure.category(), Category::Connection | Category::Timeout) {
            self.note_answered();
        }
        None
    }

    fn note_answered(&mut self) {
        if self.gate != Gate::Open {
            self.if_in_trouble(|node, _| node.hold.note_started());
        }
    }

    /// The sleep between looks at a node that is starting. Its jitter spreads the callers out when
    /// the node is ready.
    fn until_next_look(&mut self, hint: Duration, now: Instant) -> Result<Duration, Stop> {
        if hint > self.plan.settings.max_hint {
            return Err(Stop::HintTooLong);
        }
        // The node's own clock is not enough: any answer resets it, such as one for another model.
        let is_first = self.waiting_since.is_none();
        let waited = now - *self.waiting_since.get_or_insert(now);
        let allowed = self.plan.settings.warmup.map(|warmup| warmup.max);
        if Some(waited.saturating_add(hint)) >= allowed {
            return Err(Stop::Warmup);
        }
        let wait = self.fit(hint.max(PROBE_INTERVAL / 2), PROBE_INTERVAL, now)?;
        if is_first {
            self.plan.events.emit(EventKind::WarmingUp {});
        }
        Ok(wait)
    }

    /// The backend's hint, if it gave one, plus jitter up to `ceiling`.
    fn delay(
        &self,
        hint: Option<Duration>,
        ceiling: Duration,
        now: Instant,
    ) -> Result<Duration, Stop> {
        match hint {
            Some(hint) if hint > self.plan.settings.max_hint => Err(Stop::HintTooLong),
            Some(hint) => self.fit(hint, ceiling, now),
            None => Some(self.plan.nodes.jitter(ceiling))
                .filter(|delay| self.deadline.is_none_or(|deadline| *delay < deadline - now))
                .ok_or(Stop::Deadline),
        }
    }

    /// `least` plus jitter. Where `least` fits before the deadline, the jitter is made to fit too.
    fn fit(&self, least: Duration, ceiling: Duration, now: Instant) -> Result<Duration, Stop> {
        let left = self
            .deadline
            .map_or(Duration::MAX, |deadline| deadline - now);
        if least >= left {
            return Err(Stop::Deadline);
        }
        Ok(least + self.plan.nodes.jitter(ceiling.min((left - least) / 2)))
    }

    /// Gives back the budget for a retry that will not be sent.
    pub(super) fn refund(&mut self) {
        if std::mem::take(&mut self.paid) {
            self.if_in_trouble(|node, _| node.bucket.deposit(1.0));
        }
    }

    pub(super) fn announce_retry(&self, failure: &Failure, delay: Duration) {
        // Waiting for a start is free, and is not a retry.
        if self.paid {
            let (attempt, failure) = (self.attempts, failure.clone());
            self.plan.events.emit(EventKind::Retrying {
                attempt,
                delay,
                failure,
                max_attempts: self.plan.settings.max_attempts,
                base_delay: self.plan.settings.base_delay,
                max_delay: self.plan.settings.max_delay,
            });
        }
    }

    /// The report of a call that succeeded after `failure`.
    pub(super) fn recovered(&self, failure: Failure) -> Report {
        let attempts = self.attempts.saturating_add(1);
        Report {
            attempts,
            effect: self.effect,
            repeat: Repeat::Safe,
            stop: None,
            failure,
        }
    }

    /// Ends the call in failure, and tells the layers further out.
    pub(super) fn give_up(&mut self, failure: Failure, stop: Stop) -> Report {
        self.refund();
        // Where this layer never retries, one further out may.
        let gave_up = match stop {
            _ if self.plan.settings.in_server => false,
            Stop::Permanent => self.attempts > 1,
            Stop::Exhausted | Stop::Refused | Stop::UnsafeToRepeat => true,
            _ => self.plan.settings.may_resend(),
        };
        let (attempts, effect, repeat) = (self.attempts, self.effect, self.safety.for_caller);
        Progress {
            attempts,
            effect,
            repeat,
            gave_up,
        }
        .leave(self.call.id);
        let failure = if gave_up {
            failure.exhausted()
        } else {
            failure
        };
        let report = Report {
            attempts,
            effect,
            repeat,
            stop: Some(stop),
            failure,
        };
        self.plan.events.emit(EventKind::Failed {
            report: report.clone(),
        });
        report
    }

    /// Ends a call that was dropped, and leaves its account for a timeout that may have dropped it.
    pub(super) fn abandon(&mut self, in_flight: bool) {
        if !in_flight {
            self.refund();
        }
        let progress = Progress {
            attempts: self.attempts.saturating_add(u32::from(in_flight)),
            effect: if in_flight {
                Effect::Unknown
            } else {
                self.effect
            },
            repeat: self.safety.for_caller,
            gave_up: self.plan.settings.may_resend(),
        };
        progress.leave(self.call.id);
    }

    fn if_in_trouble<R>(&mut self, f: impl FnOnce(&mut Node, Instant) -> R) -> Option<R> {
        if !self.plan.nodes.any_in_trouble() {
            return None;
        }
        let now = self.call.now();
        self.plan
            .nodes
            .if_listed(self.node, self.plan.settings.budget, now, |node| {
                f(node, now)
            })
    }
}
