//! One call's waiting, for a breaker or a limit: for how long, and the refusal when it is in vain.

use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use tokio::time::Instant;

use crate::breaker::{Chain, LONGEST_PROBE_GAP};
use crate::context::{Context, Priority, earliest};
use crate::event::EventKind;
use crate::learning::PROMPT;
use crate::limit::{Gate, Limits, Slot, Urgency};
use crate::outcome::{CallId, Error, ErrorKind};
use crate::protocol::Names;
use crate::queue::{Place, Queue, QueueRequest, Turn};
use crate::quota::{Cost, Limiter, PacePermit, PacedAccount, QuotaPermit, Stated};
use crate::telemetry::{Counted, Events};

/// What a refused caller is told to wait, and how often an overdue one looks whether trouble has begun.
const SOON: Duration = Duration::from_secs(1);

/// What a step before an attempt decides, unless it refuses the call.
pub(crate) enum Decision<T> {
    Go(T),
    /// Ask again at a wake-up, or else at this time.
    WaitUntil(Instant),
}

impl<T> Decision<T> {
    pub(crate) fn map<U>(self, change: impl FnOnce(T) -> U) -> Decision<U> {
        match self {
            Self::Go(taken) => Decision::Go(change(taken)),
            Self::WaitUntil(at) => Decision::WaitUntil(at),
        }
    }
}

/// What the queues need to know of the call that waits.
#[derive(Clone, Copy)]
pub(crate) struct WaitContext<'a> {
    pub(crate) limits: &'a Limits,
    pub(crate) events: &'a Events,
    pub(crate) call: CallId,
    /// What the request itself asks for.
    pub(crate) priority: Option<Priority>,
    pub(crate) deadline: Option<Instant>,
    pub(crate) now: Instant,
    pub(crate) waker: &'a Waker,
}

#[derive(Default)]
pub(crate) struct Waiter {
    place: Option<Place>,
    /// When the wait began, and for what.
    waiting: Option<(Instant, &'static str, Option<Counted>)>,
    /// What it has last been told to wait for.
    cause: &'static str,
}

impl Waiter {
    /// Waits for a waiting breaker, and says whether the call is its probe.
    pub(crate) fn poll_breaker(
        &mut self,
        ask: WaitContext<'_>,
        chain: &Chain,
        names: Names<'_>,
        may_retry: bool,
    ) -> Result<Decision<bool>, Error> {
        // A probe is likely to fail, which only a call that may retry can get over.
        let (queue_request, was_elsewhere) = (ask.queue_request(may_retry), self.place.is_none());
        let times = (self.since(ask.now), ask.now);
        let (turn, is_open) = chain.poll_turn(names, &mut self.place, queue_request, times);
        // A call that comes from another node's queue keeps the time that it has waited there.
        if was_elsewhere && matches!(turn, Turn::Go(false)) {
            return Ok(Decision::Go(false));
        }
        self.answer(ask, turn, "breaker", is_open, || {
            chain.still_open(names, ask.call)
        })
    }

    /// Waits for a learned rate. `urgency` is how the call stood when it came.
    pub(crate) fn poll_rate(
        &mut self,
        mut ask: WaitContext<'_>,
        gate: &Gate,
        names: Names<'_>,
        urgency: Urgency,
    ) -> Result<Decision<()>, Error> {
        gate.name_once(names, ask.limits, ask.events);
        let since = self.since(ask.now);
        // The newest call goes first, so one with no deadline could wait for ever.
        ask.deadline = ask.deadline.or(since.checked_add(ask.limits.total()));
        let allowed = earliest(ask.deadline.map(|at| at - since), ask.limits.max_wait);
        let overdue_at = since + allowed.unwrap_or_default() * 2 / 5;
        let was_elsewhere = self.place.is_none();
        let urgency = match urgency {
            _ if was_elsewhere => urgency,
            _ if ask.now >= overdue_at => Urgency::Overdue,
            Urgency::New | Urgency::Prompt if ask.now - since < PROMPT => Urgency::Prompt,
            _ => Urgency::Late,
        };
        let queue_request = ask.queue_request(false);
        let turn = match gate.poll_rate(
            names.traits(),
            urgency,
            &mut self.place,
            queue_request,
            (since, ask.now),
        ) {
            Turn::Go(()) if was_elsewhere => return Ok(Decision::Go(())),
            Turn::Wait(until) if ask.now < overdue_at => {
                Turn::Wait(earliest(until, Some(overdue_at)))
            }
            Turn::Wait(until) => Turn::Wait(earliest(until, Some(ask.now + SOON))),
            turn => turn,
        };
        self.answer(ask, turn, "rate", false, || {
            ask.refuse("RateLimit", "the rate limit had no room in time")
        })
    }

    pub(crate) fn poll_gate(
        &mut self,
        ask: WaitContext<'_>,
        gate: &Arc<Gate>,
        names: Names<'_>,
    ) -> Result<Decision<Box<Slot>>, Error> {
        gate.name_once(names, ask.limits, ask.events);
        let turn = gate.poll_turn(
            ask.limits,
            names,
            &mut self.place,
            ask.queue_request(false),
            ask.now,
        );
        let is_waiting = !matches!(turn, Turn::Go(_));
        let (cause, code, message) = match is_waiting && gate.is_full(names.traits()) {
            true => (
                "concurrency",
                "ConcurrencyLimit",
                "the concurrency limit had no room in time",
            ),
            false => ("rate", "RateLimit", "the rate limit had no room in time"),
        };
        let answer = self.answer(ask, turn, cause, is_waiting && gate.is_overloaded(), || {
            ask.refuse(code, message)
        });
        answer.map(|answer| answer.map(Box::new))
    }

