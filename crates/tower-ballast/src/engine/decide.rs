//! The account of one call's attempts, and the decision that follows each. It never sleeps or sends.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::safety::Safety;
use super::{Plan, backoff};
use crate::context::{Offer, earliest};
use crate::event::{EventKind, Side};
use crate::learning::PROMPT;
use crate::node::{NodeId, NodeRecord, PROBE_INTERVAL, PauseDecision};
use crate::outcome::{
    Account, CallId, Category, Error, ErrorKind, Failure, Origin, Repeat, RepeatScope, Report, Stop,
};

const LONGEST_DOUBT: Duration = Duration::from_secs(5);
const MAX_TIME_TO_ANSWER: Duration = Duration::from_millis(100);

/// Where the next attempt could go, and what would pace it.
#[derive(Clone, Copy, Default)]
pub(super) struct Alternatives {
    /// An endpoint that has not been tried could take it now.
    pub(super) elsewhere: bool,
    /// So could a group that the call has not reached yet.
    pub(super) fallback: bool,
    /// Nowhere: the work may have happened at an endpoint that cannot be found again.
    pub(super) is_stranded: bool,
    /// See [`Account::is_paced`].
    pub(super) is_paced: bool,
    /// The last went to a fallback.
    pub(super) was_at_fallback: bool,
}

pub(super) enum Retry {
    After(Duration),
    Elsewhere,
    FallBack,
}

pub(super) struct RetryDecider {
    plan: Arc<Plan>,
    call: CallId,
    /// Whose budget pays: the request's own node, which stands for a whole set.
    payer: NodeId,
    /// Where the attempt in hand goes.
    pub(super) node: NodeId,
    /// That node's record, once it is known to have one.
    record: Option<Arc<NodeRecord>>,
    safety: Safety,
    pub(super) deadline: Option<Instant>,
    has_callers_deadline: bool,
    /// See [`Offer::begin_by`].
    begin_by: Option<Instant>,
    /// Of the attempts that have ended. Those that met a node still starting are not counted.
    account: Account,
    /// The attempts that were spent on earlier transports.
    spent_before: u32,
    /// Those spent at fallbacks, which the first group gets back if they would cost it the call.
    pub(super) fallback_attempts: u32,
    /// The first group's last failure, and when it came.
    first_group: Option<(Failure, Alternatives, Instant)>,
    /// The failure that the attempt in hand follows.
    pub(super) last_failure: Option<Failure>,
    first_failed_at: Option<Instant>,
    /// Set when a reload has forbidden the attempt in hand.
    ban: Option<Stop>,
    /// How the node stood for the attempt in hand.
    standing: PauseDecision,
    /// When this call began to wait for a start.
    waiting_since: Option<Instant>,
    /// How long pauses have held this call back so far.
    paused_for: Duration,
    /// The budget that has paid for the attempt in hand, and gets that back if it is never sent.
    paid_by: Option<Arc<NodeRecord>>,
    /// Waiting for a start is not a retry.
    is_retry: bool,
    /// The account has a hedge in it, which must not cost the call a retry.
    is_hedged: bool,
    /// The attempt in hand is sure to be refused, so it was not announced as a retry.
    pub(super) is_doomed: bool,
    /// Set while the last attempt has timed out: when the retry stops waiting for the node to have room.
    doubted_until: Option<Instant>,
}

impl RetryDecider {
    pub(super) fn new(
        plan: Arc<Plan>,
        offer: &Offer,
        node: NodeId,
        safety: Safety,
        deadline: Option<Instant>,
    ) -> Self {
        Self {
            plan,
            call: offer.call,
            payer: node,
            node,
            record: None,
            safety,
            deadline,
            has_callers_deadline: offer.has_callers_deadline,
            begin_by: offer.begin_by,
            account: Account {
                repeat: Some(safety.for_caller()),
                ..Account::EMPTY
            },
            spent_before: 0,
            fallback_attempts: 0,
            first_group: None,
            last_failure: None,
            first_failed_at: None,
            ban: None,
            standing: PauseDecision::Open,
            waiting_since: None,
            paused_for: Duration::ZERO,
            paid_by: None,
            is_retry: false,
            is_hedged: false,
            is_doomed: false,
            doubted_until: None,
        }
    }

