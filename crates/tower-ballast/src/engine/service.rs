//! What a service that runs on the engine holds, and how it starts a call.

use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::attempts::Attempts;
use super::call::{CallFuture, Claimed};
use super::form::RetryOnly;
use super::plan::{CurrentPlans, Plans};
use super::shared::SharedService;
use super::start::Start;
use crate::context::{self, Context, Link};
use crate::event::Side;
use crate::idempotency::{KeyPlan, Refusal};
use crate::outcome::{BoxError, Error};
use crate::protocol::Protocol;
use crate::telemetry::CallTelemetry;

#[derive(Clone, Debug)]
pub(crate) struct Engine<S, P> {
    pub(crate) inner: S,
    protocol: P,
    plans: Arc<Plans>,
    shared: Arc<SharedService<S>>,
}

impl<S, P> Engine<S, P> {
    pub(crate) fn new(
        inner: S,
        protocol: P,
        plans: CurrentPlans,
        transport: Option<Arc<str>>,
        waits_for_ready: bool,
    ) -> Self {
        Self {
            inner,
            protocol,
            plans: plans.get(),
            shared: Arc::new(SharedService::new(plans, transport, waits_for_ready)),
        }
    }
}

impl<S: Clone, P> Engine<S, P> {
    #[inline]
    pub(crate) fn poll_ready<Req>(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
    {
        if self.shared.waits_for_ready {
            context::withdraw_offer();
            return Poll::Ready(Ok(()));
        }
        context::poll_ready(&mut self.inner, cx)
    }

    /// A call of the service `Owner`, with only its attempts.
    #[inline(always)]
    pub(crate) fn retry<Owner, Req>(
        &mut self,
        request: Req,
    ) -> Attempts<S, S::Future, P, Req, P::Saved, RetryOnly>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        let (start, telemetry) = self.start::<Owner, _, _>(&request);
        Attempts::begin(
            start,
            Context::current(),
            telemetry,
            request,
            &mut self.inner,
        )
    }

    /// A whole call of the service `Owner`. `claim` says what a plan with keys does with the request.
    #[inline(always)]
    pub(crate) fn call<Owner, Req>(
        &mut self,
        request: Req,
        claim: impl FnOnce(
            &Arc<KeyPlan>,
            &P,
            &Req,
        ) -> Option<Result<Claimed<S, P, Req, S::Response>, Refusal>>,
    ) -> CallFuture<S, S::Future, P, Req, S::Response, P::Saved>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        let (mut start, telemetry) = self.start::<Owner, _, _>(&request);
        if start.plan.events.side() != Side::ByHand {
            start.offer.restrict();
        }
        let key = start
            .plan
            .keys
            .as_ref()
            .and_then(|keys| claim(keys, &self.protocol, &request));
        CallFuture::begin(start, telemetry, key, request, &mut self.inner)
    }

    #[inline(always)]
    fn start<Owner, Req, Res>(&mut self, request: &Req) -> (Start<S, P>, CallTelemetry)
    where
        P: Protocol<Req, Res>,
    {
        let (link, mut offer) = Link::join::<Owner>();
        if self.plans.is_outdated() {
            std::hint::cold_path();
            self.plans = self.shared.plans.get();
        }
        self.shared.fill(&self.inner);
        let names = self.protocol.names(request);
        let plan = self.plans.of(names.operation).clone();
        let is_traced = plan.spans.are_wanted();
        let telemetry = CallTelemetry::begin(&plan.events, names, is_traced, &mut offer);
        let start = Start {
            plan,
            shared: self.shared.clone(),
            protocol: self.protocol.clone(),
            link,
            offer,
            is_traced,
            slot: None,
        };
        (start, telemetry)
    }
}
