//! What an attempt holds from its admission until its body has ended.

use std::sync::Arc;

use tokio::time::Instant;

use crate::balance::LoadGuard;
use crate::breaker::BreakerPermit;
use crate::limit::Slot;
use crate::outcome::{Error, Failure};
use crate::protocol::{Protocol, StreamEnd, Traits};
use crate::quota::{PacePermit, QuotaPermit};
use crate::telemetry::CallTelemetry;

/// Each settles when it is dropped.
#[derive(Default)]
pub(crate) struct Permits {
    pub(crate) breaker: Option<BreakerPermit>,
    pub(crate) slot: Option<Box<Slot>>,
    pub(crate) load: Option<Box<LoadGuard>>,
    pub(crate) quota: Option<Box<QuotaPermit>>,
    pub(crate) pace: Option<Box<PacePermit>>,
}

impl Permits {
    /// For an attempt whose traits were not known when it was admitted.
    pub(crate) fn set_traits(&mut self, traits: &Arc<Traits>) {
        self.breaker.iter_mut().for_each(|it| it.set_traits(traits));
        self.slot.iter_mut().for_each(|it| it.set_traits(traits));
    }

    #[inline]
    pub(crate) fn note_sent(&mut self, now: Instant) {
        if let Some(quota) = &mut self.quota {
            quota.note_sent();
        }
        if let Some(pace) = &mut self.pace {
            pace.note_sent(now);
        }
        if let Some(slot) = &mut self.slot {
            slot.note_sent(now);
        }
    }

    /// Ends the attempt, and says whether a learned rate or an open breaker will pace its retry.
    #[inline(always)]
    pub(crate) fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) -> bool {
        if let Some(breaker) = &mut self.breaker {
            breaker.settle(failure, error);
        }
        if self.quota.is_some() {
            self.quota = None;
        }
        if let Some(mut load) = self.load.take() {
            load.learn(failure);
        }
        let is_rate_paced = self.slot.take().is_some_and(|mut slot| slot.learn(failure));
        is_rate_paced
            || (self.breaker.as_ref().zip(failure))
                .is_some_and(|(it, failure)| it.paces_retry(failure))
    }

    /// Ends a call whose head is good: now, or with its body if that is still to come.
    #[inline(always)]
    pub(crate) fn succeed<Req, Res>(
        &mut self,
        telemetry: &mut CallTelemetry,
        protocol: &impl Protocol<Req, Res>,
        response: &mut Res,
    ) {
        let holds_any = self.breaker.is_some()
            || self.slot.is_some()
            || self.load.is_some()
            || self.quota.is_some();
        if (holds_any || telemetry.is_on()) && protocol.is_streaming(response) {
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
        // Latency is measured to the head.
        if let Some(slot) = &mut self.slot {
            slot.learn(None);
        }
        self.load.iter_mut().for_each(|load| load.learn(None));
        let count = telemetry.end_at_head();
        StreamEnd::new(move |failure| {
            if let (Some(failure), Some(breaker)) = (failure, &self.breaker) {
                breaker.note_cut(failure);
            }
            self.settle(failure, None);
            count(failure);
        })
    }

    /// Ends an attempt that another has beaten, which is no evidence against its node.
    pub(crate) fn withdraw(&mut self) {
        drop(
            std::mem::take(self)
                .breaker
                .map(BreakerPermit::ignoring_drop),
        );
    }
}
