//! Keeps a fallback from costing a call: one that fails there goes back to its first group.

use std::time::Duration;

use tokio::time::Instant;
use tower::Service;

use super::RunningCall;
use super::attempt::Failed;
use super::state::CallState;
use crate::outcome::{BoxError, Error, ErrorKind, Failure, Stop};
use crate::protocol::{FallbackGroup, Protocol};

/// How long a call that a fallback has rejected waits for the first group's open breaker.
const SECOND_OPINION: Duration = Duration::from_secs(5);

/// The failure that the caller gets if no group does better.
pub(super) struct Standby<Res> {
    failed: Failed<Res>,
    /// A fallback has rejected the request itself, which says more than any outage.
    is_answer: bool,
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Takes over a failure of a call that has turned to its fallbacks, and gives any other back.
    pub(super) fn keep_on_standby(&mut self, failed: Failed<Res>) -> Option<Failed<Res>> {
        let (failure, route) = (&failed.failure, self.state.route.as_ref());
        if !route.is_some_and(|route| route.has_fallen_back()) {
            return Some(failed);
        }
        if failure.blames_fallback() || failure.is_refusal() {
            return None;
        }
        // A reply that is still streaming holds a connection.
        if (failed.result.as_ref()).is_ok_and(|reply| self.protocol.is_streaming(reply)) {
            return Some(failed);
        }
        self.earlier = None;
        if !self.standby.as_ref().is_some_and(|it| it.is_answer) {
            let is_answer = failure.is_rejection() && !failure.is_backends_own();
            self.standby = Some(Box::new(Standby { failed, is_answer }));
        }
        None
    }

    /// The last failure, unless the one on standby tells the caller more.
    pub(super) fn most_telling(&mut self, last: Failed<Res>) -> Failed<Res> {
        let Some(standby) = self.standby.take() else {
            return last;
        };
        let error = last.result.as_ref().err();
        let found_no_way = self.state.was_held_back(error)
            || error
                .is_some_and(|it| matches!(it.kind(), ErrorKind::BreakerOpen | ErrorKind::Paused));
        let is_answer =
            last.failure.is_rejection() || error.map(Error::kind) == Some(ErrorKind::Denied);
        let says_less = last.failure.blames_fallback()
            || (found_no_way && self.earlier.is_none())
            || (standby.is_answer && !is_answer);
        if says_less { standby.failed } else { last }
    }
}

impl CallState {
    /// The fallback that the attempt in hand goes to, and its URL.
    fn fallback(&self) -> Option<(&FallbackGroup, &str)> {
        let endpoint = &self.route.as_ref()?.member()?.endpoint;
        Some((endpoint.fallback_group()?, endpoint.url()))
    }

    /// Renames a failure that is the fault of a fallback's own set-up, and rests that fallback.
    pub(super) fn blame_fallback(&self, failure: Failure) -> Failure {
        let Some((group, url)) = self.fallback() else {
            return failure;
        };
        let has_own_key = !group.headers.is_empty() || group.query.is_some();
        let is_about_key = failure.is_about_key() && (has_own_key || !group.gets_credentials);
        if !is_about_key && !failure.blames_fallback() {
            return failure;
        }
        // A key of its own fails every call. Anything else may be about this model or route alone.
        let calls = self
            .demand
            .account
            .filter(|_| !(is_about_key && has_own_key));
        if let Some(rest) = group.rests.begin(calls, Instant::now()) {
            let (service, code) = (self.plan.events.service(), failure.code());
            let why = match is_about_key {
                true => "it rejects its key, or its credit is spent",
                false => "it lacks the model or the route, or may not use it",
            };
            tracing::warn!(
                service,
                fallback = url,
                code,
                "resting this fallback for {rest:?}: {why}"
            );
        }
        match is_about_key {
            true => {
                Failure::from_code(Failure::FALLBACK_UNAUTHORIZED).with_effect(failure.effect())
            }
            false => failure,
        }
    }

    /// Where `stop` is the fallbacks' doing, gives the first group the attempts that it would have had
    /// without them. Gives the sleep before the next.
    pub(super) fn go_back(
        &mut self,
        failure: &Failure,
        stop: Stop,
        now: Instant,
    ) -> Result<Duration, Stop> {
        let is_at_fallback = self.fallback().is_some();
        let may_leave = self.route.as_ref().is_some_and(|route| !route.is_pinned);
        let has_lost_attempts = stop == Stop::Attempts && self.decider().fallback_attempts > 0;
        if !may_leave || !(is_at_fallback || has_lost_attempts) || self.decider().is_retry_banned()
        {
            return Err(stop);
        }
        let delay = match self.decider().resume_first_group(now) {
            Err(own_stop) if failure.blames_fallback() => Err(own_stop),
            other => other.map_err(|_| stop),
        }?;
        if let Some(route) = &mut self.route {
            route.close_fallbacks();
            if failure.is_rejection() && !failure.is_backends_own() {
                route.answer_by = Some(now + delay + SECOND_OPINION);
            }
        }
        Ok(delay)
    }
}
