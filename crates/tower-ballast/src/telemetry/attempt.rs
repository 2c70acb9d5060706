//! The span and the metrics of one attempt.

use std::sync::Arc;

use tracing::Span;

use super::outcome::Outcome;
use super::{Events, spans};
use crate::event::Side;
use crate::outcome::Failure;
use crate::protocol::Names;

#[derive(Default)]
pub(crate) struct AttemptTelemetry {
    span: Option<Arc<Span>>,
    /// The attempt's number, or zero if there is nothing to end.
    number: u32,
}

impl AttemptTelemetry {
    #[inline(always)]
    pub(crate) fn begin<'a>(
        events: &Events,
        number: u32,
        is_traced: bool,
        names: impl FnOnce() -> Names<'a>,
    ) -> Self {
        // A server makes one attempt, which is the call.
        if events.side() == Side::Server {
            return Self::default();
        }
        let span = spans::wanted(is_traced, || Some(spans::attempt(number, names())));
        Self { span, number }
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<spans::Entered> {
        spans::enter(&self.span)
    }

    #[inline]
    pub(crate) fn succeed(&mut self, events: &Events) {
        self.end(events, Outcome::Ok, None);
    }

    /// `is_transient` is the policy's view, which may differ from the catalog's.
    pub(crate) fn fail(&mut self, events: &Events, failure: &Failure, is_transient: bool) {
        self.end(
            events,
            Outcome::of(Some(failure)),
            Some((failure, is_transient)),
        );
    }

    pub(crate) fn abandon(&mut self, events: &Events) {
        let (outcome, failure) = Outcome::of_drop();
        self.end(
            events,
            outcome,
            failure.as_ref().map(|f| (f, f.is_transient())),
        );
    }

    #[inline(always)]
    fn end(&mut self, events: &Events, outcome: Outcome, failure: Option<(&Failure, bool)>) {
        let (verdict, failure) = (failure, failure.map(|(failure, _)| failure));
        if let Some(span) = self.span.take() {
            verdict.inspect(|(failure, is_transient)| {
                spans::note_verdict(&span, failure, *is_transient)
            });
            outcome.write(&span, failure);
        }
        let number = std::mem::take(&mut self.number);
        if number > 0 && outcome != Outcome::Refused {
            events.with_meters(|meters| meters.count_attempt(number, failure));
        }
    }
}
