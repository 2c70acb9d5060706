//! The attempt loop: send, classify, and then return or try again.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::{pin_project, pinned_drop};
use tokio::time::Instant;
use tower::Service;

use super::Safety;
use super::form::Form;
use super::state::{Attempt, CallState, Start, Step};
use crate::context::{Context, within_deadline};
use crate::event::Side;
use crate::outcome::{Account, BoxError, Error, Failure, Stop};
use crate::protocol::{Protocol, judge};
use crate::support::{release_readiness, take_readied};
use crate::telemetry::CallTelemetry;

/// The future of [`Retry`](crate::retry::Retry), and the heart of a stack's.
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct Attempts<S, F, P, Req, Saved, M> {
    #[pin]
    in_flight: Option<F>,
    #[pin]
    form: M,
    context: Context,
    call: CallState<S, P, Req, Saved>,
}

impl<S, P, Req, M: Form> Attempts<S, S::Future, P, Req, P::Saved, M>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    /// Sends the first attempt through `inner`, unless it has to wait for something.
    #[inline(always)]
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
        let node = plan.endpoints.id(protocol.names(&request).node);
        let safety = Safety::settle(protocol, &mut request, &plan.retry);
        let saved = plan.retry.may_resend().then(|| protocol.save(&mut request));
        (offer.attempt, offer.may_be_starting) = (1, plan.retry.refusal_means_starting());
        let is_ready = !shared.waits_for_ready;
        let may_wait = plan
            .endpoints
            .note_call(node, &plan.retry.budget, || offer.now())
            || !is_ready
            || plan.governance.is_some();

        let mut call = CallState {
            start,
            node,
            safety,
            saved,
            deadline: context.deadline(),
            telemetry,
            attempt: Attempt::default(),
            next: None,
        };
        let in_flight = if may_wait {
            let next = call.next();
            next.request = Some(request);
            (next.service, next.is_ready) = (is_ready.then(|| take_readied(inner)), is_ready);
            None
        } else {
            let (start, _span) = (&call.start, call.telemetry.enter());
            call.attempt.begin(start, start.offer, &mut request);
            let (plan, offer, deadline) = (&*start.plan, start.offer, call.deadline);
            match call
                .attempt
                .send::<M, _, _, _>(start, plan, offer, deadline, request, inner)
            {
                Ok(future) => Some(future),
                Err(refusal) => {
                    release_readiness(inner);
                    call.next().step = Step::Refused(Some(refusal));
                    None
                }
            }
        };
        Self {
            in_flight,
            form: M::default(),
            context,
            call,
        }
    }
}

impl<S, F, P, Req, Saved, M: Form> Future for Attempts<S, F, P, Req, Saved, M>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    type Output = Result<S::Response, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut in_flight, mut form, call) = (this.in_flight, this.form, this.call);
        let _span = call.telemetry.enter();
        this.context.enter(|| {
            loop {
                let mut result = if in_flight.is_some() {
                    ready!(call.poll_attempt(in_flight.as_mut(), form.as_mut(), cx))
                } else {
                    match ready!(call.poll_admit(form.as_mut(), cx)) {
                        Ok(future) => {
                            in_flight.set(Some(future));
                            continue;
                        }
                        Err(refusal) => Err(refusal),
                    }
                };
                in_flight.set(None);
                let Some(failure) = judge(&call.start.protocol, &mut result) else {
                    if let Ok(response) = &mut result {
                        call.succeed(response);
                    }
                    return Poll::Ready(result);
                };
                if let Some(result) = call.fail(failure, result) {
                    return Poll::Ready(result);
                }
            }
        })
    }
}

