//! The steps before one attempt. Each lets it go on, makes it wait, or refuses it.
//!
//! A wait ends by the call's deadline, and spends no attempt and no budget.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use tokio::time::Instant;
use tower::Service;

use super::Plan;
use super::form::Form;
use super::state::{Attempt, CallState, Start, Step};
use crate::breaker::BreakerPermit;
use crate::context::{Context, Offer, has_expired, within_deadline};
use crate::event::Side;
use crate::governance::{Governed, Position};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, Stamp};
use crate::telemetry::AttemptTelemetry;
use crate::timeout::TimeLimit;

impl<S, P, Req, Saved> CallState<S, P, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    /// Takes the next attempt through its steps, and sends it.
    #[cold]
    pub(super) fn poll_admit<M: Form>(
        &mut self,
        mut form: Pin<&mut M>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        let (start, attempt) = (&self.start, &mut self.attempt);
        let Start {
            shared,
            protocol,
            link,
            ..
        } = start;
        let next = self.next.as_mut().expect("polled after completion");
        let deadline = next.decider.deadline;
        self.deadline = deadline;
        let offer = loop {
            let (request, mut offer) = (next.request.as_mut(), start.offer.resumed());
            next.decider.describe_attempt(&mut offer);
            next.step = match (&mut next.step, request) {
                (Step::Refused(error), _) => {
                    return Poll::Ready(Err(error.take().expect("read once")));
                }
                (_, None) => unreachable!("an attempt waits with its request in hand"),
                (Step::Sleep(None), _) => return Poll::Pending,
                (Step::Sleep(Some(until)), _) => {
                    ready!(form.as_mut().poll_timer(*until, cx));
                    Step::Pause
                }
                (Step::Pause, _) => match next.decider.pause(offer.now())? {
                    Some(wait) => {
                        (next.service, next.is_ready) = (None, false);
                        Step::Sleep(offer.now().checked_add(wait))
                    }
                    None => Step::Ready,
                },
                (Step::Ready, Some(request)) => {
                    if !next.is_ready {
                        if has_expired(deadline) {
                            return Poll::Ready(Err(Error::expired(link.call)));
                        }
                        let service = next.service.get_or_insert_with(|| shared.service());
                        let Poll::Ready(readiness) = service.poll_ready(cx) else {
                            // There may be no timeout above to end this wait.
                            let timer = deadline.map(|at| form.poll_timer(at, cx));
                            ready!(timer.unwrap_or(Poll::Pending));
                            return Poll::Ready(Err(Error::expired(link.call)));
                        };
                        readiness
                            .map_err(|error| Error::from_readiness(error).in_call(link.call))?;
                    }
                    next.plan = shared
                        .plans
                        .get()
                        .of(protocol.names(request).operation)
                        .clone();
                    attempt.begin(start, offer, request);
                    // After every wait, so that consent which was withdrawn meanwhile stops it.
                    next.governed = next.plan.governance.as_ref().map(|rules| {
                        let mut context = Context::current().until(deadline);
                        Governed::open(
                            rules,
                            Position::Attempt,
                            offer,
                            protocol,
                            request,
                            &mut context,
                        )
                    });
                    Step::Govern
                }
                (Step::Govern, _) => {
                    if let Some(governed) = &mut next.governed {
                        let _span = attempt.telemetry.enter();
                        ready!(governed.poll_check(cx))?;
                    }
                    break offer;
                }
            };
        };
        next.is_ready = false;
        let request = next.request.take().expect("matched above");
        let service = next.service.as_mut().expect("readied above");
        Poll::Ready(
            attempt.send::<M, _, _, _>(start, &next.plan, offer, deadline, request, service),
        )
    }
}

impl Attempt {
    #[inline(always)]
    pub(super) fn begin<S, P: Protocol<Req, Res>, Req, Res>(
        &mut self,
        start: &Start<S, P>,
        offer: Offer,
        request: &mut Req,
    ) {
        let names = || start.shared.names(start.protocol.names(request));
        self.telemetry = AttemptTelemetry::begin(&start.plan.events, offer.attempt, names);
        start.protocol.stamp(request, Stamp::Attempt(offer.attempt));
    }

    /// Takes the breakers' permits, last, so that a probe's slot is never held in a queue. The
    /// attempt's own time limit starts here.
    #[inline(always)]
    pub(super) fn send<M: Form, S: Service<Req>, P: Protocol<Req, S::Response>, Req>(
        &mut self,
        start: &Start<S, P>,
        plan: &Plan,
        mut offer: Offer,
        mut deadline: Option<Instant>,
        mut request: Req,
        service: &mut S,
    ) -> Result<S::Future, Error> {
        let _span = self.telemetry.enter();
        if M::GUARDS_ATTEMPTS {
            let limit = TimeLimit::within(deadline, plan.attempt, &mut offer);
            let names = start.shared.names(start.protocol.names(&request));
            let breakers = start.shared.breakers(plan);
            self.permits.breaker = BreakerPermit::acquire(breakers, names, &mut offer, deadline)?;
            if plan.idle.is_none()
                && plan.events.side() != Side::Server
                && let Some(left) = limit.time_left(plan.attempt)
            {
                start.protocol.stamp(&mut request, Stamp::TimeLeft(left));
            }
            (self.limit, deadline) = (Some(limit), limit.deadline);
        }
        Ok(within_deadline(deadline, || offer.call(service, request)))
    }
}
