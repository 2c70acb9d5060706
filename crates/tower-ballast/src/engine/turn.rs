//! An attempt's wait for its turn: at an endpoint, its breaker, its pause and its limits.

use std::future::poll_fn;
use std::task::{Poll, Waker, ready};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Role;
use super::route::Candidates;
use super::state::CallState;
use super::trail::sent_elsewhere;
use crate::admission::{Decision, WaitContext, Waiter};
use crate::context::{Priority, earliest};
use crate::event::EventKind;
use crate::limit::Urgency;
use crate::node::NodeId;
use crate::outcome::{Error, ErrorKind, RepeatScope};
use crate::policy::Spans;
use crate::protocol::Names;
use crate::status::Wait;
use crate::timeout::Timer;

/// How often a call that waits at one endpoint looks whether another could take it.
const LOOK_ELSEWHERE: Duration = Duration::from_millis(200);

pub(super) struct Turn<'a, R> {
    call: &'a mut CallState,
    /// The request's own names.
    names: Names<'a>,
    priority: Option<Priority>,
    waiter: Waiter,
    /// Where the status shows the call as waiting, and for what.
    shown: Option<((NodeId, &'static str), Option<Wait>)>,
    /// Whether the call has waited since it began these steps.
    has_queued: bool,
    /// Gives back whatever the inner service has reserved for the call.
    release: R,
}

/// Why the steps did not run to their end.
enum Interruption {
    /// The call may be better off elsewhere by now.
    StartOver,
    Refused(Error),
}

impl From<Error> for Interruption {
    fn from(refusal: Error) -> Self {
        Self::Refused(refusal)
    }
}

impl<'a, R: FnMut()> Turn<'a, R> {
    pub(super) fn new(
        call: &'a mut CallState,
        names: Names<'a>,
        priority: Option<Priority>,
        release: R,
    ) -> Self {
        Self {
            call,
            names,
            priority,
            waiter: Waiter::default(),
            shown: None,
            has_queued: false,
            release,
        }
    }

    /// Waits until the attempt may go, and leaves its endpoint and its slot in the call's state.
    pub(super) async fn wait(mut self) -> Result<(), Error> {
        loop {
            match self.take_steps().await {
                Ok(()) => return Ok(()),
                Err(Interruption::StartOver) => self.call.note_time_passed(),
                Err(Interruption::Refused(refusal)) => return Err(refusal),
            }
        }
    }

    /// Waits for the limits alone, as a server does before it admits a call.
    pub(super) async fn wait_for_limits(mut self) -> Result<(), Error> {
        match self.queue(Self::ask_limits).await {
            Err(Interruption::Refused(refusal)) => Err(refusal),
            Ok(()) | Err(Interruption::StartOver) => Ok(()),
        }
    }

    async fn take_steps(&mut self) -> Result<(), Interruption> {
        self.call.check_cost()?;
        self.call.attempt.permits.quota = None;
        self.call.attempt.permits.pace = None;
        // Every later step is about one endpoint.
        self.queue(Self::pick_endpoint).await?;
        // Before the limits, so that nobody queues for a backend that is down.
        self.queue(Self::ask_breaker).await?;
        self.wait_out_pause().await?;
        // Before the stated limits, because the calls that these two hold back may leave together.
        self.queue(Self::ask_learned_rate).await?;
        self.queue(Self::ask_account).await?;

        self.queue(Self::ask_quota).await?;
        self.queue(Self::ask_limits).await?;
        let has_queued = std::mem::take(&mut self.has_queued);

        // Turning back any later would lose the failed reply that a retry keeps.
        let breaker = self
            .call
            .waiting_breaker()
            .filter(|_| has_queued && !self.call.attempt.is_probe);
        if breaker.is_some_and(|chain| chain.holds_callers(self.names())) {
            self.call.attempt.permits.slot = None;
            return Err(Interruption::StartOver);
        }
        Ok(())
    }

    /// Repeats `ask` until it lets the call go on, sleeping as it says in between.
    async fn queue<T>(
        &mut self,
        ask: fn(&mut Self, Instant, &Waker) -> Result<Decision<T>, Error>,
    ) -> Result<T, Interruption> {
        let (mut timer, mut has_asked) = (Timer::default(), false);
        poll_fn(|cx| {
            let _span = self.call.telemetry.enter();
            loop {
                // Steps that let the call through at once share one reading of the clock.
                if std::mem::replace(&mut has_asked, true) {
                    self.call.note_time_passed();
                }
                let now = self.call.offer.now();
                self.follow_changes()?;
                let until = match ask(self, now, cx.waker())? {
                    Decision::Go(taken) => return Poll::Ready(Ok(taken)),
                    Decision::WaitUntil(until) => until,
                };
                self.begin_waiting()?;
                let until = self.look_elsewhere(now, until)?;
                self.show_waiting(self.waiter.cause(), now);
                ready!(timer.poll_until(until, cx));
            }
        })
        .await
    }

    /// A reload, or a change of endpoints, also holds for the calls that wait.
    fn follow_changes(&mut self) -> Result<(), Interruption> {
        let call = &mut *self.call;
        call.follow_reload(Some(self.names.operation));
        let has_waited = self.waiter.is_waiting() || call.last_failure().is_some();
        let route = call.route.as_mut().filter(|_| has_waited);
        match route.is_some_and(|route| route.drop_outdated_choice(&call.plan)) {
            true => Err(Interruption::StartOver),
            false => Ok(()),
        }
    }

    fn begin_waiting(&mut self) -> Result<(), Error> {
        let call = &mut *self.call;
        if call.role == Role::Hedge {
            let message = "a hedge never waits";
            return Err(Error::refusal(
                ErrorKind::Overloaded,
                call.link.call,
                "NoRoomToHedge",
                message,
            ));
        }
        self.has_queued = true;
        (self.release)();
        call.plan
            .nodes
            .watch
            .renew(Duration::ZERO, call.offer.now());
        // A slot that a server took before the key would be stale after this wait.
        call.attempt.permits.slot = None;
        call.trace_from_now(self.names);
        Ok(())
    }

    fn show_waiting(&mut self, cause: &'static str, now: Instant) {
        let place = (self.call.attempt_node(), cause);
        self.shown.take_if(|(shown, _)| *shown != place);
        if self.shown.is_none() {
            self.shown = Some((place, self.call.record_wait(cause, now)));
        }
    }

    /// Moves to another endpoint if one is free, and otherwise says when to look again.
    fn look_elsewhere(&mut self, now: Instant, until: Instant) -> Result<Instant, Interruption> {
        let Some(mut route) = self.call.route.take() else {
            return Ok(until);
        };
        let has_moved = route.move_if_free(self.call.candidates(now));
        self.call.route = Some(route);
        if has_moved {
            self.waiter.step_out();
            return Err(Interruption::StartOver);
        }
        Ok(until.min(now + LOOK_ELSEWHERE))
    }

    /// Chooses an endpoint that has not been tried, in the first group that has one free.
    fn pick_endpoint(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let call = &mut *self.call;
        let Some(route) = &call.route else {
            return Ok(Decision::Go(()));
        };
        let candidates = call.candidates(now);
        let choice = (route.choice.clone())
            .or_else(|| route.find_soon(candidates))
            .or_else(|| route.find(candidates, 0.., |_| true));
        if let (None, Some(node)) = (&choice, &route.only_node) {
            return Err(sent_elsewhere(call.link.call, node));
        }
        let (Some(choice), Some(route)) = (choice, &mut call.route) else {
            let ask = call.wait_context(self.priority, now, waker);
            return self
                .waiter
                .poll_no_endpoint(ask, &call.plan.nodes.unaddressed);
        };
        let (group, node) = (choice.group, choice.node);
        route.choice = Some(choice);
        if group > route.furthest {
            route.furthest = group;
            call.plan.events.emit(EventKind::FellBack { group });
            call.record_fallback();
        }
        call.decider().pauses.move_to(node);
        self.waiter.step_out();
        Ok(Decision::Go(()))
    }

    /// Waits while a waiting breaker is open. It takes no permit yet.
    fn ask_breaker(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let call = &*self.call;
        let turn = match call.waiting_breaker() {
            None => Decision::Go(false),
            Some(chain) => {
                let is_last = call.decider.as_ref().is_some_and(|it| it.is_last_retry());
                let may_retry = call.safety.scope != RepeatScope::Nowhere && !is_last;
                let (ask, names) = (
                    call.wait_context(self.priority, now, waker),
                    names_at(call, self.names),
                );
                let answer_by = call.route.as_ref().and_then(|route| route.answer_by);
                let ask = WaitContext {
                    deadline: earliest(ask.deadline, answer_by),
                    ..ask
                };
                self.waiter.poll_breaker(ask, chain, names, may_retry)?
            }
        };
        self.call.attempt.is_probe = matches!(turn, Decision::Go(true));
        Ok(turn.map(drop))
    }

    /// Waits while the node has asked for a pause, or is still starting.
    async fn wait_out_pause(&mut self) -> Result<(), Interruption> {
        let call = &*self.call;
        let is_untroubled = call.decider.is_none()
            && call.role != Role::Hedge
            && !call.plan.nodes.may_have_record(call.node);
        if is_untroubled || call.role == Role::Limit {
            return Ok(());
        }
        let (now, mut offer) = (self.call.offer.now(), self.call.offer);
        let wait = {
            let _span = self.call.telemetry.enter();
            self.call.decider().pause(now)?
        };
        self.call.decider().describe_attempt(&mut offer);
        self.call.offer = offer;
        let Some(wait) = wait else {
            return Ok(());
        };
        self.begin_waiting()?;
        let cause = self.call.decider().pauses.cause();
        self.show_waiting(cause, now);
        if let Some(route) = &mut self.call.route {
            route.start_over();
        }
        sleep(wait).await;
        Err(Interruption::StartOver)
    }

    /// Waits while the replies to this account say that its quota is nearly spent.
    fn ask_account(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let (call, plan) = (&*self.call, &*self.call.plan);
        let demand = call
            .demand
            .at_group(call.route.as_ref().map_or(0, |it| it.group()));
        let Some(account) = demand.account.filter(|_| plan.limits.paces()) else {
            return Ok(Decision::Go(()));
        };
        let account = plan.nodes.quotas.account(call.attempt_node(), account, now);
        account.name_once(names_at(call, self.names).public_node());
        let (ask, cost) = (
            call.wait_context(self.priority, now, waker),
            demand.cost.unwrap_or_default(),
        );
        let permit = self.waiter.poll_pace(ask, &account, cost, call.has_sent);
        Ok(permit.map(|permit| self.call.attempt.permits.pace = Some(Box::new(permit))))
    }

    /// Takes a slot, a request and the call's tokens together from a stated quota.
    fn ask_quota(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let (call, plan) = (&*self.call, &*self.call.plan);
        let Some(stated) = plan.limits.quota else {
            return Ok(Decision::Go(()));
        };
        let id = plan.nodes.gate_id(call.attempt_node(), &plan.limits);
        let node = names_at(call, self.names).public_node();
        let limiter = plan
            .nodes
            .quotas
            .limiter(id, node, stated, &plan.limits, &plan.events, now);
        if let Some(account) = call.demand.account {
            limiter.note_account(account, now);
        }
        let (ask, cost) = (
            call.wait_context(self.priority, now, waker),
            call.demand.cost.unwrap_or_default(),
        );
        let permit = self.waiter.poll_limiter(ask, &limiter, stated, cost)?;
        Ok(permit.map(|permit| self.call.attempt.permits.quota = Some(Box::new(permit))))
    }

    /// Waits for the rate that throttles of calls like this one have taught.
    fn ask_learned_rate(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let call = &*self.call;
        let (plan, ask) = (&call.plan, call.wait_context(self.priority, now, waker));
        let gate = plan
            .limits
            .learn
            .then(|| plan.nodes.gate(call.attempt_node(), &plan.limits, now));
        let Some(gate) = gate.flatten() else {
            self.waiter.step_out();
            return Ok(Decision::Go(()));
        };
        let urgency = match call.offer.attempt {
            _ if call.offer.is_late => Urgency::Late,
            1 => Urgency::New,
            _ => Urgency::Prompt,
        };
        self.waiter
            .poll_rate(ask, &gate, names_at(call, self.names), urgency)
    }

    /// Takes a concurrency slot and a turn of the rate limit together.
    fn ask_limits(&mut self, now: Instant, waker: &Waker) -> Result<Decision<()>, Error> {
        let call = &*self.call;
        let (plan, ask) = (&call.plan, call.wait_context(self.priority, now, waker));
        let has_slot = call.attempt.permits.slot.is_some();
        let gate = (!has_slot).then(|| plan.nodes.gate(call.attempt_node(), &plan.limits, now));
        let slot = match gate.flatten() {
            None => None,
            Some(gate) => match self
                .waiter
                .poll_gate(ask, &gate, names_at(call, self.names))?
            {
                Decision::Go(slot) => Some(slot),
                Decision::WaitUntil(until) => return Ok(Decision::WaitUntil(until)),
            },
        };
        self.waiter.end(ask);
        if slot.is_some() {
            self.call.attempt.permits.slot = slot;
        }
        Ok(Decision::Go(()))
    }

    fn names(&self) -> Names<'_> {
        names_at(self.call, self.names)
    }
}

