//! W3C trace context, between OpenTelemetry and the HTTP layers.

use std::any::Any;
use std::collections::HashMap;

use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::TraceContextExt;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tower_ballast::telemetry::Propagator;

const PARENT: &str = "traceparent";
const STATE: &str = "tracestate";

pub(crate) struct TraceContext;

// Entering a `tracing` span makes its OpenTelemetry context the current one, and a new span takes
// the current one as its parent.
impl Propagator for TraceContext {
    fn current(&self) -> Option<(String, String)> {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject(&mut headers);
        Some((
            headers.remove(PARENT)?,
            headers.remove(STATE).unwrap_or_default(),
        ))
    }

    fn resume(&self, traceparent: &str, tracestate: &str) -> Option<Box<dyn Any>> {
        let headers = [(PARENT, traceparent), (STATE, tracestate)];
        let headers =
            HashMap::from(headers.map(|(name, value)| (name.to_owned(), value.to_owned())));
        let (local, propagator) = (Context::current(), TraceContextPropagator::new());
        let remote = propagator.extract_with_context(&local, &headers);
        let trace_of = |context: &Context| context.span().span_context().trace_id();
        // They are equal if the header is malformed, or if a layer further out has read it.
        (trace_of(&remote) != trace_of(&local)).then(|| Box::new(remote.attach()) as _)
    }
}
