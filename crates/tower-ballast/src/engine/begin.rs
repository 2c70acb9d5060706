//! The steps of a call before its first attempt, and the record of its end that pairs with them.

use std::future::poll_fn;
use std::sync::Arc;

use tower::Service;

use super::route::Route;
use super::safety::Safety;
use super::state::{CallState, Progress};
use super::turn::Turn;
use super::{Role, RunningCall};
use crate::context::{self, Context};
use crate::event::Side;
use crate::governance::{Denial, GovernancePlan, Governed, Position};
use crate::idempotency::Owner;
use crate::outcome::{BoxError, Error, Repeat, RepeatScope};
use crate::protocol::{Protocol, judge};
use crate::support::Internal;
use crate::timeout::TimeLimit;

/// Governance's admission of a call, with the context that carries it to the attempts.
pub(super) struct Admission {
    governed: Governed,
    pub(super) context: Context,
}

impl CallState {
    pub(super) fn is_server(&self) -> bool {
        self.plan.events.side() == Side::Server
    }

    /// Ends a call that was refused before it came to its attempts.
    #[cold]
    pub(super) fn turn_away(&mut self, mut refusal: Error) -> Error {
        self.record_refusal(&mut refusal);
        self.telemetry.end(Some(refusal.failure()));
        self.link
            .finish::<()>(Err(refusal))
            .expect_err("an error stays one")
    }
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Takes up the settings now in force for the request's operation.
    #[inline(always)]
    pub(super) fn follow_reload(&mut self, request: &Req) {
        if self.state.plan.is_outdated() {
            self.take_up_reload(request);
        }
    }

    #[cold]
    fn take_up_reload(&mut self, request: &Req) {
        let operation = self.protocol.names(request).operation;
        self.state.follow_reload(Some(operation));
    }

    /// A stack sets a deadline of its own. Anything else keeps to the ambient one.
    #[inline]
    pub(super) fn fix_deadline(&mut self, request: &Req, has_key: bool) -> Result<(), Error> {
        self.follow_reload(request);
        let state = &mut *self.state;
        state.note_time_passed();
        let now = state.offer.now();
        state.telemetry.started = Some(now);
        state.timeline.started.get_or_insert(now);
        if state.role != Role::Stack {
            state.deadline = context::deadline();
            return Ok(());
        }
        let asked = self.protocol.time_left(request);
        let total = TimeLimit::start(state.plan.total(), asked, &mut state.offer);
        state.deadline = total.deadline;
        if state.plan.idle().is_some() || has_key {
            state.total = Some(Box::new(total));
        }
        match total.is_over() {
            true => Err(state.turn_away(Error::expired(state.link.call))),
            false => Ok(()),
        }
    }

    /// A server sheds a request before it claims the key, so that shedding costs no write.
    #[inline]
    pub(super) fn needs_admission(&self, request: &Req, has_key: bool) -> bool {
        let state = &self.state;
        state.role == Role::Stack
            && (state.plan.governance.is_some()
                || (has_key && state.is_server())
                || self.protocol.is_ambiguous(request, Internal))
    }

    /// Waits for a server's limits, and then for governance.
    pub(super) async fn admit_call(&mut self, request: &mut Req) -> Result<(), Error> {
        let mut admitted = Ok(());
        if self.state.is_server() {
            let (names, priority) = (
                self.protocol.names(request),
                self.protocol.priority(request),
            );
            // The server's service stays ready, as it does while a request is read.
            let turn = Turn::new(&mut self.state, names, priority, || ());
            admitted = turn.wait_for_limits().await;
        }
        if admitted.is_ok() {
            admitted = self.govern_call(request).await;
        }
        self.state.note_time_passed();
        self.state.is_just_admitted = self.state.admission.is_some();
        admitted.map_err(|refusal| self.state.turn_away(refusal))
    }

    fn deny_ambiguous_path(
        &self,
        request: &Req,
    ) -> impl Future<Output = Error> + use<S, F, P, Req, Res, Saved> {
        let (state, protocol) = (&self.state, &self.protocol);
        let no_rules = || Arc::new(GovernancePlan::without_rules(&state.plan.events));
        let rules = state.plan.governance.clone().unwrap_or_else(no_rules);
        let reason = "the path could be meant for several operations, and none of them has the \
                      governance and idempotency settings of all";
        let denial = Denial::new("AmbiguousPath", reason);
        denial.of_call(rules, state.link.call, protocol, request)
    }

    async fn govern_call(&mut self, request: &mut Req) -> Result<(), Error> {
        if self.protocol.is_ambiguous(request, Internal) {
            return Err(Box::pin(self.deny_ambiguous_path(request)).await);
        }
        let state = &mut *self.state;
        let Some(rules) = &state.plan.governance else {
            return Ok(());
        };
        let mut context = Context::current().until(state.deadline);
        let mut governed = Governed::open(
            rules,
            Position::Admission,
            state.offer,
            &self.protocol,
            request,
            &mut context,
        );
        poll_fn(|cx| {
            let _span = state.telemetry.enter();
            context.enter(|| governed.poll_check(cx))
        })
        .await?;
        state.admission = Some(Box::new(Admission { governed, context }));
        Ok(())
    }

    /// Writes the call's last entry in the ledger, and waits for it.
    pub(super) async fn record_ending(
        &mut self,
        result: &mut Result<Res, Error>,
    ) -> Result<(), Error> {
        let Some(Admission { governed, .. }) = self.state.admission.as_deref_mut() else {
            return Ok(());
        };
        let failure = self.state.link.lend(|| judge(&self.protocol, result));
        governed.close(failure.as_ref(), result.as_ref().err());
        poll_fn(|cx| governed.poll_wait(cx)).await
    }

    /// Settles what all of the attempts will share.
    #[inline]
    pub(super) fn prepare(&mut self, request: &mut Req) {
        if self.state.role != Role::Retry {
            self.note_demand(request);
        }
        self.follow_reload(request);
        let (state, protocol) = (&mut *self.state, &self.protocol);
        let plan = &*state.plan;
        state.safety = Safety::settle(protocol, request, plan);
        Context::note_work(|| state.safety.for_caller() == Repeat::Never);
        state.progress = Progress::Waiting;
        if state.role == Role::Limit {
            return;
        }

        // Saving a stream takes memory, so nothing is saved that could not be sent again.
        let goes_elsewhere =
            plan.is_routed() || plan.hedge.is_some() || !self.later_services.is_empty();
        if goes_elsewhere || plan.settings.saves(protocol, request) {
            self.saved = Some(protocol.save(request));
        }
        if plan.is_routed() {
            let route = Route::new(protocol, request, plan, state.transport());
            state.route = Some(Box::new(route));
        }

        let offer = &mut state.offer;
        offer.attempt = 1;
        offer.may_be_starting = plan.settings.refusal_means_starting();
        let budget = &plan.settings.retry.budget;
        state.attempt.must_queue = plan.nodes.note_call(state.node, budget, || offer.now());

        let of_claim = || (state.role == Role::Claimed).then(Owner::trail)?;
        let of_context = || {
            state.route.as_ref()?;
            let is_write =
                state.safety.scope != RepeatScope::Anywhere || protocol.key(request).is_some();
            is_write.then(|| Context::trail_of(plan.events.service()))?
        };
        if let Some(trail) = protocol
            .trail(request)
            .or_else(of_claim)
            .or_else(of_context)
        {
            state.follow_trail(trail);
        }
    }
}