    /// Waits while an account's replies say that its quota is nearly spent. That is only advice, so a
    /// call which cannot wait is sent and not refused.
    pub(crate) fn poll_pace(
        &mut self,
        ask: WaitContext<'_>,
        account: &Arc<PacedAccount>,
        cost: Cost,
        is_retry: bool,
    ) -> Decision<PacePermit> {
        let (since, longest) = (self.since(ask.now), ask.now + ask.limits.max_hint());
        // The answer needs time too. But a retry that went early would only be throttled again.
        let halfway = (ask.deadline.filter(|_| !is_retry)).map(|at| since + (at - since) / 2);
        let latest = halfway
            .or(ask.deadline)
            .map_or(longest, |at| at.min(longest));
        let turn = account.poll_turn(
            cost,
            latest,
            &mut self.place,
            ask.queue_request(false),
            ask.now,
        );
        let turn = match turn {
            Turn::Wait(_) if halfway.is_some_and(|at| at <= ask.now) => {
                Turn::Go(account.let_go(cost, ask.now))
            }
            Turn::Wait(until) => Turn::Wait(earliest(until, halfway)),
            turn => turn,
        };
        let in_vain = || ask.refuse("RateLimit", "the account's quota had no room in time");
        let answer = self.answer(ask, turn, "quota", false, in_vain);
        answer.unwrap_or_else(|_| Decision::Go(account.let_go(cost, ask.now)))
    }

    /// Waits for a stated quota.
    pub(crate) fn poll_limiter(
        &mut self,
        ask: WaitContext<'_>,
        limiter: &Arc<Limiter>,
        stated: Stated,
        cost: Cost,
    ) -> Result<Decision<QuotaPermit>, Error> {
        let turn = limiter.poll_turn(
            stated,
            cost,
            &mut self.place,
            ask.queue_request(false),
            ask.now,
        );
        let cause = limiter.cause();
        self.answer(ask, turn, cause, false, || match cause {
            "concurrency" => ask.refuse(
                "ConcurrencyLimit",
                "the concurrency limit had no room in time",
            ),
            "tokens" => ask.refuse("RateLimit", "the token limit had no room in time"),
            _ => ask.refuse("RateLimit", "the rate limit had no room in time"),
        })
    }

    /// Waits for a set to have an endpoint. The caller looks again by itself.
    pub(crate) fn poll_no_endpoint(
        &mut self,
        ask: WaitContext<'_>,
        queue: &Arc<Queue>,
    ) -> Result<Decision<()>, Error> {
        let turn = queue.poll_turn(&mut self.place, ask.queue_request(false), || Err(None));
        self.answer(ask, turn, "endpoint", true, || {
            ask.refuse("NoEndpoint", "the service has no endpoint")
        })
    }

    pub(crate) fn cause(&self) -> &'static str {
        self.cause
    }

    fn since(&self, now: Instant) -> Instant {
        self.waiting.as_ref().map_or(now, |(since, ..)| *since)
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Leaves the queue for another node's. The time waited still counts.
    pub(crate) fn step_out(&mut self) {
        self.place = None;
    }

    fn answer<T>(
        &mut self,
        ask: WaitContext<'_>,
        turn: Turn<T>,
        cause: &'static str,
        is_trouble: bool,
        in_vain: impl FnOnce() -> Error,
    ) -> Result<Decision<T>, Error> {
        let ending = match turn {
            Turn::Go(taken) => Ok(Decision::Go(taken)),
            Turn::Full => Err(ask.refuse("QueueFull", "too many calls are waiting already")),
            Turn::Wait(until) => {
                self.cause = cause;
                let count = || {
                    ask.events
                        .with_meters(|meters| meters.count_as_waiting(cause))
                };
                let (since, ..) = self
                    .waiting
                    .get_or_insert_with(|| (ask.now, cause, count()));
                match ask.next_look(*since, is_trouble) {
                    Some(look) => {
                        return Ok(Decision::WaitUntil(
                            until.map_or(look, |until| until.min(look)),
                        ));
                    }
                    None => Err(in_vain()),
                }
            }
        };
        self.end(ask);
        ending
    }

    pub(crate) fn end(&mut self, ask: WaitContext<'_>) {
        self.place = None;
        if let Some((since, cause, _)) = self.waiting.take() {
            ask.events.emit(EventKind::Waited {
                cause,
                time: ask.now - since,
            });
        }
    }
}

impl<'a> WaitContext<'a> {
    fn queue_request(&self, is_preferred: bool) -> QueueRequest<'a> {
        let priority = Context::current()
            .priority()
            .or(self.priority)
            .unwrap_or(self.limits.priority());
        QueueRequest {
            rank: (priority, is_preferred),
            max_waiting: self.limits.max_waiting,
            waker: self.waker,
        }
    }

    /// When a call that has waited `since` must next ask whether to give up. `None` is now.
    fn next_look(&self, since: Instant, is_trouble: bool) -> Option<Instant> {
        let attempt = self.limits.attempt();
        // An attempt that is sent with no time left would only be wasted, and its outcome unknown.
        let in_time = self.deadline.map(|at| at - attempt.min((at - since) / 4));
        // Long enough for the answer to a probe that was sent after the call came.
        let patience =
            since.checked_add(self.limits.max_wait.unwrap_or(attempt + LONGEST_PROBE_GAP));
        let is_binding = is_trouble || self.limits.max_wait.is_some();
        let look = match patience {
            Some(end) if is_binding || end > self.now => end,
            _ => self.now + SOON,
        };
        earliest(in_time, Some(look)).filter(|at| *at > self.now)
    }

    fn refuse(&self, code: &'static str, message: &'static str) -> Error {
        Error::refusal(ErrorKind::Overloaded, self.call, code, message).with_retry_after(SOON)
    }
}