impl<S, P, Req, Saved> CallState<S, P, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    #[inline(always)]
    fn poll_attempt<M: Form>(
        &mut self,
        future: Pin<&mut Option<S::Future>>,
        mut form: Pin<&mut M>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        let Start {
            plan,
            protocol,
            link,
            ..
        } = &mut self.start;
        let _span = self.attempt.telemetry.enter();
        if !M::GUARDS_ATTEMPTS {
            let future = future.as_pin_mut().expect("in flight");
            return within_deadline(self.deadline, || link.poll(future, cx));
        }
        let limit = self.attempt.limit.as_ref().expect("set at sending");
        let timer = |at, cx: &mut task::Context<'_>| form.as_mut().poll_timer(at, cx);
        let mut result = ready!(limit.poll(future, link, timer, &plan.events, cx));
        let idle = self.next.as_ref().map_or(plan.idle, |next| next.plan.idle);
        if let (Ok(response), Some(limit)) = (&mut result, limit.of_stream(idle)) {
            protocol.limit_stream(response, limit);
        }
        Poll::Ready(result)
    }

    #[inline(always)]
    fn succeed(&mut self, response: &mut S::Response) {
        let Start { plan, protocol, .. } = &self.start;
        self.attempt.telemetry.succeed(&plan.events);
        if let Some(mut next) = self.next.take() {
            std::hint::cold_path();
            next.governed.iter_mut().for_each(|g| g.close(None, None));
            if let Some(report) = next.decider.succeed(next.last_failure.take()) {
                protocol.annotate(response, report);
            }
        }
        self.attempt
            .permits
            .succeed(&mut self.telemetry, protocol, response);
    }

    /// Prepares another attempt, or else gives the call's result.
    #[cold]
    fn fail(
        &mut self,
        mut failure: Failure,
        result: Result<S::Response, Error>,
    ) -> Option<Result<S::Response, Error>> {
        let Start { protocol, link, .. } = &mut self.start;
        if let (Ok(response), Some(_)) = (&result, link.below.repeat) {
            // A retry layer further in has put its report on the reply, which is no nested call's.
            failure = link
                .lend(|| protocol.classify(Ok(response)))
                .unwrap_or(failure);
        }
        let below = std::mem::take(&mut self.start.link.below);
        let (plan, error) = (&self.start.plan, result.as_ref().err());
        let span = self.attempt.telemetry.enter();
        std::mem::take(&mut self.attempt.permits).settle(Some(&failure), error);
        drop(span);
        self.attempt
            .telemetry
            .fail(&plan.events, &failure, plan.retry.is_transient(&failure));
        if let Some(mut governed) = self.next().governed.take() {
            governed.close(Some(&failure), error);
        }
        match self.prepare_retry(&failure, below, result.is_ok()) {
            Ok(()) => {
                let next = self.next();
                (next.last_failure, next.last_error) = (Some(failure), result.err());
                None
            }
            Err(stop) => Some(self.give_up(failure, stop, result)),
        }
    }

    fn prepare_retry(
        &mut self,
        failure: &Failure,
        below: Account,
        has_reply: bool,
    ) -> Result<(), Stop> {
        let Start {
            shared,
            protocol,
            link,
            ..
        } = &self.start;
        let (next, now) = (self.next.as_mut().expect("made by `fail`"), Instant::now());
        let delay = next.decider.fail(failure, below, now)?;
        // Restoring comes late, because it takes a streamed body away from the previous attempt.
        let request = self
            .saved
            .as_ref()
            .and_then(|saved| protocol.restore(saved));
        let request = request.ok_or(Stop::NotReplayable)?;
        next.decider.announce_retry(failure, delay);

        // A refusal could carry an error as its cause, but a reply would be lost.
        let names = shared.names(protocol.names(&request));
        let breakers = shared.breakers(&next.plan).filter(|_| has_reply);
        let refusal = breakers.and_then(|chain| chain.check(names, link.call, now).err());
        if refusal.is_some_and(|refusal| refusal.retry_after() > Some(delay)) {
            return Err(Stop::Refused);
        }
        (next.request, next.service) = (Some(request), None);
        next.step = Step::Sleep(now.checked_add(delay));
        Ok(())
    }

    fn give_up(
        &mut self,
        failure: Failure,
        stop: Stop,
        mut result: Result<S::Response, Error>,
    ) -> Result<S::Response, Error> {
        let Start {
            plan,
            protocol,
            link,
            ..
        } = &self.start;
        let mut next = self.next.take().expect("made by `fail`");
        let (account, report) = next.decider.give_up(failure, stop);
        link.report(Account {
            ended_in_error: result.is_err(),
            ..account
        });
        if report.failure().is_exhausted() {
            Context::current().note_gave_up();
        }
        self.telemetry.end(Some(report.failure()));
        match &mut result {
            // A client in the same process would take a server's report for a nested call's.
            Ok(_) if plan.events.side() == Side::Server => {}
            Ok(response) => protocol.annotate(response, report.by(link.call)),
            Err(error) => *error.report_mut() = report,
        }
        let cause = next.last_error.and_then(Error::into_source);
        result.map_err(|error| match cause {
            Some(cause) if error.failure().is_refusal() => error.with_source(cause),
            _ => error,
        })
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved, M> PinnedDrop for Attempts<S, F, P, Req, Saved, M> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        if self.in_flight.is_some() || self.call.next.is_some() {
            self.abandon();
        }
    }
}

impl<S, F, P, Req, Saved, M> Attempts<S, F, P, Req, Saved, M> {
    /// Gives the account so far to a timeout that may be dropping the call.
    #[cold]
    fn abandon(self: Pin<&mut Self>) {
        let mut this = self.project();
        let (call, was_in_flight) = (this.call, this.in_flight.is_some());
        call.start.link.lend(|| this.in_flight.set(None));
        call.attempt.telemetry.abandon(&call.start.plan.events);
        let account = call.next().decider.abandon(was_in_flight);
        call.start.link.report(account);
    }
}

crate::support::opaque_debug!(Attempts<S, F, P, Req, Saved, M>);
