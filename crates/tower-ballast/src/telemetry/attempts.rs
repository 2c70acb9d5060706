//! The spans and the metrics of one call's attempts.

use std::sync::Arc;

use tracing::Span;
use tracing::span::EnteredSpan;

use super::call::{CallWatch, Outcome};
use super::meters::Meters;
use super::spans;
use crate::event::{Events, Role};
use crate::outcome::Failure;
use crate::protocol::Names;

/// What the retry layer carries for telemetry. It is empty unless somebody listens.
pub(crate) struct AttemptsWatch(Option<Watched>);

struct Watched {
    meters: Option<Arc<Meters>>,
    /// The attempt in flight, and its number.
    attempt: Option<(Span, u32)>,
    /// Only for a layer built by hand. A stack watches its calls from further out.
    call: Option<CallWatch>,
    last_failure: Option<Failure>,
}

impl AttemptsWatch {
    /// A server makes one attempt, which is the call.
    #[inline]
    pub(crate) fn is_wanted(events: &Events) -> bool {
        super::is_on() && events.role() != Role::Server
    }

    pub(crate) fn new(events: &Events, names: Names<'_>) -> Self {
        Self(Self::is_wanted(events).then(|| Watched::new(events, names)))
    }

    pub(crate) fn none() -> Self {
        Self(None)
    }

    pub(crate) fn enter_call(&self) -> Option<EnteredSpan> {
        Some(self.0.as_ref()?.call.as_ref()?.span.clone().entered())
    }

    /// Starts an attempt, and enters its span.
    pub(crate) fn begin_attempt<'a>(
        &mut self,
        number: u32,
        names: impl FnOnce() -> Names<'a>,
    ) -> Option<EnteredSpan> {
        self.0.as_mut()?.begin_attempt(number, names());
        self.enter_attempt()
    }

    pub(crate) fn enter_attempt(&self) -> Option<EnteredSpan> {
        Some(self.0.as_ref()?.attempt.as_ref()?.0.clone().entered())
    }

    /// `is_transient` is the policy's view, which may differ from the catalog's.
    pub(crate) fn end_attempt(
        &mut self,
        failure: Option<&Failure>,
        is_transient: impl FnOnce(&Failure) -> bool,
    ) {
        if let Some(watched) = &mut self.0 {
            watched.end_attempt(Outcome::of(failure), failure, failure.map(is_transient));
        }
    }

    /// Ends the call as its last attempt ended.
    pub(crate) fn end_call(&mut self) {
        if let Some(watched) = &mut self.0
            && let Some(call) = watched.call.take()
        {
            call.end(watched.last_failure.as_ref());
        }
    }
}

impl Watched {
    fn new(events: &Events, names: Names<'_>) -> Self {
        let by_hand = events.role() == Role::ByHand;
        Self {
            meters: events.meters(),
            attempt: None,
            call: by_hand.then(|| CallWatch::begin(events, names)).flatten(),
            last_failure: None,
        }
    }

    fn begin_attempt(&mut self, number: u32, names: Names<'_>) {
        let span = if spans::may_be_enabled() {
            spans::attempt(number, names)
        } else {
            Span::none()
        };
        self.attempt = Some((span, number));
    }

    fn end_attempt(
        &mut self,
        outcome: Outcome,
        failure: Option<&Failure>,
        transient: Option<bool>,
    ) {
        if self.call.is_some() {
            self.last_failure = failure.cloned();
        }
        let Some((span, number)) = self.attempt.take() else {
            return;
        };
        span.record("error.transient", transient);
        span.record(
            "ballast.effect",
            failure.map(|failure| failure.effect().as_str()),
        );
        outcome.write(&span, failure);
        if let Some(meters) = self.meters.as_ref().filter(|_| outcome != Outcome::Refused) {
            meters.count_attempt(number, failure);
        }
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        if self.attempt.is_some() {
            let (outcome, failure) = Outcome::of_drop();
            let failure = failure.as_ref();
            self.end_attempt(outcome, failure, failure.map(Failure::is_transient));
        }
    }
}
