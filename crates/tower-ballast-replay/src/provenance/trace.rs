//! The spans of runs and attempts, and the link from a replay to the original's trace.

use opentelemetry::{
    SpanId, TraceFlags, TraceId,
    trace::{SpanContext, TraceContextExt, TraceState},
};
use tracing::{Span, field::Empty, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::record::{Cause, Record, State, Trace};

pub(crate) fn run_span(record: &Record) -> Span {
    let (run_id, job) = (record.id.as_str(), record.plan.job.name.as_str());
    if record.replay.is_none() {
        return info_span!(
            "ballast.run",
            run.id = run_id,
            job.name = job,
            run.state = Empty
        );
    }
    info_span!(
        "ballast.replay",
        run.id = run_id,
        job.name = job,
        run.state = Empty,
        replay.original_run_id = Empty,
        replay.reason = Empty,
        replay.governance_approval = Empty,
        replay.delta_ok = Empty,
    )
}

/// Writes how the run stands on its span.
pub(crate) fn conclude(span: &Span, record: &Record) {
    span.record("run.state", record.state.to_string());
    let Some(replay) = &record.replay else { return };
    let approval = match record.approvals.last() {
        None => "not-required",
        Some(approval) if approval.by.is_none() => "pending",
        Some(approval) => &approval.request.digest,
    };
    span.record("replay.original_run_id", &replay.original);
    span.record("replay.reason", &replay.reason);
    span.record("replay.governance_approval", approval);
    // A complete replay that compared nothing has none, since false would say that it diverged.
    let unless_complete = (record.state != State::Complete).then_some(false);
    span.record("replay.delta_ok", record.delta_ok().or(unless_complete));
}

pub(crate) fn attempt_span(step: &str, number: u32, tier: u8) -> Span {
    info_span!(
        "ballast.step",
        step.name = step,
        retry.attempt_number = i64::from(number),
        retry.tier = i64::from(tier),
        error.category = Empty,
        error.transient = Empty,
        otel.status_code = Empty,
    )
}

pub(crate) fn fail(span: &Span, cause: &Cause) {
    span.record("otel.status_code", "error");
    span.record("error.category", cause.category.name());
    span.record("error.transient", cause.category.tier() < 3);
}

/// The span's ids, if it is being exported.
pub(crate) fn ids(span: &Span) -> Option<Trace> {
    let context = span.context().span().span_context().clone();
    context.is_valid().then(|| Trace {
        trace_id: context.trace_id().to_string(),
        span_id: context.span_id().to_string(),
    })
}

pub(crate) fn link(span: &Span, earlier: &Trace) {
    if let (Ok(trace_id), Ok(span_id)) = (
        TraceId::from_hex(&earlier.trace_id),
        SpanId::from_hex(&earlier.span_id),
    ) {
        span.add_link(SpanContext::new(
            trace_id,
            span_id,
            TraceFlags::SAMPLED,
            true,
            TraceState::NONE,
        ));
    }
}
