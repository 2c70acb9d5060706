//! One attempt: sending it, waiting for its result, and judging that.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use pin_project::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::RunningCall;
use super::state::{CallState, Progress};
use super::upload::Upload;
use crate::admission::Permits;
use crate::context::within_deadline;
use crate::governance::Governed;
use crate::outcome::{Account, BoxError, Category, Error, Failure};
use crate::protocol::{Protocol, Stamp, judge};
use crate::support::Internal;
use crate::telemetry::AttemptTelemetry;
use crate::timeout::{TimeLimit, Timer};

/// What the attempt in hand has gathered on its way.
#[derive(Default)]
pub(super) struct Attempt {
    /// Something is known to stand in its way.
    pub(super) must_queue: bool,
    /// A waiting breaker has chosen it to try the backend.
    pub(super) is_probe: bool,
    /// It was throttled, and its account's pace will hold the retry back.
    is_paced: bool,
    pub(super) permits: Permits,
    pub(super) governed: Option<Box<Governed>>,
    pub(super) telemetry: AttemptTelemetry,
    /// Set where a rule needs it, since reading the clock is much of a call's cost.
    pub(super) sent: Option<Instant>,
    pub(super) limit: Option<TimeLimit>,
    pub(super) upload: Option<Box<Upload>>,
}

/// The inner service's future, with the timer that ends it.
#[pin_project]
pub(super) struct InFlight<F> {
    #[pin]
    future: Option<F>,
    timer: Timer,
}

impl<F> InFlight<F> {
    pub(super) fn cancel(self: Pin<&mut Self>) {
        self.project().future.set(None);
    }
}

/// A successful response, or how the attempt failed.
pub(super) type Verdict<Res> = Result<Res, Box<Failed<Res>>>;

pub(super) struct Failed<Res> {
    pub(super) failure: Failure,
    /// An error, or a response that the protocol calls a failure.
    pub(super) result: Result<Res, Error>,
    /// Where the latest attempt went.
    pub(super) endpoint: Option<Arc<str>>,
    /// What layers further in have said of the attempt.
    pub(super) below: Account,
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Writes the time left into the request, and calls the inner service.
    #[inline]
    pub(super) fn send(&mut self, mut request: Req) -> InFlight<F> {
        let state = &mut *self.state;
        let _span = state.attempt.telemetry.enter();
        let limit = state.attempt.limit;
        if let Some(left) = limit.and_then(|limit| state.plan.time_to_stamp(&limit)) {
            self.protocol.stamp(&mut request, Stamp::TimeLeft(left));
        }
        if let (Some(limit), Some(idle)) = (limit, state.plan.idle())
            && let Some(progress) = self.protocol.watch_upload(&mut request, idle, Internal)
        {
            state.begin_upload(progress, limit);
        }
        state.progress = Progress::InFlight;
        state.has_sent = true;
        self.is_ready = false;
        let deadline = limit.map_or(state.deadline, |limit| limit.deadline);
        InFlight {
            future: Some(within_deadline(deadline, || {
                state.attempt_offer().call(&mut self.service, request)
            })),
            timer: Timer::default(),
        }
    }

    /// Waits for the attempt's result, within its time limit, and judges it.
    pub(super) fn receive(
        &mut self,
        mut in_flight: Pin<&mut InFlight<F>>,
    ) -> impl Future<Output = Verdict<Res>> {
        poll_fn(move |cx| {
            let result = ready!(self.poll_result(in_flight.as_mut(), cx));
            in_flight.as_mut().cancel();
            Poll::Ready(self.judge(result))
        })
    }

