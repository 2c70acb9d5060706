//! What follows an attempt: the call's result, or another attempt.

use std::time::Duration;

use tokio::time::Instant;
use tower::Service;

use super::attempt::{Failed, Verdict};
use super::decide::{Alternatives, Retry};
use super::route::Route;
use super::state::{CallState, Progress};
use super::{Role, RunningCall};
use crate::context::Context;
use crate::event::Side;
use crate::outcome::{Account, BoxError, Error, ErrorKind, Stop};
use crate::protocol::{Names, Protocol};
use crate::support::{Internal, release_readiness};

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Ends the call with `response`. The attempt's permits settle now, or with its body.
    #[inline]
    pub(super) fn succeed(&mut self, mut response: Res) -> Res {
        if let Some(estimate) = self.state.demand.cost {
            self.count_usage(&mut response, estimate);
        }
        let (state, protocol) = (&mut *self.state, &self.protocol);
        if let Some(served) = state.record_success() {
            protocol.note_served(&mut response, served, Internal);
        }
        if state.attempt.permits.breaker.is_none()
            && protocol.is_streaming(&response)
            && let Some(end) = state.watch_for_cut()
        {
            protocol.on_stream_end(&mut response, end);
        }
        if let Some(report) = state.decider.as_mut().and_then(|decider| decider.succeed()) {
            protocol.annotate(&mut response, state.locate_success(report));
        }
        let (plan, attempt) = (&*state.plan, &mut state.attempt);
        state.progress = Progress::Ended;
        let span = state.telemetry.enter();
        attempt.telemetry.succeed(&plan.events);
        if let (Some(hedge), Some(sent)) = (&plan.hedge, attempt.sent) {
            hedge.note_success(sent);
        }
        if let Some(governed) = &mut attempt.governed {
            governed.close(None, None);
        }
        if let Some(failover) = &mut state.failover {
            failover.succeed();
        }
        if let Some(saved) = self.saved.take_if(|_| plan.settings.http.resume) {
            protocol.keep_for_resume(saved, state.deadline, &mut response, Internal);
        }
        drop(span);
        attempt
            .permits
            .succeed(&mut state.telemetry, protocol, &mut response);
        response
    }

    /// Gives the request for another attempt and the sleep before it, or the reason to stop.
    #[cold]
    pub(super) fn decide(&mut self, failed: &Failed<Res>) -> Result<(Req, Duration), Stop> {
        let (error, now) = (failed.result.as_ref().err(), Instant::now());
        self.state.follow_reload(None);
        let retry = {
            let _span = self.state.telemetry.enter();
            self.state.decide_retry(failed, now)
        };
        let next = retry.and_then(|delay| self.prepare_retry(failed, delay, now));
        let next = next.or_else(|stop| {
            self.state.may_fail_over(&failed.failure, error, stop)?;
            self.fail_over().map(|request| (request, Duration::ZERO))
        });
        if next.is_err() {
            self.state.trace_from_now(Names::new());
        }
        next
    }

    fn prepare_retry(
        &mut self,
        failed: &Failed<Res>,
        delay: Duration,
        now: Instant,
    ) -> Result<(Req, Duration), Stop> {
        let request = self.restore()?;
        let names = self.protocol.names(&request);
        let state = &mut *self.state;
        state.trace_from_now(names);
        if state.would_refuse(names, delay, now) {
            // The refusal will carry an error as its cause, but a reply would be lost.
            return match failed.result {
                Ok(_) => Err(Stop::Refused),
                Err(_) => {
                    state.decider().is_doomed = true;
                    Ok((request, Duration::ZERO))
                }
            };
        }
        let _span = state.telemetry.enter();
        state.decider().announce_retry(&failed.failure, delay);
        Ok((request, delay))
    }

    fn fail_over(&mut self) -> Result<Req, Stop> {
        let request = self.restore()?;
        self.service = self.later_services.pop().ok_or(Stop::Exhausted)?;
        self.is_ready = false;
        let (state, names) = (&mut *self.state, self.protocol.names(&request));
        state.trace_from_now(names);
        state.move_to_next_transport();
        if state.route.is_some() {
            let route = Route::new(&self.protocol, &request, &state.plan, state.transport());
            state.route = Some(Box::new(route));
        }
        Ok(request)
    }

    /// Comes late, because it takes a streamed body away from the previous attempt.
    fn restore(&self) -> Result<Req, Stop> {
        let restored = self
            .saved
            .as_ref()
            .and_then(|saved| self.protocol.restore(saved));
        restored.ok_or(Stop::NotReplayable)
    }

    /// Keeps a failure that is being retried, in case the retry is never sent.
    pub(super) fn keep_for_caller(&mut self, failed: Failed<Res>) {
        let failure = failed.failure.clone();
        let failed = self.keep_on_standby(failed);
        // A fallback's own fault, or its lack of room, is not what the call is recovering from.
        let is_fallbacks = failure.blames_fallback() || (failed.is_none() && failure.is_refusal());
        if let Some(failed) = failed {
            let result = failed
                .result
                .map_err(|error| with_cause(error, self.earlier.take()));
            // `RetryLayer` has no queue and no reload to stop it, so it frees a reply's connection at once.
            let is_needed = result.is_err() || self.state.role != Role::Retry;
            self.earlier = is_needed.then(|| Box::new(result));
        }
        let state = &mut *self.state;
        if std::mem::take(&mut self.is_ready) {
            release_readiness(&mut self.service);
        }

        let mut offer = state.offer.resumed();
        let decider = state.decider();
        if !is_fallbacks || decider.last_failure.is_none() {
            decider.last_failure = Some(failure);
        }
        decider.describe_attempt(&mut offer);
        state.deadline = decider.deadline;
        state.offer = offer;
        state.attempt.must_queue = true;
    }

    /// Ends the call in failure, and tells the layers further out not to repeat it.
    #[cold]
    pub(super) fn give_up(&mut self, failed: Failed<Res>, stop: Stop) -> Result<Res, Error> {
        let Failed {
            mut failure,
            mut result,
            endpoint,
            ..
        } = self.most_telling(failed);
        let state = &mut *self.state;
        let _span = state.telemetry.enter();
        if let Some(failover) = &mut state.failover {
            result = failover.fail(&failure, result, state.has_sent);
            failure = result
                .as_ref()
                .err()
                .map_or(failure, |error| error.failure().clone());
        }
        // A retry that has waited in vain leaves the caller with the real failure.
        if state.was_held_back(result.as_ref().err())
            && let Some(real) = state.decider().last_failure.take()
            && let Some(earlier) = self.earlier.take()
        {
            (failure, result) = (real, *earlier);
        }

        let tried_everything = state.failover.is_some() && failure.is_backends_own();
        let origin = state.record_failure(&failure, result.as_ref().err(), endpoint);
        let (account, report) = state
            .decider()
            .give_up(failure, origin, stop, tried_everything);
        state.progress = Progress::Ended;
        state.link.report(Account {
            ended_in_error: result.is_err(),
            ..account
        });
        if report.failure().is_exhausted() {
            Context::current().note_gave_up();
        }
        state.telemetry.end(Some(report.failure()));
        match &mut result {
            // A client in the same process would take a server's report for a nested call's.
            Ok(_) if state.plan.events.side() == Side::Server => {}
            Ok(response) => self.protocol.annotate(response, report.by(state.link.call)),
            Err(error) => *error.report_mut() = report,
        }
        result.map_err(|error| with_cause(error, self.earlier.take()))
    }

    /// Ends the one attempt of a layer that only holds calls back, and passes its result on.
    pub(super) fn pass_on(&mut self, verdict: Verdict<Res>) -> Result<Res, Error> {
        let result = match verdict {
            Ok(response) => Ok(self.succeed(response)),
            Err(mut failed) => {
                self.state.link.below = failed.below;
                // A retry layer further in knows more of the call than this one.
                if let Some(error) = failed
                    .result
                    .as_mut()
                    .err()
                    .filter(|it| it.stop().is_none())
                {
                    let (failure, at) = (&failed.failure, failed.endpoint.take());
                    error.report_mut().origin = self.state.record_failure(failure, Some(error), at);
                }
                failed.result
            }
        };
        self.state.progress = Progress::Ended;
        self.state.link.finish(result)
    }
}