    pub(super) fn describe_attempt(&self, offer: &mut Offer) {
        offer.attempt = self.account.attempts.saturating_add(1);
        offer.has_callers_deadline = self.has_callers_deadline;
        offer.begin_by = self.begin_by;
        offer.is_late = self
            .first_failed_at
            .is_some_and(|at| at.elapsed() >= PROMPT);
        offer.may_be_starting =
            self.plan.settings.refusal_means_starting() && self.standing != PauseDecision::Overdue;
    }

    /// An earlier call may have done this work, so no failure of this one proves that nothing happened.
    pub(super) fn assume_applied(&mut self) {
        self.account.may_be_applied = true;
    }

    pub(super) fn move_to(&mut self, node: NodeId) {
        if std::mem::replace(&mut self.node, node) != node {
            (self.record, self.standing) = (None, PauseDecision::Open);
        }
    }

    /// Whether, after this failure, the work may have happened and must not happen anywhere else.
    pub(super) fn must_stay(&self, failure: &Failure, below: Account) -> bool {
        let mut account = self.account;
        account.add(failure, below);
        self.safety.next_attempt(account.may_be_applied) != RepeatScope::Anywhere
    }

    /// Takes up new settings, which may forbid a retry that the old ones allowed.
    pub(super) fn follow_reload(&mut self, plan: Arc<Plan>, safety: Safety) {
        // The retry's endpoint was chosen while any would do.
        let may_stray = self.safety.scope > safety.scope
            && safety.is_tied_to_endpoint(self.account.may_be_applied);
        self.plan = plan;
        self.safety = safety;
        self.account.repeat = Some(safety.for_caller());
        let Some(failure) = &self.last_failure else {
            return;
        };
        let retry = &self.plan.settings.retry;
        // Moving to a fallback or a transport is free, and needs no transient failure.
        let is_paid = self.paid_by.is_some();
        self.ban =
            if may_stray || self.ban == Some(Stop::UnsafeToRepeat) || !self.may_repeat(failure) {
                Some(Stop::UnsafeToRepeat)
            } else if retry.forbids(failure) || (is_paid && !retry.is_transient(failure)) {
                Some(Stop::Permanent)
            } else {
                (is_paid && self.attempts_spent() >= retry.max_attempts).then_some(Stop::Attempts)
            };
    }

    /// Refuses the attempt in hand if a reload has forbidden it.
    pub(super) fn confirm_retry(&self) -> Result<(), Error> {
        let message = "the policy was reloaded, and no longer allows this retry";
        self.ban.map_or(Ok(()), |_| {
            Err(Error::refusal(
                ErrorKind::Setup,
                self.call,
                "RetryForbidden",
                message,
            ))
        })
    }

    pub(super) fn is_retry_banned(&self) -> bool {
        self.ban.is_some()
    }

    /// Whether the call may go on to another transport, where it picks its endpoint anew.
    pub(super) fn may_start_afresh(&self) -> Result<(), Stop> {
        let is_safe = self.safety.may_start_afresh(self.account.may_be_applied);
        is_safe.then_some(()).ok_or(Stop::UnsafeToRepeat)
    }

    pub(super) fn start_afresh(&mut self) {
        self.refund();
        self.spent_before += self.attempts_spent();
        self.fallback_attempts = 0;
        self.first_group = None;
        self.is_retry = false;
        self.doubted_until = None;
        self.waiting_since = None;
        self.move_to(self.payer);
    }

    /// The last moment at which an attempt may begin.
    fn latest_start(&self) -> Option<Instant> {
        earliest(self.deadline, self.begin_by)
    }

    /// Whether the attempt in hand is a retry, and the last that is allowed.
    pub(super) fn is_last_retry(&self) -> bool {
        self.is_retry
            && self.attempts_spent().saturating_add(1) >= self.plan.settings.retry.max_attempts
    }

    fn attempts_spent(&self) -> u32 {
        let free = self.spent_before + u32::from(self.is_hedged);
        self.account.attempts.saturating_sub(free)
    }