/// The names of the attempt in hand: those of its endpoint, or else the request's `own`.
fn names_at<'a>(call: &'a CallState, own: Names<'a>) -> Names<'a> {
    let names = call.route.as_ref().map_or(own, |route| route.names());
    names.with_traits(call.traits.as_ref())
}

impl CallState {
    /// Where the attempt in hand goes.
    pub(super) fn attempt_node(&self) -> NodeId {
        self.decider
            .as_ref()
            .map_or(self.node, |decider| decider.pauses.node())
    }

    pub(super) fn candidates(&self, now: Instant) -> Candidates<'_> {
        Candidates {
            plan: &self.plan,
            demand: self.demand,
            breakers: self.breakers(),
            traits: self.traits.as_ref(),
            now,
        }
    }

    fn wait_context<'a>(
        &'a self,
        priority: Option<Priority>,
        now: Instant,
        waker: &'a Waker,
    ) -> WaitContext<'a> {
        WaitContext {
            limits: &self.plan.limits,
            events: &self.plan.events,
            call: self.link.call,
            priority,
            deadline: self.latest_start(),
            now,
            waker,
        }
    }

    /// With `spans = "auto"`, a call that fails or waits is traced from then on.
    pub(super) fn trace_from_now(&mut self, names: Names<'_>) {
        let is_auto = self.plan.settings.telemetry.spans == Spans::Auto && self.role != Role::Limit;
        if is_auto && !std::mem::replace(&mut self.is_traced, true) {
            let names = names.or_stage(self.plan.settings.stage.as_deref());
            self.telemetry.trace_from_now(&self.plan.events, names);
        }
    }
}
