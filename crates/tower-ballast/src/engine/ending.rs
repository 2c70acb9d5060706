//! How an attempt ends, and what follows from that.

use std::pin::Pin;
use std::task::{self, Poll, ready};
use std::time::Duration;

use tokio::time::Instant;
use tower::Service;

use super::decide::{Relief, Retry};
use super::form::Form;
use super::route::Prospect;
use super::start::Start;
use super::state::{CallState, Step};
use crate::context::{Context, within_deadline};
use crate::event::Side;
use crate::outcome::{Account, BoxError, Error, ErrorKind, Failure, Stop};
use crate::protocol::Protocol;
use crate::support::Internal;
use crate::timeout::Timer;

impl<S, P, Req, Saved> CallState<S, P, Req, Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    /// The result of the attempt in flight, or else of the next one, or its refusal.
    pub(super) fn poll_next_result<M: Form<S::Response>>(
        &mut self,
        mut in_flight: Pin<&mut Option<S::Future>>,
        mut timer: Pin<&mut Timer>,
        form: &mut M,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        if in_flight.is_none() {
            in_flight.set(Some(ready!(self.poll_admit(timer.as_mut(), form, cx))?));
        }
        let result = ready!(self.poll_attempt(in_flight.as_mut(), timer, cx));
        in_flight.set(None);
        Poll::Ready(result)
    }

    fn poll_attempt(
        &mut self,
        future: Pin<&mut Option<S::Future>>,
        mut timer: Pin<&mut Timer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Response, Error>> {
        let Start {
            plan,
            protocol,
            link,
            ..
        } = &mut self.start;
        let _span = self.attempt.telemetry.enter();
        let Some(limit) = &self.attempt.limit else {
            let future = future.as_pin_mut().expect("in flight");
            return within_deadline(self.deadline, || link.poll(future, cx));
        };
        let timer = |at, cx: &mut task::Context<'_>| timer.as_mut().poll_until(at, cx);
        let mut result = ready!(limit.poll(future, link, timer, &plan.events, cx));
        let idle = self
            .next
            .as_ref()
            .map_or(plan.idle(), |next| next.plan.idle());
        if let (Ok(response), Some(limit)) = (&mut result, limit.of_stream(idle)) {
            protocol.limit_stream(response, limit);
        }
        Poll::Ready(result)
    }

    pub(super) fn succeed(&mut self, response: &mut S::Response) {
        let Start { plan, protocol, .. } = &self.start;
        self.attempt.telemetry.succeed(&plan.events);
        if let Some(hedge) = &plan.hedge {
            self.attempt
                .sent()
                .inspect(|sent| hedge.note_success(*sent));
        }
        if let Some(mut next) = self.next.take() {
            std::hint::cold_path();
            next.governed.iter_mut().for_each(|g| g.close(None, None));
            if let Some(report) = next.decider.succeed(next.last_failure.take()) {
                protocol.annotate(response, report);
            }
        }
        if let Some(saved) = self.saved.take_if(|_| plan.settings.http.resume) {
            protocol.keep_for_resume(saved, self.deadline, response, Internal);
        }
        self.attempt
            .permits
            .succeed(&mut self.telemetry, protocol, response);
    }

    /// Tells all that learn from a failure. After a throttle, says how soon a retry will be paced.
    pub(super) fn settle_failure(
        &mut self,
        failure: &Failure,
        error: Option<&Error>,
    ) -> Option<Duration> {
        let (span, sent) = (self.attempt.telemetry.enter(), self.attempt.sent());
        let (mut permits, next) = (std::mem::take(&mut self.attempt.permits), self.next());
        let unwatched = sent.filter(|_| permits.slot.is_none());
        let paced_in = unwatched.and_then(|sent| {
            next.plan
                .nodes
                .wake_limits(next.decider.node, &next.plan.limits, failure, sent)
        });
        // A refused attempt was not sent, and gives its permits back.
        let paced_in = (!failure.is_refusal() || permits.breaker.is_some())
            .then(|| permits.settle(Some(failure), error))
            .flatten()
            .or(paced_in);
        drop(span);
        if let Some(mut governed) = next.governed.take() {
            governed.close(Some(failure), error);
        }
        let plan = &self.start.plan;
        self.attempt.telemetry.fail(
            &plan.events,
            failure,
            plan.settings.retry.is_transient(failure),
        );
        paced_in
    }

    /// Prepares another attempt, or else gives the call's result.
    #[cold]
    pub(super) fn fail(
        &mut self,
        mut failure: Failure,
        result: Result<S::Response, Error>,
        form: &mut impl Form<S::Response>,
    ) -> Option<Result<S::Response, Error>> {
        let Start { protocol, link, .. } = &mut self.start;
        if let (Ok(response), Some(_)) = (&result, link.below.repeat) {
            // A retry layer further in has put its report on the reply, which is no nested call's.
            failure = link
                .lend(|| protocol.classify(Ok(response)))
                .unwrap_or(failure);
        }
        let below = std::mem::take(&mut link.below);
        let paced_in = self.settle_failure(&failure, result.as_ref().err());
        let retry = self.prepare_retry(&failure, below, paced_in, result.is_ok());
        self.trace_from_now();
        let _span = self.telemetry.enter();
        let (next, shared) = (
            self.next.as_mut().expect("made when settling"),
            &self.start.shared,
        );
        let waits = shared.waiting_breaker(&next.plan).is_some();
        let Err(stop) = retry else {
            let may_queue = waits || next.plan.limits.learn || next.plan.has_steps(self.node);
            next.last_failure = Some(failure);
            next.last_error = result
                .map(|reply| form.swap_reply(may_queue.then_some(reply)))
                .err();
            return None;
        };
        // A retry that has waited in vain leaves the caller with the real failure.
        let kind = result.as_ref().err().map(Error::kind);
        if (kind == Some(ErrorKind::Overloaded) || (waits && kind == Some(ErrorKind::BreakerOpen)))
            && let Some(real) = next.last_failure.take()
            && let Some(earlier) = form
                .swap_reply(None)
                .map(Ok)
                .or_else(|| next.last_error.take().map(Err))
        {
            return Some(self.give_up(real, stop, earlier));
        }
        Some(self.give_up(failure, stop, result))
    }

    fn prepare_retry(
        &mut self,
        failure: &Failure,
        below: Account,
        paced_in: Option<Duration>,
        has_reply: bool,
    ) -> Result<(), Stop> {
        let Start {
            shared,
            protocol,
            link,
            ..
        } = &self.start;
        let (next, now) = (
            &mut **self.next.as_mut().expect("made when settling"),
            Instant::now(),
        );
        let breakers = shared.breakers(&next.plan);
        let (mut elsewhere, mut fallback, mut is_stranded) = (None, None, false);
        if let Some(route) = &mut next.route {
            route.note_tried();
            route.is_pinned = next.decider.must_stay(failure, below);
            is_stranded = route.is_pinned && route.member().is_some_and(|it| it.is_unresolved);
            let prospect = Prospect {
                plan: &next.plan,
                breakers,
                now,
            };
            elsewhere = route.find_ready(prospect, 0..=route.furthest);
            fallback = route.find_ready(prospect, route.furthest + 1..);
        }
        let relief = Relief {
            elsewhere: elsewhere.is_some(),
            fallback: fallback.is_some(),
            is_stranded,
            paced_in,
            was_probe: next.is_probe,
        };
        let retry = next.decider.fail(failure, below, relief, now)?;
        // Restoring comes late, because it takes a streamed body away from the previous attempt.
        let request = self
            .saved
            .as_ref()
            .and_then(|saved| protocol.restore(saved));
        let request = request.ok_or(Stop::NotReplayable)?;
        let (delay, choice) = match retry {
            Retry::After(delay) => (delay, None),
            Retry::Elsewhere => (Duration::ZERO, elsewhere),
            Retry::FallBack => (Duration::ZERO, fallback),
        };
        next.decider.announce_retry(failure, delay);
        next.step = Step::Sleep(now.checked_add(delay));
        match &mut next.route {
            Some(route) if choice.is_some() => (route.choice, next.step) = (choice, Step::Pick),
            Some(route) => route.start_over(),
            None => {}
        }

        // A refusal could carry an error as its cause, but a reply would be lost.
        let names = shared.names(protocol.names(&request));
        let refuses =
            has_reply && next.route.is_none() && shared.waiting_breaker(&next.plan).is_none();
        let refusal = breakers
            .filter(|_| refuses)
            .and_then(|chain| chain.check(names, link.call, now).err());
        if refusal.is_some_and(|refusal| refusal.retry_after() > Some(delay)) {
            return Err(Stop::Refused);
        }
        (next.request, next.service, next.is_ready) = (Some(request), None, false);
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
        let mut next = self.next.take().expect("made when settling");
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