    /// Counts a hedge from now on, in case the call is dropped while both attempts are in flight.
    pub(super) fn pay_for_hedge(&mut self, now: Instant) -> bool {
        self.paid_by = self.withdraw(now);
        self.is_hedged = self.paid_by.is_some();
        self.account.attempts += u32::from(self.is_hedged);
        self.is_hedged
    }

    /// A hedge that was refused costs nothing, and was no attempt.
    pub(super) fn end_hedge(&mut self, was_sent: bool) {
        if was_sent {
            self.paid_by = None;
            self.account.may_be_applied = true;
            // What the report of a success gives as the reason for its second attempt.
            self.last_failure =
                Some(Failure::transient("SlowAttempt").with_category(Category::Timeout));
        } else {
            self.refund();
            self.account.attempts -= 1;
            self.is_hedged = false;
        }
    }

    /// Makes this the decider of the hedge that `first` has just paid for.
    pub(super) fn follow(&mut self, first: &Self) {
        (self.account.attempts, self.has_callers_deadline) =
            (first.account.attempts, first.has_callers_deadline);
    }

    /// How long the node holds the next attempt back: `None` to send it now.
    pub(super) fn pause(&mut self, now: Instant) -> Result<Option<Duration>, Error> {
        let Plan {
            settings, nodes, ..
        } = &*self.plan;
        self.record = nodes.find(self.node, &settings.retry.budget, now);
        self.standing = self.record.as_ref().map_or(PauseDecision::Open, |node| {
            node.with_pause(|pause| pause.decide(settings.warmup.is_some(), now))
        });
        match self.standing {
            PauseDecision::Open => self.wait_for_room(now),
            PauseDecision::Probe | PauseDecision::Overdue => Ok(None),
            PauseDecision::Starting => self.wait_for_start(now).map(Some),
            PauseDecision::Paused(pause) => self.wait_out(pause, now).map(Some),
        }
    }

