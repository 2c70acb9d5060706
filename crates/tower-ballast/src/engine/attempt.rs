//! The attempt in hand: its span, its permits and its time limit.

use tokio::time::Instant;
use tower::Service;

use super::Plan;
use super::start::Start;
use crate::breaker::BreakerPermit;
use crate::context::{Offer, within_deadline};
use crate::limit::Permits;
use crate::outcome::Error;
use crate::protocol::{Protocol, Stamp};
use crate::telemetry::AttemptTelemetry;
use crate::timeout::TimeLimit;

#[derive(Default)]
pub(super) struct Attempt {
    pub(super) limit: Option<TimeLimit>,
    pub(super) permits: Permits,
    pub(super) telemetry: AttemptTelemetry,
}

impl Attempt {
    pub(super) fn sent(&self) -> Option<Instant> {
        self.limit.map(|limit| limit.started)
    }

    pub(super) fn begin<S, P: Protocol<Req, Res>, Req, Res>(
        &mut self,
        start: &Start<S, P>,
        offer: Offer,
        request: &mut Req,
    ) {
        let names = || start.shared.names(start.protocol.names(request));
        self.telemetry =
            AttemptTelemetry::begin(&start.plan.events, offer.attempt, start.is_traced, names);
        start.protocol.stamp(request, Stamp::Attempt(offer.attempt));
    }

    /// Takes the breakers' permits, last, so that a probe's slot is never held in a queue. The
    /// attempt's own time limit starts here.
    pub(super) fn take_permit<S: Service<Req>, P: Protocol<Req, S::Response>, Req>(
        &mut self,
        is_guarded: bool,
        start: &Start<S, P>,
        plan: &Plan,
        offer: &mut Offer,
        deadline: Option<Instant>,
        request: &Req,
    ) -> Result<(), Error> {
        if is_guarded {
            self.limit = Some(TimeLimit::within(deadline, plan.attempt(), offer));
            let names = start.shared.names(start.protocol.names(request));
            self.permits.breaker =
                BreakerPermit::acquire(start.shared.breakers(plan), names, offer, deadline)?;
            offer.is_probe = false;
        }
        Ok(())
    }

    /// Whether a refused attempt may wait for its breaker instead. If so, this one is over.
    #[cold]
    pub(super) fn turns_back<S: Service<Req>, P: Protocol<Req, S::Response>, Req>(
        &mut self,
        start: &Start<S, P>,
        plan: &Plan,
        request: &Req,
        refusal: &Error,
    ) -> bool {
        let (chain, names) = (
            start.shared.waiting_breaker(plan),
            start.protocol.names(request),
        );
        let turns_back =
            chain.is_some_and(|chain| chain.is_worth_waiting_for(names, Instant::now()));
        if turns_back {
            self.permits.slot = None;
            self.telemetry.fail(&plan.events, refusal.failure(), false);
        }
        turns_back
    }

    pub(super) fn send<S: Service<Req>, P: Protocol<Req, S::Response>, Req>(
        &mut self,
        start: &Start<S, P>,
        plan: &Plan,
        offer: Offer,
        deadline: Option<Instant>,
        mut request: Req,
        service: &mut S,
    ) -> S::Future {
        let _span = self.telemetry.enter();
        if let Some(left) = self.limit.and_then(|limit| plan.time_to_stamp(&limit)) {
            start.protocol.stamp(&mut request, Stamp::TimeLeft(left));
        }
        let deadline = self.limit.map_or(deadline, |limit| limit.deadline);
        within_deadline(deadline, || offer.call(service, request))
    }
}