    #[inline(always)]
    fn poll_result(
        &mut self,
        in_flight: Pin<&mut InFlight<F>>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<Res, Error>> {
        let (state, this) = (&mut *self.state, in_flight.project());
        state.follow_upload();
        let _span = state.attempt.telemetry.enter();
        let Some(limit) = &state.attempt.limit else {
            let future = this.future.as_pin_mut().expect("polled after completion");
            return within_deadline(state.deadline, || state.link.poll(future, cx));
        };
        let timer = |at, cx: &mut task::Context<'_>| this.timer.poll_until(at, cx);
        let events = &state.plan.events;
        let mut result = ready!(limit.poll(this.future, &mut state.link, timer, events, cx));
        if let (Ok(response), Some(limit)) = (&mut result, limit.of_stream(state.plan.idle())) {
            self.protocol.limit_stream(response, limit);
        }
        Poll::Ready(result)
    }

    /// Classifies a result or a refusal. A failed attempt is settled here, and a success later.
    #[inline]
    pub(super) fn judge(&mut self, mut result: Result<Res, Error>) -> Verdict<Res> {
        self.state.progress = Progress::Waiting;
        let failure = judge(&self.protocol, &mut result);
        if let Ok(response) = &result {
            self.state.attempt.is_paced = self.note_quota_left(response, failure.as_ref());
        }
        match (failure, result) {
            (None, Ok(response)) => Ok(response),
            (failure, result) => Err(self.fail(failure.expect("an error is a failure"), result)),
        }
    }

    #[cold]
    fn fail(&mut self, mut failure: Failure, result: Result<Res, Error>) -> Box<Failed<Res>> {
        self.find_traits_of_failure(&failure);
        let state = &mut *self.state;
        if let (Ok(response), Some(_)) = (&result, state.link.below.repeat) {
            // A retry layer further in has put its report on the reply, which is no nested call's.
            let as_own = state.link.lend(|| self.protocol.classify(Ok(response)));
            failure = as_own.unwrap_or(failure);
        }
        let failure = state.blame_fallback(failure);
        state.refund_tokens(&failure);
        state.record_failed_attempt(&failure, result.as_ref().err());
        let was_probe = state.attempt.is_probe;
        let is_paced = state.settle_failure(&failure, result.as_ref().err());
        let mut below = std::mem::take(&mut state.link.below);
        below.is_paced |= is_paced || was_probe;
        Box::new(Failed {
            endpoint: state.timeline.failed_at.clone(),
            failure,
            result,
            below,
        })
    }

    /// Starts the watch on kinds of call. The first failures were sent before it, so their traits
    /// come from the saved request, if there is one.
    fn find_traits_of_failure(&mut self, failure: &Failure) {
        let is_trouble = failure.counts_against_backend()
            || failure.is_throttle()
            || failure.category() == Category::Warmup;
        let Some(sent) = self.state.attempt.sent.filter(|_| is_trouble) else {
            return;
        };
        let (plan, now) = (&self.state.plan, Instant::now());
        plan.nodes.watch.renew(now - sent, now);
        if failure.is_throttle() {
            let hint = failure
                .hint()
                .unwrap_or_default()
                .min(plan.limits.max_hint());
            plan.nodes.watch.note_throttle(hint, now);
        }
        let saved = self.saved.as_ref().filter(|_| self.state.traits.is_none());
        if let Some(request) = saved.and_then(|saved| self.protocol.duplicate(saved)) {
            self.find_traits(&request);
        }
        if let Some(traits) = &self.state.traits {
            self.state.attempt.permits.set_traits(traits);
        }
    }
}

impl CallState {
    /// Tells all that learn from a failure. Says whether a learned rate or an open breaker will pace
    /// the retry.
    fn settle_failure(&mut self, failure: &Failure, error: Option<&Error>) -> bool {
        let (mut attempt, plan) = (std::mem::take(&mut self.attempt), &self.plan);
        let span = attempt.telemetry.enter();
        let mut is_paced = attempt.is_paced;
        if attempt.is_paced {
            // The throttle is about one account, and there is no rate to learn for the node.
            attempt.permits.slot = None;
        } else if let (Some(sent), None) = (attempt.sent, &attempt.permits.slot) {
            let (node, call) = (self.attempt_node(), self.traits.as_deref());
            is_paced = plan
                .nodes
                .wake_limits(node, &plan.limits, failure, call, sent);
        }
        // An attempt that was refused here was not sent, and gives its permits back.
        if attempt.sent.is_some() {
            is_paced |= attempt.permits.settle(Some(failure), error);
        }
        drop(span);
        if let Some(governed) = &mut attempt.governed {
            governed.close(Some(failure), error);
        }
        let is_transient = plan.settings.retry.is_transient(failure);
        attempt.telemetry.fail(&plan.events, failure, is_transient);
        is_paced
    }
}