/// Gives a refusal the real fault as its cause, so that the caller still sees that.
fn with_cause<Res>(error: Error, earlier: Option<Box<Result<Res, Error>>>) -> Error {
    match earlier.and_then(|earlier| earlier.err()?.into_source()) {
        Some(cause) if error.failure().is_refusal() => error.with_source(cause),
        _ => error,
    }
}

impl CallState {
    /// Asks the decider, and points the route at the next endpoint. Gives the sleep before a retry.
    fn decide_retry<Res>(&mut self, failed: &Failed<Res>, now: Instant) -> Result<Duration, Stop> {
        let is_pinned = self.decider().must_stay(&failed.failure, failed.below);
        if let Some(route) = &mut self.route {
            route.note_tried();
            route.is_pinned = is_pinned;
        }
        let (route, candidates) = (self.route.as_deref(), self.candidates(now));
        let elsewhere = route.and_then(|route| route.find_ready(candidates, 0..=route.furthest));
        let fallback = route.and_then(|route| route.find_ready(candidates, route.furthest + 1..));
        let alternatives = Alternatives {
            elsewhere: elsewhere.is_some(),
            fallback: fallback.is_some(),
            is_stranded: is_pinned
                && route
                    .and_then(Route::member)
                    .is_some_and(|it| it.is_unresolved),
            is_paced: failed.below.is_paced,
            was_at_fallback: route.is_some_and(|route| route.group() > 0),
        };

        let retry = match self
            .decider()
            .fail(&failed.failure, failed.below, alternatives, now)
        {
            Ok(retry) => retry,
            Err(stop) => return self.go_back(&failed.failure, stop, now),
        };
        let (delay, choice) = match retry {
            Retry::After(delay) => (delay, None),
            Retry::Elsewhere => (Duration::ZERO, elsewhere),
            Retry::FallBack => (Duration::ZERO, fallback),
        };
        match &mut self.route {
            Some(route) if choice.is_some() => route.choice = choice,
            Some(route) => route.start_over(),
            None => {}
        }
        Ok(delay)
    }

    /// Whether a breaker that refuses calls will still be open after `delay`.
    fn would_refuse(&self, names: Names<'_>, delay: Duration, now: Instant) -> bool {
        let refusing = self
            .breakers()
            .filter(|_| self.route.is_none() && self.waiting_breaker().is_none());
        let names = names.on(self.transport());
        let refusal = refusing.and_then(|chain| chain.check(names, self.link.call, now).err());
        refusal.is_some_and(|refusal| refusal.retry_after() > Some(delay))
    }

    /// Whether `error` ended a retry's wait, or is a reload's ban on that retry.
    pub(super) fn was_held_back(&self, error: Option<&Error>) -> bool {
        let is_banned = self.decider.as_ref().is_some_and(|it| it.is_retry_banned());
        match error.map(Error::kind) {
            Some(ErrorKind::Overloaded) => true,
            Some(ErrorKind::BreakerOpen) => self.waiting_breaker().is_some(),
            _ => is_banned,
        }
    }
}
