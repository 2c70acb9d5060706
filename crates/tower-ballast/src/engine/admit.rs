//! The steps before one attempt. Each lets it go on, makes it wait, or refuses it.
//!
//! A wait ends by the call's deadline, and spends no attempt and no budget.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;
use tower::Service;

use super::form::Form;
use super::route::{Prospect, Route};
use super::start::Start;
use super::state::{CallState, NextAttempt, Step};
use crate::context::{Context, Offer, earliest, has_expired};
use crate::event::EventKind;
use crate::governance::{Governed, Position};
use crate::limit::Answer;
use crate::outcome::{BoxError, Error, ErrorKind, Repeat};
use crate::policy::Spans;
use crate::protocol::{Protocol, Stamp};
use crate::timeout::Timer;

/// How often a call that waits at one endpoint looks whether another could take it.
const LOOK_ELSEWHERE: Duration = Duration::from_millis(200);

impl<S, P, Req, Saved> CallState<S, P, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    /// Takes the next attempt through its steps, and sends it.
    #[cold]
    pub(super) fn poll_admit<M: Form<S::Response>>(
        &mut self,
        mut timer: Pin<&mut Timer>,
        form: &mut M,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        loop {
            let mut offer = self.start.offer.resumed();
            let next = self.next.as_mut().expect("polled after completion");
            self.deadline = next.decider.deadline;
            next.decider.describe_attempt(&mut offer);
            let step = match &mut next.step {
                Step::Refused(error) => return Poll::Ready(Err(error.take().expect("read once"))),
                Step::Sleep(None) => return Poll::Pending,
                Step::Sleep(Some(until)) => {
                    ready!(timer.as_mut().poll_until(*until, cx));
                    Step::Pick
                }
                Step::Pick | Step::Breaker | Step::Pause | Step::Gate => {
                    match self.take_turn(offer.now(), cx)? {
                        Ok(step) => step,
                        Err(until) => {
                            self.trace_from_now();
                            ready!(timer.as_mut().poll_until(until, cx));
                            continue;
                        }
                    }
                }
                Step::Ready => {
                    // The reply may hold the very connection that the service is waiting for.
                    form.swap_reply(None);
                    ready!(self.poll_ready(timer.as_mut(), cx))?;
                    self.prepare(offer)?
                }
                Step::Delay(until) => {
                    let _span = self.attempt.telemetry.enter();
                    ready!(timer.as_mut().poll_until(*until, cx));
                    self.open_governance(offer)
                }
                Step::Govern => {
                    if let Some(governed) = &mut next.governed {
                        let _span = self.attempt.telemetry.enter();
                        ready!(governed.poll_check(cx))?;
                    }
                    match self.send::<M>(offer)? {
                        Some(future) => return Poll::Ready(Ok(future)),
                        None => Step::Pick,
                    }
                }
            };
            self.next().step = step;
        }
    }

    /// The steps at which a call may queue. While it does, it holds nothing of the inner service's.
    fn take_turn(&mut self, now: Instant, cx: &task::Context<'_>) -> Answer<Step> {
        let Start {
            shared,
            protocol,
            link,
            slot,
            begin_by,
            ..
        } = &mut self.start;
        let next = &mut **self.next.as_mut().expect("made for the steps");
        if (next.waiter.is_waiting() || next.last_failure.is_some())
            && let Some(request) = &next.request
        {
            // A reload also holds for the calls that wait, or are about to be sent again.
            next.plan = shared.plan_in_force(protocol.names(request));
            if next
                .route
                .as_mut()
                .is_some_and(|route| route.drop_outdated_choice(&next.plan))
            {
                next.step = Step::Pick;
            }
        }
        let (plan, breakers) = (&*next.plan, shared.breakers(&next.plan));
        let prospect = Prospect {
            plan,
            breakers,
            now,
        };
        let request = next
            .request
            .as_ref()
            .expect("an attempt waits with its request in hand");
        let names = shared.names(
            next.route
                .as_ref()
                .map_or(protocol.names(request), Route::names),
        );
        let ask = plan.asking(
            link.call,
            protocol.priority(request),
            earliest(
                self.deadline,
                begin_by.filter(|_| next.last_failure.is_none()),
            ),
            now,
            cx.waker(),
        );
        let answer = match next.step {
            Step::Pick => {
                let Some(route) = &mut next.route else {
                    return Ok(Ok(Step::Breaker));
                };
                if route.choice.is_none() {
                    let ready = route.find_ready(prospect, 0..);
                    route.choice = ready.or_else(|| route.find(prospect, 0.., |_| true));
                }
                match &route.choice {
                    Some(choice) => {
                        if choice.group > route.furthest {
                            route.furthest = choice.group;
                            plan.events.emit(EventKind::FellBack {
                                group: choice.group,
                            });
                        }
                        next.decider.move_to(choice.node);
                        next.waiter.step_out();
                        Ok(Step::Breaker)
                    }
                    None => next
                        .waiter
                        .poll_no_endpoint(ask, &plan.nodes.unaddressed)?
                        .map(|()| Step::Pick),
                }
            }
            Step::Breaker => match shared.waiting_breaker(plan) {
                Some(chain) => {
                    let may_retry =
                        self.safety.within_call == Repeat::Safe && !next.decider.is_last_retry();
                    let turn = next.waiter.poll_breaker(ask, chain, names, may_retry)?;
                    next.is_probe = turn == Ok(true);
                    turn.map(|_| Step::Pause)
                }
                None => {
                    next.is_probe = false;
                    Ok(Step::Pause)
                }
            },
            Step::Pause => Ok(match next.decider.pause(now)? {
                Some(wait) => {
                    (next.service, next.is_ready) = (None, false);
                    next.route.iter_mut().for_each(Route::start_over);
                    Step::Sleep(now.checked_add(wait))
                }
                None => Step::Gate,
            }),
            _ => {
                let is_stale = next.waiter.is_waiting() && !next.is_probe;
                let gate = slot
                    .is_none()
                    .then(|| plan.nodes.gate(next.decider.node, &plan.limits, now));
                let taken = match gate.flatten() {
                    Some(gate) => next.waiter.poll_gate(ask, &gate, names)?.map(Some),
                    None => Ok(slot.take()),
                };
                taken.map(|slot| {
                    next.waiter.end(ask);
                    // Turning back any later would lose the failed reply that a retry keeps.
                    let breaker = shared.waiting_breaker(plan).filter(|_| is_stale);
                    if breaker.is_some_and(|chain| chain.holds_callers(names)) {
                        return Step::Pick;
                    }
                    self.attempt.permits.slot = slot;
                    Step::Ready
                })
            }
        };
        let Err(mut until) = answer else {
            return Ok(answer);
        };
        if next.is_hedge {
            return Err(Error::refusal(
                ErrorKind::Overloaded,
                link.call,
                "NoRoomToHedge",
                "a hedge never waits",
            ));
        }
        // A turn that a server took before the key would be stale after this wait.
        (next.service, next.is_ready, *slot) = (None, false, None);
        if let Some(route) = &mut next.route {
            let here = route.choice.as_ref().map(|choice| choice.node);
            if let Some(other) = route
                .find_ready(prospect, 0..)
                .filter(|it| Some(it.node) != here)
            {
                route.choice = Some(other);
                next.waiter.step_out();
                return Ok(Ok(Step::Pick));
            }
            until = until.min(now + LOOK_ELSEWHERE);
        }
        Ok(Err(until))
    }

    fn poll_ready(
        &mut self,
        timer: Pin<&mut Timer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let (call, deadline) = (self.start.link.call, self.deadline);
        let next = self.next.as_mut().expect("made for the steps");
        if next.is_ready {
            return Poll::Ready(Ok(()));
        }
        if !has_expired(deadline) {
            let service = next
                .service
                .get_or_insert_with(|| self.start.shared.service());
            if let Poll::Ready(readiness) = service.poll_ready(cx) {
                next.is_ready = readiness.is_ok();
                return Poll::Ready(
                    readiness.map_err(|error| Error::from_readiness(error).in_call(call)),
                );
            }
            // There may be no timeout above to end this wait.
            ready!(deadline.map_or(Poll::Pending, |at| timer.poll_until(at, cx)));
        }
        Poll::Ready(Err(Error::expired(call)))
    }

    /// With `spans = "auto"`, a call that fails or waits is traced from then on.
    pub(super) fn trace_from_now(&mut self) {
        let Start {
            plan,
            protocol,
            is_traced,
            ..
        } = &mut self.start;
        if plan.settings.telemetry.spans == Spans::Auto && !std::mem::replace(is_traced, true) {
            let request = self.next.as_ref().and_then(|next| next.request.as_ref());
            let names = request.map(|request| protocol.names(request));
            self.telemetry
                .trace_from_now(&plan.events, names.unwrap_or_default());
        }
    }

    /// Addresses the request, and begins its attempt under the settings now in force.
    fn prepare(&mut self, mut offer: Offer) -> Result<Step, Error> {
        let Start {
            shared,
            protocol,
            link,
            ..
        } = &self.start;
        let next = &mut **self.next.as_mut().expect("made for the steps");
        let request = next.request.as_mut().expect("in hand until it is sent");
        if let Some(member) = next.route.as_ref().and_then(Route::member) {
            protocol.stamp(request, Stamp::Endpoint(&member.endpoint));
            if protocol.names(request).node != member.endpoint.node() {
                let message = "the service has endpoints, and this call cannot be addressed to one";
                return Err(Error::refusal(
                    ErrorKind::Setup,
                    link.call,
                    "NotAddressable",
                    message,
                ));
            }
        }
        next.plan = shared.plan_in_force(protocol.names(request));
        let _span = self.telemetry.enter();
        self.attempt.begin(&self.start, offer, request);
        Ok(match &next.plan.settings.inject {
            Some(injection) if !injection.latency.is_zero() => {
                let delay = injection
                    .latency
                    .min(next.plan.attempt().unwrap_or(Duration::MAX));
                let until = offer.now() + delay;
                Step::Delay(self.deadline.map_or(until, |deadline| deadline.min(until)))
            }
            _ => self.open_governance(offer),
        })
    }

    /// After every wait, so that consent which was withdrawn meanwhile stops the attempt.
    fn open_governance(&mut self, offer: Offer) -> Step {
        let NextAttempt {
            plan,
            request,
            governed,
            ..
        } = &mut **self.next.as_mut().expect("made for the steps");
        *governed = plan
            .governance
            .as_ref()
            .zip(request.as_mut())
            .map(|(rules, request)| {
                let mut context = Context::current().until(self.deadline);
                Governed::open(
                    rules,
                    Position::Attempt,
                    offer,
                    &self.start.protocol,
                    request,
                    &mut context,
                )
            });
        Step::Govern
    }

    /// `None` if a waiting breaker has opened meanwhile, so that the steps begin again.
    fn send<M: Form<S::Response>>(&mut self, mut offer: Offer) -> Result<Option<S::Future>, Error> {
        let (start, attempt) = (&self.start, &mut self.attempt);
        let next = &mut **self.next.as_mut().expect("made for the steps");
        let mut request = next.request.take().expect("in hand until it is sent");
        // Governance may have taken long enough for a reload.
        next.plan = start.shared.plan_in_force(start.protocol.names(&request));
        let (plan, now) = (&*next.plan, offer.now());
        offer.is_probe = next.is_probe;
        if let Err(refusal) = attempt.take_permit(
            M::GUARDS_ATTEMPTS,
            start,
            plan,
            &mut offer,
            self.deadline,
            &request,
        ) {
            if next.is_hedge || !attempt.turns_back(start, plan, &request, &refusal) {
                return Err(refusal);
            }
            if let Some(mut governed) = next.governed.take() {
                governed.close(Some(refusal.failure()), Some(&refusal));
            }
            if let Some(route) = next.route.as_mut().filter(|route| route.member().is_some()) {
                route.correct_names(start.protocol.names(&request));
                request = self
                    .saved
                    .as_ref()
                    .and_then(|saved| start.protocol.restore(saved))
                    .ok_or(refusal)?;
            }
            next.request = Some(request);
            return Ok(None);
        }
        next.is_ready = false;
        attempt
            .permits
            .slot
            .iter_mut()
            .for_each(|slot| slot.note_sent(now));
        let member = next.route.as_ref().and_then(Route::member);
        let penalty = plan.limits.attempt();
        attempt.permits.load = member.map(|member| Box::new(member.load.begin(now, penalty)));
        if let Some(injection) = &plan.settings.inject {
            let time_left = self.deadline.map(|deadline| deadline - now);
            let is_late = earliest(
                plan.attempt()
                    .map(|limit| limit.saturating_sub(injection.latency)),
                time_left,
            ) == Some(Duration::ZERO);
            if let Some(error) = injection.draw(is_late, &plan.nodes, offer.call) {
                let _span = attempt.telemetry.enter();
                plan.events.emit(EventKind::Injected {});
                return Err(error);
            }
        }
        let service = next.service.as_mut().expect("readied above");
        Ok(Some(attempt.send(
            start,
            plan,
            offer,
            self.deadline,
            request,
            service,
        )))
    }
}