    /// What the last [`pause`](Self::pause) was for.
    pub(super) fn cause_of_pause(&self) -> &'static str {
        match self.standing {
            PauseDecision::Paused(_) => "pause",
            PauseDecision::Starting => "warmup",
            _ => "overload",
        }
    }

    fn wait_for_room(&mut self, now: Instant) -> Result<Option<Duration>, Error> {
        let gate = || self.plan.nodes.gate(self.node, &self.plan.limits, now);
        self.doubted_until
            .take_if(|_| gate().is_none_or(|gate| gate.allows_retry(now)));
        let Some(until) = self.doubted_until else {
            return Ok(None);
        };
        let wait = self
            .fit(PROBE_INTERVAL / 4, PROBE_INTERVAL / 2, now)
            .ok()
            .filter(|_| now < until);
        let message = "the node has not shown that it has room for a retry";
        wait.map(Some).ok_or_else(|| {
            Error::refusal(ErrorKind::Overloaded, self.call, "NoRoomToRetry", message)
        })
    }

    fn wait_for_start(&mut self, now: Instant) -> Result<Duration, Error> {
        self.until_next_look(Duration::ZERO, now)
            .map_err(|_| self.held("NodeStarting", "the node is still starting", PROBE_INTERVAL))
    }

    fn wait_out(&mut self, pause: Duration, now: Instant) -> Result<Duration, Error> {
        // The longer the pauses, the more callers they gather, and the wider those must be spread.
        let spread = self
            .plan
            .settings
            .retry
            .base_delay
            .max(self.paused_for.saturating_add(pause / 2));
        let wait = self
            .delay(Some(pause), spread, now)
            .map_err(|_| self.held("NodePaused", "the node has asked for a pause", pause))?;
        self.paused_for = self.paused_for.saturating_add(wait);
        Ok(wait)
    }

    fn held(&self, code: &'static str, message: &'static str, wait: Duration) -> Error {
        Error::refusal(ErrorKind::Paused, self.call, code, message).with_retry_after(wait)
    }

    /// Takes a success into account, and gives the report if the call had failed before.
    pub(super) fn succeed(&mut self) -> Option<Report> {
        // Only retries that fail add to a backend's trouble, so one that succeeds is free.
        self.refund();
        self.note_answered();
        let failure = self
            .last_failure
            .take()
            .filter(|_| self.account.attempts > 0)?;
        self.account.attempts = self.account.attempts.saturating_add(1);
        self.account.repeat = Some(Repeat::Safe);
        Some(self.account.report(failure, None))
    }

    /// Takes a failure into account, and decides on the next attempt, or on a stop.
    pub(super) fn fail(
        &mut self,
        failure: &Failure,
        below: Account,
        alternatives: Alternatives,
        now: Instant,
    ) -> Result<Retry, Stop> {
        let sent = self.account.add(failure, below);
        self.first_failed_at.get_or_insert(now);
        self.is_doomed &= sent == 0;
        if sent == 0 {
            self.refund();
        }
        (self.paid_by, self.is_retry) = (None, true);
        self.begin_by.take_if(|_| self.account.may_be_applied);
        if let Some(ban) = self.ban.filter(|_| sent == 0) {
            return Err(ban);
        }
        self.ban = None;
        if failure.is_refusal() {
            let expired = failure.code() == Failure::DEADLINE_EXPIRED;
            return Err(if expired {
                Stop::Deadline
            } else {
                Stop::Refused
            });
        }

        match alternatives.was_at_fallback {
            true => self.fallback_attempts += sent,
            false => self.first_group = Some((failure.clone(), alternatives, now)),
        }
        let is_doubted = self.plan.limits.learn && failure.category() == Category::Timeout;
        self.doubted_until =
            is_doubted.then(|| now + LONGEST_DOUBT.min(self.plan.limits.attempt()));
        self.leave_time_to_answer(now);
        let still_starting = self.tell_other_calls(failure, now);
        // Each group is reached once, and adds no load to the one that failed. So it is free.
        let falls_back = alternatives.fallback
            && (failure.is_backends_own() || self.plan.settings.retry.is_transient(failure))
            && !self.plan.settings.retry.forbids(failure)
            && self.latest_start().is_none_or(|deadline| now < deadline);
        if falls_back && !alternatives.elsewhere {
            return Ok(Retry::FallBack);
        }
        let retry = self
            .check_worth(failure, below, alternatives)
            .and_then(|()| match still_starting {
                Some(true) if !alternatives.elsewhere => {
                    let wait = self.until_next_look(failure.hint().unwrap_or_default(), now)?;
                    (self.account.attempts, self.is_retry) = (self.account.attempts - sent, false);
                    self.fallback_attempts -= if alternatives.was_at_fallback {
                        sent
                    } else {
                        0
                    };
                    Ok(Retry::After(wait))
                }
                Some(false) if self.waiting_since.is_some() => Err(Stop::Warmup),
                _ => self.pay_for_retry(failure, alternatives, now),
            });
        retry.or_else(|stop| falls_back.then_some(Retry::FallBack).ok_or(stop))
    }

    /// Decides on the first group's last failure again, as if no fallback had been tried since.
    pub(super) fn resume_first_group(&mut self, now: Instant) -> Result<Duration, Stop> {
        self.spent_before += std::mem::take(&mut self.fallback_attempts);
        self.doubted_until = None;
        let Some((mut failure, alternatives, failed_at)) = self.first_group.clone() else {
            return self.fit(Duration::ZERO, Duration::ZERO, now);
        };
        let alternatives = Alternatives {
            elsewhere: false,
            ..alternatives
        };
        self.check_worth(&failure, Account::EMPTY, alternatives)?;
        if let Some(hint) = failure.hint() {
            failure = failure.with_hint(hint.saturating_sub(now - failed_at));
        }
        // The node's pause holds a call back while it starts.
        if self.plan.settings.warmup_for(&failure).is_some() {
            self.account.attempts = self.account.attempts.saturating_sub(1);
            self.first_group = None;
            return self.fit(Duration::ZERO, Duration::ZERO, now);
        }
        match self.pay_for_retry(&failure, alternatives, now)? {
            Retry::After(delay) => Ok(delay),
            Retry::Elsewhere | Retry::FallBack => Ok(Duration::ZERO),
        }
    }

    fn check_worth(
        &self,
        failure: &Failure,
        below: Account,
        alternatives: Alternatives,
    ) -> Result<(), Stop> {
        let settings = &self.plan.settings.retry;
        if failure.is_exhausted() || below.gave_up {
            Err(Stop::Exhausted)
        } else if !settings.is_transient(failure) {
            Err(Stop::Permanent)
        } else if !self.may_repeat(failure) || alternatives.is_stranded {
            Err(Stop::UnsafeToRepeat)
        } else {
            Ok(())
        }
    }

    fn may_repeat(&self, failure: &Failure) -> bool {
        self.safety.next_attempt(self.account.may_be_applied) != RepeatScope::Nowhere
            || failure.proves_repeatable()
    }

    /// Ends retries a little before a deadline that is the caller's. A caller whose own timer fired
    /// first would never hear that they were made, and would multiply them.
    fn leave_time_to_answer(&mut self, now: Instant) {
        if std::mem::take(&mut self.has_callers_deadline)
            && let Some(deadline) = &mut self.deadline
        {
            *deadline -= ((*deadline - now) / 10).min(MAX_TIME_TO_ANSWER);
        }
    }

    fn pay_for_retry(
        &mut self,
        failure: &Failure,
        alternatives: Alternatives,
        now: Instant,
    ) -> Result<Retry, Stop> {
        let settings = &self.plan.settings.retry;
        let attempts = self.attempts_spent();
        if attempts >= settings.max_attempts {
            return Err(Stop::Attempts);
        }
        let retries_made = attempts.saturating_sub(1);
        let ceiling = backoff::ceiling(settings.base_delay, settings.max_delay, retries_made);
        let retry = match alternatives.elsewhere && self.latest_start().is_none_or(|at| now < at) {
            true => Retry::Elsewhere,
            false => Retry::After(self.delay(failure.hint(), ceiling, now)?),
        };
        // A refused connection was no load on the set, and a pace bounds the load by itself.
        let was_no_load =
            matches!(retry, Retry::Elsewhere) && failure.code() == Failure::CONNECTION_REFUSED;
        if !(was_no_load || alternatives.is_paced) {
            self.paid_by = Some(self.withdraw(now).ok_or(Stop::Budget)?);
        }
        Ok(retry)
    }

    fn withdraw(&self, now: Instant) -> Option<Arc<NodeRecord>> {
        let budget = self.plan.settings.retry.budget;
        Some(self.plan.nodes.list(self.payer, &budget, now))
            .filter(|payer| payer.bucket.withdraw(budget, now))
    }

    /// Passes on what a failure says about the whole node. If that is "starting", says whether the
    /// node is still worth waiting for.
    fn tell_other_calls(&mut self, failure: &Failure, now: Instant) -> Option<bool> {
        let plan = self.plan.clone();
        let settings = &plan.settings.retry;
        // A hint that comes with contention is about this request, not about the node.
        if settings.pause_on_throttle
            && failure.category() != Category::Contention
            && let Some(hint) = failure.hint()
        {
            let wait = hint.min(settings.max_hint);
            self.listed(now).with_pause(|pause| pause.extend(wait, now));
        }
        if let Some(hint) = failure
            .hint()
            .filter(|_| failure.is_throttle() && plan.is_routed())
        {
            self.listed(now)
                .with_pause(|pause| pause.avoid(hint.min(settings.max_hint), now));
        }
        if let Some(warmup) = plan.settings.warmup_for(failure) {
            return Some(
                self.listed(now)
                    .with_pause(|pause| pause.note_starting(warmup, now)),
            );
        }
        // A connection that fails or hangs does not show that the start is over.
        if !matches!(failure.category(), Category::Connection | Category::Timeout) {
            self.note_answered();
        }
        None
    }

    fn note_answered(&mut self) {
        if let Some(node) = self
            .record
            .as_ref()
            .filter(|_| self.standing != PauseDecision::Open)
        {
            node.with_pause(|pause| pause.note_started());
        }
    }

    fn listed(&mut self, now: Instant) -> &NodeRecord {
        let Plan {
            settings, nodes, ..
        } = &*self.plan;
        self.record
            .get_or_insert_with(|| nodes.list(self.node, &settings.retry.budget, now))
    }

    fn jitter(&self, ceiling: Duration) -> Duration {
        self.plan.nodes.draw(|rng| backoff::jitter(rng, ceiling))
    }

    /// The sleep between looks at a node that is starting. Its jitter spreads the callers out when
    /// the node is ready.
    fn until_next_look(&mut self, hint: Duration, now: Instant) -> Result<Duration, Stop> {
        if hint > self.plan.settings.retry.max_hint {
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
            Some(hint) if hint > self.plan.settings.retry.max_hint => Err(Stop::HintTooLong),
            Some(hint) => self.fit(hint, ceiling, now),
            None => Some(self.jitter(ceiling))
                .filter(|delay| {
                    self.latest_start()
                        .is_none_or(|deadline| *delay < deadline - now)
                })
                .ok_or(Stop::Deadline),
        }
    }

    /// `least` plus jitter. Where `least` fits before the deadline, the jitter is made to fit too.
    fn fit(&self, least: Duration, ceiling: Duration, now: Instant) -> Result<Duration, Stop> {
        let left = self
            .latest_start()
            .map_or(Duration::MAX, |deadline| deadline - now);
        if least >= left {
            return Err(Stop::Deadline);
        }
        Ok(least + self.jitter(ceiling.min((left - least) / 2)))
    }

    /// Gives back the budget for a retry that will not be sent.
    fn refund(&mut self) {
        if let Some(payer) = self.paid_by.take() {
            payer.bucket.deposit(1.0);
        }
    }

    pub(super) fn announce_retry(&self, failure: &Failure, delay: Duration) {
        if self.is_retry {
            let (attempt, failure) = (self.account.attempts, failure.clone());
            self.plan.events.emit(EventKind::Retrying {
                attempt,
                delay,
                failure,
                max_attempts: self.plan.settings.retry.max_attempts,
                base_delay: self.plan.settings.retry.base_delay,
                max_delay: self.plan.settings.retry.max_delay,
            });
        }
    }

    /// Ends the call in failure. `is_final` says that no layer further out could do better.
    pub(super) fn give_up(
        &mut self,
        failure: Failure,
        origin: Origin,
        stop: Stop,
        is_final: bool,
    ) -> (Account, Report) {
        self.refund();
        // Whatever stopped the retries here, one from further out could reach another endpoint.
        let is_tied =
            self.safety.is_tied_to_endpoint(self.account.may_be_applied) && !failure.is_rejection();
        self.account.gave_up = match stop {
            _ if self.plan.events.side() == Side::Server => false,
            _ if is_final || is_tied => true,
            Stop::Permanent => self.account.attempts - self.spent_before > 1,
            Stop::Exhausted | Stop::Refused | Stop::UnsafeToRepeat => true,
            _ => self.keeps_retries(self.account.may_be_applied),
        };
        let mut report = self.account.report(failure, Some(stop));
        report.origin = origin;
        let mut announced = report.clone();
        // No `Retrying` event has carried the real failure, so this one does.
        if let Some(real) = self.last_failure.take_if(|_| self.is_doomed) {
            announced.failure = real;
        }
        self.plan
            .events
            .emit(EventKind::Failed { report: announced });
        (self.account, report)
    }

    /// Where this layer never retries, one further out may, unless that could take the work elsewhere.
    fn keeps_retries(&self, may_be_applied: bool) -> bool {
        self.plan.settings.may_resend() || self.safety.is_tied_to_endpoint(may_be_applied)
    }

    /// Ends a call that was dropped.
    pub(super) fn abandon(&mut self, in_flight: bool) -> Account {
        if !in_flight {
            self.refund();
        }
        let may_be_applied = self.account.may_be_applied || in_flight;
        Account {
            attempts: self.account.attempts.saturating_add(in_flight.into()),
            may_be_applied,
            gave_up: self.keeps_retries(may_be_applied),
            ..self.account
        }
    }
}
