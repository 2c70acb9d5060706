//! The steps before one attempt. Each lets it go on, makes it wait, or refuses it.
//!
//! A wait ends by the call's deadline, and spends no attempt and no budget.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep_until};
use tower::Service;

use super::state::CallState;
use super::turn::Turn;
use super::{Role, RunningCall};
use crate::breaker::BreakerPermit;
use crate::context::{Context, Offer, earliest};
use crate::event::EventKind;
use crate::governance::{Governed, OuterChecks, Position};
use crate::idempotency::check_may_begin;
use crate::outcome::{BoxError, Error, ErrorKind};
use crate::protocol::{Names, Protocol, Stamp, traits_of};
use crate::support::release_readiness;
use crate::telemetry::AttemptTelemetry;
use crate::timeout::{TimeLimit, Timer};

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Gives `Ok` when the request must be sent.
    pub(super) async fn admit_attempt(&mut self, request: &mut Req) -> Result<(), Error> {
        if self.state.failover.is_some() {
            self.state.pass_cascade(self.protocol.names(request))?;
        }
        loop {
            if self.state.plan.nodes.watch.is_on() {
                self.find_traits(request);
            }
            let must_queue = self.state.may_have_to_queue();
            let may_wait = must_queue || !self.is_ready;
            if must_queue {
                Box::pin(self.wait_for_turn(request)).await?;
            }
            if !self.is_ready {
                Box::pin(self.wait_until_ready()).await?;
            }
            self.address(request)?;
            if self.state.trail.is_some() {
                let node = self.protocol.names(request).node.to_owned();
                Box::pin(self.state.note_destination(node)).await?;
            }
            self.number(request);
            if self.state.plan.settings.inject.is_some() {
                Box::pin(self.state.inject_latency()).await;
            }
            // After every wait, so that consent which was withdrawn meanwhile stops the attempt.
            self.follow_reload(request);
            if may_wait && let Some(checks) = OuterChecks::current() {
                Box::pin(self.repeat_checks(checks, request)).await?;
            }
            if self.state.plan.governance.is_some() {
                Box::pin(self.govern_attempt(request)).await?;
            }
            self.state.check_may_send()?;
            // Last, so that a probe's slot is never held in a queue.
            match self.state.take_permits(self.protocol.names(request)) {
                Ok(()) if self.state.plan.settings.inject.is_none() => return Ok(()),
                Ok(()) => return self.state.inject_failure(),
                Err(refusal) => self.turn_back(request, refusal)?,
            }
        }
    }

    /// Works out what kind of call this is, once. A server's callers could choose their own traits, so
    /// its limits hold for all of them alike.
    #[cold]
    pub(super) fn find_traits(&mut self, request: &Req) {
        if self.state.traits.is_some() || self.state.is_server() {
            return;
        }
        self.state.traits = Some(traits_of(&self.protocol, request));
    }

    /// While a call queues, it holds nothing of the inner service's.
    async fn wait_for_turn(&mut self, request: &mut Req) -> Result<(), Error> {
        let (service, is_ready) = (&mut self.service, &mut self.is_ready);
        let release = || {
            if std::mem::take(is_ready) {
                release_readiness(service);
            }
        };
        let transport = self.state.transport().cloned();
        let names = self.protocol.names(request).on(transport.as_ref());
        let priority = self.protocol.priority(request);
        Turn::new(&mut self.state, names, priority, release)
            .wait()
            .await?;
        // Also asked here, while the caller can still be given the last attempt's reply.
        self.state.check_may_send()
    }

    async fn wait_until_ready(&mut self) -> Result<(), Error> {
        // That reply may hold the very connection that the service is waiting for.
        self.earlier.take_if(|earlier| earlier.is_ok());
        let (call, deadline) = (self.state.link.call, self.state.latest_start());
        let mut timer = Timer::default();
        let readiness = poll_fn(|cx| timer.poll_ready(&mut self.service, call, deadline, cx)).await;
        self.state.note_time_passed();
        self.is_ready = readiness.is_ok();
        readiness
    }

    /// Points the request at the endpoint that was picked, if one was.
    #[inline]
    fn address(&self, request: &mut Req) -> Result<(), Error> {
        let Some(member) = self.state.route.as_ref().and_then(|route| route.member()) else {
            return Ok(());
        };
        self.protocol
            .stamp(request, Stamp::Endpoint(&member.endpoint));
        if self.protocol.names(request).node == member.endpoint.node() {
            return Ok(());
        }
        let message = "the service has endpoints, and this call cannot be addressed to one";
        Err(Error::refusal(
            ErrorKind::Setup,
            self.state.link.call,
            "NotAddressable",
            message,
        ))
    }

    /// Opens the attempt's span, and writes its number into the request.
    #[inline]
    fn number(&mut self, request: &mut Req) {
        let state = &mut *self.state;
        if state.role == Role::Limit {
            return;
        }
        let (number, _span) = (state.offer.attempt, state.telemetry.enter());
        let names = || self.protocol.names(request).on(state.transport());
        state.attempt.telemetry =
            AttemptTelemetry::begin(&state.plan.events, number, state.is_traced, names);
        self.protocol.stamp(request, Stamp::Attempt(number));
    }

    /// Asks again what a `GovernanceLayer` further out asked before this attempt's wait.
    async fn repeat_checks(
        &mut self,
        checks: Arc<OuterChecks>,
        request: &mut Req,
    ) -> Result<(), Error> {
        let state = &mut self.state;
        let context = Context::current().until(state.latest_start());
        let attempt = (state.offer, state.role != Role::Limit);
        let verdict = checks
            .repeat(attempt, &self.protocol, request, context)
            .await;
        state.note_time_passed();
        verdict
    }

    async fn govern_attempt(&mut self, request: &mut Req) -> Result<(), Error> {
        let state = &mut *self.state;
        let Some(rules) = &state.plan.governance else {
            return Ok(());
        };
        let mut context = state.context().until(state.latest_start());
        let position = match std::mem::take(&mut state.is_just_admitted) {
            true => Position::AttemptOnAdmission,
            false => Position::Attempt,
        };
        let governed = Governed::open(
            rules,
            position,
            state.offer,
            &self.protocol,
            request,
            &mut context,
        );
        let governed = state.attempt.governed.insert(Box::new(governed));
        let verdict = poll_fn(|cx| {
            let _span = state.attempt.telemetry.enter();
            context.enter(|| governed.poll_check(cx))
        })
        .await;
        state.note_time_passed();
        self.follow_reload(request);
        verdict
    }

    /// Sends an attempt that a waiting breaker has refused back to that breaker's queue. Any other
    /// refusal stands.
    #[cold]
    fn turn_back(&mut self, request: &mut Req, refusal: Error) -> Result<(), Error> {
        let (state, names) = (&mut *self.state, self.protocol.names(request));
        let breaker = state
            .waiting_breaker()
            .filter(|_| state.role != Role::Hedge);
        if !breaker.is_some_and(|chain| chain.is_worth_waiting_for(names, Instant::now())) {
            return Err(refusal);
        }
        let mut attempt = std::mem::take(&mut state.attempt);
        attempt
            .telemetry
            .fail(&state.plan.events, refusal.failure(), false);
        if let Some(governed) = &mut attempt.governed {
            governed.close(Some(refusal.failure()), Some(&refusal));
        }
        state.attempt.must_queue = true;
        if let Some(route) = state
            .route
            .as_mut()
            .filter(|route| route.member().is_some())
        {
            // The request was changed for its endpoint, and may now go to another.
            route.correct_names(names);
            let restored = self
                .saved
                .as_ref()
                .and_then(|saved| self.protocol.restore(saved));
            *request = restored.ok_or(refusal)?;
        }
        Ok(())
    }
}

