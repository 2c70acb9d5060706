//! The seam between HTTP's trace headers and whatever keeps the traces.

use std::any::Any;
use std::sync::OnceLock;

static PROPAGATOR: OnceLock<Box<dyn Propagator>> = OnceLock::new();

/// Converts between spans and W3C trace context. `tower-ballast-otel` has the one for OpenTelemetry.
pub trait Propagator: Send + Sync + 'static {
    /// The `traceparent` and `tracestate` of the current span, if it is part of a trace.
    fn current(&self) -> Option<(String, String)>;

    /// Makes spans that are created on this thread children of a remote span, until the result is
    /// dropped. The values are a request's own, and may be malformed.
    fn resume(&self, traceparent: &str, tracestate: &str) -> Option<Box<dyn Any>>;
}

/// Makes HTTP clients write trace headers, and servers read them. Until then both leave the headers
/// alone. Returns `false`, and changes nothing, if the process already has a propagator.
pub fn set_propagator(propagator: impl Propagator) -> bool {
    PROPAGATOR.set(Box::new(propagator)).is_ok()
}

#[inline]
pub(super) fn propagator() -> Option<&'static dyn Propagator> {
    PROPAGATOR.get().map(|propagator| &**propagator)
}
