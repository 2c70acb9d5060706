//! What an attempt holds from its admission until its body has ended.

use crate::breaker::BreakerPermit;
use crate::outcome::{Error, Failure};
use crate::protocol::{Protocol, StreamEnd};
use crate::telemetry::CallTelemetry;

/// Each settles when it is dropped.
#[derive(Default)]
pub(super) struct Permits {
    pub(super) breaker: Option<BreakerPermit>,
}

impl Permits {
    #[inline]
    pub(super) fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        if let Some(breaker) = &mut self.breaker {
            breaker.settle(failure, error);
        }
    }

    /// Ends a call whose head is good: now, or with its body if that is still to come.
    #[inline(always)]
    pub(super) fn succeed<Req, Res>(
        &mut self,
        telemetry: &mut CallTelemetry,
        protocol: &impl Protocol<Req, Res>,
        response: &mut Res,
    ) {
        if (self.breaker.is_some() || telemetry.is_on()) && protocol.is_streaming(response) {
            protocol.on_stream_end(response, std::mem::take(self).at_end_of_stream(telemetry));
        } else {
            self.settle(None, None);
            if telemetry.is_on() {
                telemetry.end(None);
            }
        }
    }

    fn at_end_of_stream(mut self, telemetry: &mut CallTelemetry) -> StreamEnd {
        self.breaker
            .iter_mut()
            .for_each(BreakerPermit::settle_probes);
        let count = telemetry.end_at_head();
        StreamEnd::new(move |failure| {
            self.settle(failure, None);
            count(failure);
        })
    }
}
