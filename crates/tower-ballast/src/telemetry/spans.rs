//! The spans of calls and attempts, and their fields.

use std::sync::Arc;

use tracing::field::Empty;
use tracing::level_filters::{LevelFilter, STATIC_MAX_LEVEL};
use tracing::{Level, Span, info_span};

use super::exporter;
use crate::context::Context;
use crate::outcome::{Failure, Report};
use crate::policy::Spans;
use crate::protocol::Names;
use crate::support::clip;

pub(super) const TARGET: &str = "tower_ballast";
const CALL: &str = "ballast.call";
pub(super) const ATTEMPT: &str = "ballast.attempt";

#[inline]
fn may_be_enabled() -> bool {
    Level::INFO <= STATIC_MAX_LEVEL && Level::INFO <= LevelFilter::current()
}

impl Spans {
    /// Whether a call that begins here has spans from its start.
    #[inline(always)]
    pub(crate) fn are_wanted(self) -> bool {
        may_be_enabled() && (self == Self::Always || (self == Self::Auto && has_an_audience()))
    }
}

fn has_an_audience() -> bool {
    #[cfg(feature = "http-core")]
    if super::propagation::propagator().is_some() {
        return true;
    }
    exporter::may_be_installed()
        || tracing::enabled!(target: TARGET, Level::DEBUG)
        || !Span::current().is_none()
}

/// The span that `make` gives, if a subscriber takes it. Only then is it worth allocating.
#[inline(always)]
pub(super) fn wanted(is_traced: bool, make: impl FnOnce() -> Option<Span>) -> Option<Arc<Span>> {
    if !is_traced {
        return None;
    }
    std::hint::cold_path();
    make().filter(|span| !span.is_disabled()).map(Arc::new)
}

/// Keeps a span entered. Unlike tracing's own guards, it neither borrows the span nor asks the
/// subscriber to clone it.
pub(crate) struct Entered(Arc<Span>);

#[inline]
pub(super) fn enter(span: &Option<Arc<Span>>) -> Option<Entered> {
    let span = span.clone()?;
    span.with_subscriber(|(id, subscriber)| subscriber.enter(id));
    Some(Entered(span))
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.0
            .with_subscriber(|(id, subscriber)| subscriber.exit(id));
    }
}

fn named(name: &str) -> Option<&str> {
    Some(clip(name)).filter(|name| !name.is_empty())
}

pub(super) fn call(service: &str, names: Names<'_>) -> Span {
    let probe = exporter::probe();
    info_span!(
        target: TARGET,
        CALL,
        ballast.service = named(service),
        ballast.operation = named(names.operation),
        ballast.stage = named(names.stage),
        run.id = Context::current().run_id().map(clip),
        log.probe = probe,
        ballast.outcome = Empty,
        ballast.stop = Empty,
        ballast.effect = Empty,
        "error.type" = Empty,
        error.category = Empty,
        otel.status_code = Empty,
    )
}

pub(super) fn attempt(number: u32, names: Names<'_>) -> Span {
    // Numbers are signed, because OpenTelemetry would make text of the others.
    info_span!(
        target: TARGET,
        ATTEMPT,
        otel.kind = "client",
        retry.attempt_number = i64::from(number),
        retry.tier = i64::from(Context::current().tier()),
        ballast.node = named(names.public_node()),
        ballast.transport = named(names.transport),
        ballast.outcome = Empty,
        ballast.effect = Empty,
        "error.type" = Empty,
        error.category = Empty,
        error.transient = Empty,
        otel.status_code = Empty,
        http.request.method = Empty,
        http.request.resend_count = Empty,
        http.response.status_code = Empty,
        server.address = Empty,
        server.port = Empty,
        url.full = Empty,
    )
}

/// Marks a span as failed. An error's message may hold anything, so only its code is written.
pub(super) fn note_failure(span: &Span, failure: &Failure) {
    let code = clip(failure.code());
    span.record("error.type", code.strip_prefix("HTTP_").unwrap_or(code));
    span.record("error.category", failure.category().as_str());
    span.record("otel.status_code", "error");
}

pub(super) fn note_give_up(report: &Report) {
    if let Some(span) = current(CALL) {
        span.record("ballast.stop", report.stop().map(|stop| stop.as_str()));
        span.record("ballast.effect", report.effect().as_str());
    }
}

pub(super) fn note_verdict(span: &Span, failure: &Failure, is_transient: bool) {
    span.record("error.transient", is_transient);
    span.record("ballast.effect", failure.effect().as_str());
}

/// The current span, if it is ours and has that name.
#[inline]
pub(super) fn current(name: &str) -> Option<Span> {
    may_be_enabled().then(Span::current).filter(|span| {
        span.metadata()
            .is_some_and(|span| span.name() == name && span.target() == TARGET)
    })
}
