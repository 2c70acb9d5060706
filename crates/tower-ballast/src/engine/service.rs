//! What a service that runs on the engine holds, and how it starts a call.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::attempts::Attempts;
use super::form::RetryOnly;
use super::future::{CallFuture, First, Guard, TimedGuard};
use super::guarded::{Claimed, WholeCall};
use super::plan::CurrentPlans;
use super::shared::{BoundPlans, SharedService};
use super::start::Start;
use super::{Plan, Safety};
use crate::breaker::BreakerPass;
use crate::context::{self, Context, Link, Offer, within_deadline};
use crate::endpoint::NodeId;
use crate::idempotency::{KeyPlan, Refusal};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, Stamp};
use crate::telemetry::{CallTelemetry, recorder_id};
use crate::timeout::{TimeLimit, Timer};

pub(crate) type RetryFuture<S, F, P, Req, Saved> =
    CallFuture<S, F, P, Req, Saved, (), Attempts<S, F, P, Req, Saved, RetryOnly>>;
pub(crate) type StackFuture<S, F, P, Req, Res, Saved> =
    CallFuture<S, F, P, Req, Saved, TimedGuard, WholeCall<S, F, P, Req, Res, Saved>>;

type Key<S, P, Req, Res> = Option<Result<Claimed<S, P, Req, Res>, Refusal>>;

#[derive(Clone, Debug)]
pub(crate) struct Engine<S, P> {
    pub(crate) inner: S,
    protocol: P,
    bound: Arc<BoundPlans<S>>,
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
            bound: BoundPlans::now_in_force(Arc::new(SharedService::new(
                plans,
                transport,
                waits_for_ready,
            ))),
        }
    }
}

impl<S: Clone, P> Engine<S, P> {
    #[inline]
    pub(crate) fn poll_ready<Req>(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
    {
        if self.bound.shared.waits_for_ready {
            context::withdraw_offer();
            return Poll::Ready(Ok(()));
        }
        context::poll_ready(&mut self.inner, cx)
    }

    /// A call of the service `Owner`, with only its attempts.
    #[inline(always)]
    pub(crate) fn retry<Owner, Req>(
        &mut self,
        mut request: Req,
    ) -> RetryFuture<S, S::Future, P, Req, P::Saved>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        self.bound.shared.fill(&self.inner);
        let ((link, mut offer), plan) = (Link::join::<Owner>(), self.bound.plans.at(usize::MAX));
        let node = plan.nodes.id(self.protocol.names(&request).node);
        let is_traced = plan.settings.telemetry.spans.are_wanted();
        // The future is made in one place, and nothing that could panic follows the inner one's making.
        // Otherwise the compiler copies it several times over, which doubles the cost of a call.
        let context = Context::current();
        let (in_flight, first, rest) =
            if is_traced || recorder_id().is_some() || self.may_wait(plan, node, &mut offer) {
                (
                    None,
                    None,
                    Some(self.retry_boxed(link, offer, is_traced, request)),
                )
            } else {
                let (safety, saved) = self.prepare(plan, node, &mut offer, &mut request);
                let (plans, protocol) = (self.bound.clone(), self.protocol.clone());
                let future = offer.call(&mut self.inner, request);
                (
                    Some(future),
                    Some(First {
                        plans,
                        operation: usize::MAX,
                        protocol,
                        link,
                        offer,
                        node,
                        safety,
                        saved,
                    }),
                    None,
                )
            };
        CallFuture::new(in_flight, first, (), rest, context)
    }

