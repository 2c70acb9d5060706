//! The span and the metrics of one call.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::Span;

use super::meters::CallSeries;
use super::outcome::Outcome;
use super::{Events, spans};
use crate::event::Side;
use crate::outcome::Failure;
use crate::protocol::Names;

/// Empty unless somebody listens. It ends the call when it is dropped, if nothing did before.
#[derive(Default)]
pub(crate) struct CallTelemetry {
    span: Option<Arc<Span>>,
    series: Option<Arc<CallSeries>>,
    /// When the call was first polled.
    pub(crate) started: Option<Instant>,
}

impl CallTelemetry {
    #[inline(always)]
    pub(crate) fn begin(events: &Events, names: Names<'_>, is_traced: bool) -> Self {
        let series = events.with_meters(|meters| meters.begin_call(events.side(), names.operation));
        Self {
            span: Self::span(events, names, is_traced),
            series,
            started: None,
        }
    }

    #[inline(always)]
    fn span(events: &Events, names: Names<'_>, is_traced: bool) -> Option<Arc<Span>> {
        // A server's span is made further out, where the request's headers are known.
        spans::wanted(is_traced, || {
            (events.side() != Side::Server).then(|| spans::call(events.service(), names))
        })
    }

    /// Gives its span to a call that began without.
    pub(crate) fn trace_from_now(&mut self, events: &Events, names: Names<'_>) {
        self.span = Self::span(events, names, true);
    }

    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.span.is_some() || self.series.is_some()
    }

    #[inline]
    pub(crate) fn enter(&self) -> Option<spans::Entered> {
        spans::enter(&self.span)
    }

    pub(crate) fn span_or_none(&self) -> Span {
        self.span.as_deref().cloned().unwrap_or_else(Span::none)
    }

    pub(crate) fn end(&mut self, failure: Option<&Failure>) {
        self.record(Outcome::of(failure), failure);
    }

    /// Ends the span and the time of a call whose good head has come. What this gives counts the
    /// outcome, when the body has ended.
    pub(crate) fn end_at_head(&mut self) -> impl FnOnce(Option<&Failure>) + use<> {
        let series = self.stop(Outcome::Ok, None);
        |failure| {
            series
                .into_iter()
                .for_each(|series| series.count_stream(failure))
        }
    }

    #[cold]
    fn abandon(&mut self) {
        let (outcome, failure) = Outcome::of_drop();
        self.record(outcome, failure.as_ref());
    }

    fn record(&mut self, outcome: Outcome, failure: Option<&Failure>) {
        if let Some(series) = self.stop(outcome, failure) {
            series.count(outcome, failure);
        }
    }

    fn stop(&mut self, outcome: Outcome, failure: Option<&Failure>) -> Option<Arc<CallSeries>> {
        if let Some(span) = self.span.take() {
            outcome.write(&span, failure);
        }
        let series = self.series.take()?;
        series.stop(self.started.map(|at| at.elapsed()).unwrap_or_default());
        Some(series)
    }
}

impl Drop for CallTelemetry {
    #[inline]
    fn drop(&mut self) {
        if self.is_on() {
            self.abandon();
        }
    }
}