impl CallState {
    /// Whether anything stands before the attempt that might hold it back.
    #[inline]
    fn may_have_to_queue(&self) -> bool {
        let plan = &self.plan;
        self.attempt.must_queue
            || self.route.is_some()
            || self.demand.account.is_some()
            || plan.limits.quota.is_some()
            // A check must not be recorded for an attempt that then goes back to wait.
            || plan.governance.is_some()
            || plan.nodes.may_have_gate(self.node, &plan.limits)
    }

    /// The context for governance and for keyed work, which carries the call's admission.
    pub(super) fn context(&self) -> Context {
        let admitted = self.admission.as_ref().map(|it| it.context.clone());
        admitted
            .unwrap_or_else(Context::current)
            .until(self.deadline)
    }

    /// The one check before any attempt: the deadline, the claim on the key, and the policy in force.
    #[inline]
    fn check_may_send(&mut self) -> Result<(), Error> {
        check_may_begin(&mut self.offer, self.deadline)?;
        self.decider
            .as_mut()
            .map_or(Ok(()), |decider| decider.confirm_retry())
    }

    /// Takes the permits of all the breakers. The attempt's own time limit starts here.
    #[inline(always)]
    fn take_permits(&mut self, names: Names<'_>) -> Result<(), Error> {
        let now = self.offer.now();
        if self.role.has_timeouts() {
            self.attempt.limit = Some(TimeLimit::within(self.deadline, self.plan.attempt(), now));
        }
        if self.role != Role::Retry {
            let mut offer = self.attempt_offer();
            offer.is_probe = self.attempt.is_probe;
            let names = names.on(self.transport()).with_traits(self.traits.as_ref());
            let permit = BreakerPermit::acquire(self.breakers(), names, &mut offer, self.deadline)?;
            self.attempt.permits.breaker = permit;
            self.attempt.permits.note_sent(now);
            if let Some(member) = self.route.as_ref().and_then(|route| route.member()) {
                self.attempt.permits.load = Some(Box::new(member.load.begin(now)));
            }
            self.attempt.sent = Some(now);
        }
        self.timeline.sent = Some(now);
        Ok(())
    }

    /// What the attempt in hand tells our layers further in.
    #[inline(always)]
    pub(super) fn attempt_offer(&self) -> Offer {
        let mut offer = self.offer;
        if self.attempt.limit.is_some_and(|limit| limit.is_own()) {
            offer.limit = self.plan.attempt();
        }
        offer
    }

    async fn inject_latency(&mut self) {
        let latency = self
            .plan
            .settings
            .inject
            .as_ref()
            .map(|inject| inject.latency);
        if let Some(latency) = latency.filter(|latency| !latency.is_zero()) {
            let until =
                self.offer.now() + latency.min(self.plan.attempt().unwrap_or(Duration::MAX));
            sleep_until(self.deadline.map_or(until, |deadline| deadline.min(until))).await;
            self.note_time_passed();
        }
    }

    #[cold]
    fn inject_failure(&mut self) -> Result<(), Error> {
        let plan = &self.plan;
        let Some(inject) = &plan.settings.inject else {
            return Ok(());
        };
        let in_attempt = plan
            .attempt()
            .map(|limit| limit.saturating_sub(inject.latency));
        let in_call = self.deadline.map(|deadline| deadline - self.offer.now());
        let is_late = earliest(in_attempt, in_call) == Some(Duration::ZERO);
        let Some(error) = inject.draw(is_late, &plan.nodes, self.link.call) else {
            return Ok(());
        };
        let _span = self.attempt.telemetry.enter();
        plan.events.emit(EventKind::Injected {});
        Err(error)
    }
}