    /// A whole call of the service `Owner`. `claim` says what a plan with keys does with the request.
    #[inline(always)]
    pub(crate) fn call<Owner, Req>(
        &mut self,
        mut request: Req,
        claim: impl FnOnce(&Arc<KeyPlan>, &Plan, &P, &Req) -> Key<S, P, Req, S::Response>,
    ) -> StackFuture<S, S::Future, P, Req, S::Response, P::Saved>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        let (link, mut offer) = Link::join::<Owner>();
        offer.restrict();
        if self.bound.plans.is_outdated() {
            self.bound = BoundPlans::now_in_force(self.bound.shared.clone());
        }
        let (BoundPlans { plans, shared }, names) = (&*self.bound, self.protocol.names(&request));
        shared.fill(&self.inner);
        let operation = plans.index_of(names.operation);
        let plan = plans.at(operation);
        let (node, is_traced) = (
            plan.nodes.id(names.node),
            plan.settings.telemetry.spans.are_wanted(),
        );
        let key = plan
            .keys
            .as_ref()
            .and_then(|keys| claim(keys, plan, &self.protocol, &request));
        let total = TimeLimit::start(plan.total(), self.protocol.time_left(&request), &mut offer);
        let is_plain = !(is_traced
            || key.is_some()
            || total.is_over()
            || plan.hedge.is_some()
            || plan.has_steps(node)
            || self.may_wait(plan, node, &mut offer));
        let pass = is_plain.then(|| match shared.breakers(plan) {
            Some(chain) => BreakerPass::take(chain, shared.names(names)).map(Some),
            None => Some(None),
        });
        let context = Context::current().until(total.deadline);
        let (in_flight, first, guard, rest) = match pass.flatten() {
            None => (
                None,
                None,
                None,
                Some(self.call_boxed(link, offer, is_traced, total, key, request)),
            ),
            Some(pass) => {
                let telemetry = CallTelemetry::begin(&plan.events, names, false, &mut offer);
                let limit = TimeLimit::within(total.deadline, plan.attempt(), &mut offer);
                let (safety, saved) = self.prepare(plan, node, &mut offer, &mut request);
                if let Some(left) = plan.time_to_stamp(&limit) {
                    self.protocol.stamp(&mut request, Stamp::TimeLeft(left));
                }
                drop(key);
                let (plans, protocol) = (self.bound.clone(), self.protocol.clone());
                let future =
                    within_deadline(limit.deadline, || offer.call(&mut self.inner, request));
                let first = First {
                    plans,
                    operation,
                    protocol,
                    link,
                    offer,
                    node,
                    safety,
                    saved,
                };
                (
                    Some(future),
                    Some(first),
                    Some(Guard {
                        limit,
                        pass,
                        telemetry,
                    }),
                    None,
                )
            }
        };
        CallFuture::new(
            in_flight,
            first,
            TimedGuard(Timer::default(), guard),
            rest,
            context,
        )
    }

    #[inline(always)]
    fn may_wait(&self, plan: &Plan, node: NodeId, offer: &mut Offer) -> bool {
        self.bound.shared.waits_for_ready
            || plan
                .nodes
                .may_be_paused(node, &plan.settings.retry.budget, || offer.now())
    }

    /// Readies a request for a first attempt that nothing holds back.
    #[inline(always)]
    fn prepare<Req, Res>(
        &self,
        plan: &Plan,
        node: NodeId,
        offer: &mut Offer,
        request: &mut Req,
    ) -> (Safety, Option<P::Saved>)
    where
        P: Protocol<Req, Res>,
    {
        let Plan {
            settings, nodes, ..
        } = plan;
        nodes.note_call(node, &settings.retry.budget, || offer.now());
        (offer.attempt, offer.may_be_starting) = (1, settings.refusal_means_starting());
        let safety = Safety::settle(&self.protocol, request, plan);
        let saved = settings
            .saves(&self.protocol, request)
            .then(|| self.protocol.save(request));
        self.protocol.stamp(request, Stamp::Attempt(1));
        (safety, saved)
    }

    #[cold]
    #[inline(never)]
    fn retry_boxed<Req>(
        &mut self,
        link: Link,
        offer: Offer,
        is_traced: bool,
        request: Req,
    ) -> Pin<Box<Attempts<S, S::Future, P, Req, P::Saved, RetryOnly>>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        let (start, telemetry) = self.start(link, offer, is_traced, &request);
        Box::pin(Attempts::begin(
            start,
            Context::current(),
            telemetry,
            request,
            &mut self.inner,
        ))
    }

    #[cold]
    #[inline(never)]
    fn call_boxed<Req>(
        &mut self,
        link: Link,
        offer: Offer,
        is_traced: bool,
        total: TimeLimit,
        key: Key<S, P, Req, S::Response>,
        request: Req,
    ) -> Pin<Box<WholeCall<S, S::Future, P, Req, S::Response, P::Saved>>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
        P: Protocol<Req, S::Response>,
    {
        let (start, telemetry) = self.start(link, offer, is_traced, &request);
        Box::pin(WholeCall::begin(
            start,
            total,
            telemetry,
            key,
            request,
            &mut self.inner,
        ))
    }

    fn start<Req, Res>(
        &self,
        link: Link,
        mut offer: Offer,
        is_traced: bool,
        request: &Req,
    ) -> (Start<S, P>, CallTelemetry)
    where
        P: Protocol<Req, Res>,
    {
        let names = self.protocol.names(request);
        let plan = self.bound.plans.of(names.operation).clone();
        let telemetry = CallTelemetry::begin(&plan.events, names, is_traced, &mut offer);
        let (shared, protocol) = (self.bound.shared.clone(), self.protocol.clone());
        (
            Start {
                plan,
                shared,
                protocol,
                link,
                offer,
                is_traced,
                slot: None,
                begin_by: None,
            },
            telemetry,
        )
    }
}
