//! Where a call went and where its time went, for its report and for the service's status.

use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::time::Instant;

use super::Role;
use super::state::CallState;
use crate::context::has_expired;
use crate::outcome::{Error, Failure, Origin, Report};
use crate::protocol::{Names, Served, StreamEnd};
use crate::status::{Causes, Destination, Kind, Recorder, Wait};

/// A success that waited less than this, at its own address, has nothing to tell its caller.
const BRIEF: Duration = Duration::from_millis(1);

#[derive(Clone, Default)]
pub(super) struct Timeline {
    /// The node that the request names, kept without allocating while the request is away.
    node: SmallVec<[u8; 64]>,
    pub(super) started: Option<Instant>,
    /// When the latest attempt was sent.
    pub(super) sent: Option<Instant>,
    /// The time that the failed attempts took.
    in_attempts: Duration,
    /// Where the latest of them went.
    pub(super) failed_at: Option<Arc<str>>,
}

impl Timeline {
    #[inline(always)]
    pub(super) fn name(&mut self, node: &str) {
        if !node.is_empty() {
            self.node.extend_from_slice(node.as_bytes());
        }
    }

    fn since_start(&self, now: Instant) -> Duration {
        self.started.map_or(Duration::ZERO, |started| now - started)
    }
}

impl CallState {
    fn destination(&self) -> Destination<'_> {
        let own = || str::from_utf8(&self.timeline.node).unwrap_or_default();
        let choice = self.route.as_ref().and_then(|route| route.choice.as_ref());
        let member = choice.and_then(|choice| choice.member.as_ref());
        Destination {
            node: member.map_or_else(own, |member| member.endpoint.node()),
            group: choice.map_or(0, |choice| choice.group),
            is_retry: self.offer.attempt > 1 && self.role != Role::Hedge,
        }
    }

    pub(super) fn endpoint(&self) -> Arc<str> {
        Names::new()
            .with_node(self.destination().node)
            .public_node()
            .into()
    }

    /// Counts the call's success, and gives what its caller cannot know of how it was served.
    #[inline(always)]
    pub(super) fn record_success(&self) -> Option<Served> {
        let (started, sent) = (self.timeline.started?, self.timeline.sent?);
        if self.role == Role::Limit {
            return None;
        }
        let choice = self.route.as_ref().and_then(|route| route.choice.as_ref());
        if let Some(recorder) = self.plan.events.recorder() {
            let (node, group) = choice.map_or((self.node, 0), |choice| (choice.node, choice.group));
            if self.offer.attempt > 1 || group > 0 || !recorder.count(node, sent) {
                recorder.time(node, self.destination(), started, sent);
            }
        }
        if (choice.is_none() && sent == started) || self.is_server() {
            return None;
        }
        let served = Served {
            endpoint: choice.and_then(|choice| Some(choice.member.as_ref()?.endpoint.clone())),
            waited: (sent - started).saturating_sub(self.timeline.in_attempts),
        };
        (served.endpoint.is_some() || served.waited >= BRIEF).then_some(served)
    }

    /// Counts a cut in the body of a success, for an attempt with no breaker's permit to do so.
    pub(super) fn watch_for_cut(&self) -> Option<StreamEnd> {
        if self.role == Role::Limit || self.is_server() || self.timeline.sent.is_none() {
            return None;
        }
        let (recorder, node) = (self.plan.events.recorder()?.clone(), self.endpoint());
        Some(StreamEnd::new(move |failure| {
            if let Some(failure) = failure {
                recorder.cut(&node, failure);
            }
        }))
    }

    /// Counts the failure of the attempt in hand, unless it was refused and so never sent.
    pub(super) fn record_failed_attempt(&mut self, failure: &Failure, error: Option<&Error>) {
        let Some(sent) = self.timeline.sent.filter(|_| !failure.is_refusal()) else {
            return;
        };
        // A limit that was added by hand further in may have held the attempt back.
        let held = error.map_or(Duration::ZERO, |error| error.report().waited());
        let now = Instant::now();
        let took = (now - sent).saturating_sub(held);
        self.timeline.in_attempts += took;
        self.timeline.failed_at = Some(self.endpoint());
        if let Some(recorder) = self
            .plan
            .events
            .recorder()
            .filter(|_| self.role != Role::Limit)
        {
            recorder.fail_attempt(self.destination(), failure, took, now);
        }
    }

    /// Counts the call's failure, and gives the facts for its report. `at` is where `failure` came from.
    pub(super) fn record_failure(
        &self,
        failure: &Failure,
        error: Option<&Error>,
        at: Option<Arc<str>>,
    ) -> Origin {
        let now = Instant::now();
        if let Some(recorder) = self
            .plan
            .events
            .recorder()
            .filter(|_| self.role != Role::Limit)
        {
            recorder.fail_call(failure, error, self.timeline.since_start(now), now);
        }
        self.origin(at, now, now)
    }

    /// The same for a call that ends in `error` with no attempt of its own, if nothing has counted it.
    pub(super) fn record_refusal(&self, error: &mut Error) {
        if !error.report().origin.is_known() {
            let at = self.timeline.failed_at.clone();
            error.report_mut().origin = self.record_failure(error.failure(), Some(error), at);
        }
    }

    /// Counts a call that was dropped.
    pub(super) fn record_cancellation(&mut self, cancelled: &Failure, in_flight: bool) -> Origin {
        let timeout = has_expired(self.deadline).then(|| Failure::from_code(Failure::TIMEOUT));
        let failure = timeout.as_ref().unwrap_or(cancelled);
        if in_flight {
            self.record_failed_attempt(failure, None);
        }
        self.record_failure(failure, None, self.timeline.failed_at.clone())
    }

    /// For a keyed call that ends while its work goes on. The work is counted when it ends.
    pub(super) fn origin_of_unfinished(&self) -> Origin {
        let now = Instant::now();
        self.origin(None, self.timeline.started.unwrap_or(now), now)
    }

    /// Names the endpoint that has just answered a call which had failed before.
    pub(super) fn locate_success(&self, report: Report) -> Report {
        let now = Instant::now();
        let origin = self.origin(None, self.timeline.sent.unwrap_or(now), now);
        Report { origin, ..report }
    }

    /// All the time up to `waited_until` that no attempt took was spent waiting.
    fn origin(&self, at: Option<Arc<str>>, waited_until: Instant, now: Instant) -> Origin {
        let waited = self.timeline.since_start(waited_until);
        Origin::new(
            &self.plan.events,
            // A request that has been given no endpoint yet may name a host that is never called.
            at.or_else(|| self.is_addressed().then(|| self.endpoint()))
                .filter(|_| !self.is_server()),
            self.timeline.since_start(now),
            waited.saturating_sub(self.timeline.in_attempts),
        )
    }

    fn is_addressed(&self) -> bool {
        let has_choice = self
            .route
            .as_ref()
            .is_some_and(|route| route.choice.is_some());
        has_choice || !self.plan.is_routed()
    }

    /// Counts the call among those that wait for `cause`, until what this gives is dropped.
    pub(super) fn record_wait(&self, cause: &'static str, now: Instant) -> Option<Wait> {
        let mut at = self.destination();
        if !self.is_addressed() {
            at.node = "";
        }
        Some(self.plan.events.recorder()?.wait(at, cause, now))
    }

    pub(super) async fn sleep_before_retry(&mut self, delay: Duration) {
        let _wait = self.record_wait(Recorder::BACKOFF, Instant::now());
        tokio::time::sleep(delay).await;
        self.note_time_passed();
    }

    pub(super) fn record_fallback(&self) {
        if let Some(recorder) = self.plan.events.recorder() {
            let code = self
                .last_failure()
                .map_or(Causes::PASSED_OVER, Failure::code);
            recorder.note(Kind::FallingBack, code, None);
        }
    }
}
