//! The account of one call's attempts, and the decision that follows each. It never sleeps or sends.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::backoff::{self, Sleeps};
use super::pauses::Pauses;
use super::safety::Safety;
use crate::context::{Offer, earliest};
use crate::event::{EventKind, Side};
use crate::learning::PROMPT;
use crate::node::{NodeId, NodeRecord};
use crate::outcome::{
    Account, CallId, Category, Error, ErrorKind, Failure, Origin, Repeat, RepeatScope, Report, Stop,
};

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
    pub(super) pauses: Pauses,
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
    /// The budget that has paid for the attempt in hand, and gets that back if it is never sent.
    paid_by: Option<Arc<NodeRecord>>,
    /// Waiting for a start is not a retry.
    is_retry: bool,
    /// The account has a hedge in it, which must not cost the call a retry.
    is_hedged: bool,
    /// The attempt in hand is sure to be refused, so it was not announced as a retry.
    pub(super) is_doomed: bool,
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
            pauses: Pauses::at(node),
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
            paid_by: None,
            is_retry: false,
            is_hedged: false,
            is_doomed: false,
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
            self.plan.settings.refusal_means_starting() && !self.pauses.is_start_overdue();
    }

    /// An earlier call may have done this work, so no failure of this one proves that nothing happened.
    pub(super) fn assume_applied(&mut self) {
        self.account.may_be_applied = true;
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
        self.pauses.start_afresh(self.payer);
    }

    /// The last moment at which an attempt may begin.
    fn latest_start(&self) -> Option<Instant> {
        earliest(self.deadline, self.begin_by)
    }

    fn sleeps(&self, now: Instant) -> Sleeps<'_> {
        Sleeps::new(&self.plan, self.latest_start(), now)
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
        let sleeps = Sleeps::new(&self.plan, self.latest_start(), now);
        self.pauses.next(sleeps, self.call)
    }

    /// Takes a success into account, and gives the report if the call had failed before.
    pub(super) fn succeed(&mut self) -> Option<Report> {
        // Only retries that fail add to a backend's trouble, so one that succeeds is free.
        self.refund();
        self.pauses.note_answered();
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
        self.leave_time_to_answer(now);
        let still_starting = self.pauses.note_failure(&self.plan, failure, now);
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
                    let sleeps = Sleeps::new(&self.plan, self.latest_start(), now);
                    let hint = failure.hint().unwrap_or_default();
                    let wait = self.pauses.until_next_look(hint, sleeps)?;
                    (self.account.attempts, self.is_retry) = (self.account.attempts - sent, false);
                    self.fallback_attempts -= if alternatives.was_at_fallback {
                        sent
                    } else {
                        0
                    };
                    Ok(Retry::After(wait))
                }
                Some(false) if self.pauses.has_waited_for_start() => Err(Stop::Warmup),
                _ => self.pay_for_retry(failure, alternatives, now),
            });
        retry.or_else(|stop| falls_back.then_some(Retry::FallBack).ok_or(stop))
    }

    /// Decides on the first group's last failure again, as if no fallback had been tried since.
    pub(super) fn resume_first_group(&mut self, now: Instant) -> Result<Duration, Stop> {
        self.spent_before += std::mem::take(&mut self.fallback_attempts);
        self.pauses.forget_timeout();
        let Some((mut failure, alternatives, failed_at)) = self.first_group.clone() else {
            return self.sleeps(now).fit(Duration::ZERO, Duration::ZERO);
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
            return self.sleeps(now).fit(Duration::ZERO, Duration::ZERO);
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
            false => Retry::After(self.sleeps(now).delay(failure.hint(), ceiling)?),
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
