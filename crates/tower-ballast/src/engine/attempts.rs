//! The attempt loop: send, classify, and then return or try again.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::{pin_project, pinned_drop};
use tower::Service;

use super::Safety;
use super::form::Form;
use super::hedge::Hedge;
use super::route::Route;
use super::start::Start;
use super::state::{CallState, Step};
use crate::context::Context;
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};
use crate::support::{release_readiness, take_readied};
use crate::telemetry::CallTelemetry;
use crate::timeout::Timer;

/// All of a call's attempts, or those after its first.
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct Attempts<S, F, P, Req, Saved, M> {
    #[pin]
    in_flight: Option<F>,
    #[pin]
    timer: Timer,
    form: M,
    context: Context,
    call: CallState<S, P, Req, Saved>,
    hedge: Option<Pin<Box<Hedge<S, F, P, Req, Saved, M>>>>,
}

impl<S, P, Req, M: Form<S::Response>> Attempts<S, S::Future, P, Req, P::Saved, M>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    /// Sends the first attempt through `inner`, unless it has to wait for something.
    pub(super) fn begin(
        mut start: Start<S, P>,
        context: Context,
        telemetry: CallTelemetry,
        mut request: Req,
        inner: &mut S,
    ) -> Self {
        let Start {
            plan,
            shared,
            protocol,
            offer,
            ..
        } = &mut start;
        let node = plan.nodes.id(protocol.names(&request).node);
        let safety = Safety::settle(protocol, &mut request, plan);
        let is_routed = M::GUARDS_ATTEMPTS && plan.is_routed();
        let may_resend =
            plan.settings.saves(protocol, &request) || is_routed || plan.hedge.is_some();
        let saved = may_resend.then(|| protocol.save(&mut request));
        (offer.attempt, offer.may_be_starting) = (1, plan.settings.refusal_means_starting());
        let is_ready = !shared.waits_for_ready;
        let may_wait = plan
            .nodes
            .note_call(node, &plan.settings.retry.budget, || offer.now())
            || !is_ready
            || (M::GUARDS_ATTEMPTS && plan.has_steps(node));

        let mut call = CallState::new(start, node, safety, saved, context.deadline(), telemetry);
        let mut step = may_wait.then_some(Step::Pick);
        let (start, mut offer) = (&call.start, call.start.offer);
        let _span = call.telemetry.enter();
        if step.is_none() {
            call.attempt.begin(start, offer, &mut request);
            let permit = call.attempt.take_permit(
                M::GUARDS_ATTEMPTS,
                start,
                &start.plan,
                &mut offer,
                call.deadline,
                &request,
            );
            step = permit.err().map(|refusal| {
                release_readiness(inner);
                match call
                    .attempt
                    .turns_back(start, &start.plan, &request, &refusal)
                {
                    true => Step::Pick,
                    false => Step::Refused(Some(refusal)),
                }
            });
        }
        let in_flight = match step {
            None => {
                Some(
                    call.attempt
                        .send(start, &start.plan, offer, call.deadline, request, inner),
                )
            }
            Some(step) => {
                let route = is_routed.then(|| Route::new(&start.protocol, &request, &start.plan));
                let (next, is_ready) = (call.next(), is_ready && may_wait);
                (next.step, next.route, next.request) = (step, route, Some(request));
                (next.service, next.is_ready) = (is_ready.then(|| take_readied(inner)), is_ready);
                None
            }
        };
        Self {
            in_flight,
            timer: Timer::default(),
            form: M::default(),
            context,
            call,
            hedge: None,
        }
    }
}

impl<S, F, P, Req, Saved, M: Form<S::Response>> Future for Attempts<S, F, P, Req, Saved, M>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    type Output = Result<S::Response, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut in_flight, mut timer, form, call) =
            (this.in_flight, this.timer, this.form, this.call);
        let _span = call.telemetry.enter();
        let hedge = this.hedge;
        this.context.enter(|| {
            while let Poll::Ready(mut result) =
                call.poll_next_result(in_flight.as_mut(), timer.as_mut(), form, cx)
            {
                let ended = match judge(&call.start.protocol, &mut result) {
                    None => {
                        result
                            .iter_mut()
                            .for_each(|response| call.succeed(response));
                        Some(result)
                    }
                    Some(failure) => call.fail(failure, result, form),
                };
                if let Some(result) = ended {
                    *hedge = None;
                    return Poll::Ready(result);
                }
            }
            if !M::GUARDS_ATTEMPTS
                || call.start.plan.hedge.is_none()
                || (hedge.is_none() && in_flight.is_none())
            {
                return Poll::Pending;
            }
            let hedge = hedge.get_or_insert_with(|| Hedge::of(call)).as_mut();
            let response = ready!(hedge.poll(call, in_flight.is_some(), cx));
            call.start.link.lend(|| in_flight.set(None));
            call.next = None;
            Poll::Ready(Ok(response))
        })
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved, M> PinnedDrop for Attempts<S, F, P, Req, Saved, M> {
    fn drop(self: Pin<&mut Self>) {
        let this = self.project();
        if this.in_flight.is_some() || this.call.next.is_some() {
            this.call.abandon(this.in_flight);
        }
    }
}

impl<S, F, P, Req, Saved, M> Attempts<S, F, P, Req, Saved, M> {
    /// Goes on with a call that has decided on its second attempt.
    pub(super) fn resume(call: CallState<S, P, Req, Saved>, form: M, context: Context) -> Self {
        Self {
            in_flight: None,
            timer: Timer::default(),
            form,
            context,
            call,
            hedge: None,
        }
    }
}

crate::support::opaque_debug!(Attempts<S, F, P, Req, Saved, M>);
