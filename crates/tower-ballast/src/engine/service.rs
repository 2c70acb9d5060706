//! What a service holds in order to run calls, and how it starts one.

use std::sync::Arc;
use std::task::{self, Poll};

use tower::Service;

use super::RunningCall;
use super::failover::Failover;
use super::in_force::ServicePlans;
use super::plan::CurrentPlans;
use super::state::CallState;
use crate::context::{self, Link};
use crate::governance;
use crate::outcome::{BoxError, Error, ErrorKind};
use crate::protocol::Protocol;
use crate::support::take_readied;
use crate::telemetry::CallTelemetry;

/// The part that a [`RunningCall`] plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A policy's whole stack.
    Stack,
    /// The attempts of a stack's keyed call, which has been admitted and has claimed its key.
    Claimed,
    /// A stack's second attempt beside a slow one.
    Hedge,
    /// `RetryLayer`: it counts attempts and decides, and leaves time limits to other layers.
    Retry,
    /// `LimitLayer`: it holds one attempt back, and decides nothing.
    Limit,
}

impl Role {
    #[inline]
    pub(super) fn has_timeouts(self) -> bool {
        matches!(self, Self::Stack | Self::Claimed | Self::Hedge)
    }
}

/// Public only because a bound of [`LocalLayer`](crate::LocalLayer) mentions it.
#[derive(Clone, Debug)]
pub struct Engine<P> {
    protocol: P,
    plans: ServicePlans,
    role: Role,
    /// The service says that it is ready at once, and each call waits for the inner one.
    waits_for_ready: bool,
}

impl<P> Engine<P> {
    pub(crate) fn new(role: Role, protocol: P, plans: CurrentPlans, waits_for_ready: bool) -> Self {
        Self {
            protocol,
            plans: ServicePlans::new(&plans),
            role,
            waits_for_ready,
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    #[inline]
    pub(crate) fn may_have_keys(&self) -> bool {
        self.plans.may_have_keys()
    }

    /// Tells a layer further out that stores results of the policy's governance. `naming` makes the
    /// function that gives a request's operation.
    #[inline]
    pub(crate) fn announce_rules<Req: 'static, N>(&self, naming: impl FnOnce(&P) -> N)
    where
        N: Fn(&Req) -> String + Send + Sync + 'static,
    {
        governance::announce::<Req>(|| {
            let (current, operation_of) = (self.plans.current().clone(), naming(&self.protocol));
            Arc::new(move |request| {
                let (plans, operation) = (current.get(), operation_of(request.downcast_ref()?));
                plans.at(plans.index_of(&operation)).governance.clone()
            })
        });
    }

    #[inline]
    pub(crate) fn poll_ready<S, Req>(
        &self,
        inner: &mut S,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    {
        if self.waits_for_ready {
            context::withdraw_offer();
            governance::pass_search_on(inner, cx);
            return Poll::Ready(Ok(()));
        }
        context::poll_ready(inner, cx)
    }

    /// A call of the tower service `Owner`, which takes over `inner`'s readiness.
    #[inline(always)]
    pub(crate) fn start<Owner, S: Clone, Req, Res>(
        &mut self,
        inner: &mut S,
        request: &Req,
    ) -> RunningCall<S, P, Req, Res, P::Saved>
    where
        P: Protocol<Req, Res>,
    {
        self.start_with::<Owner, _, _, _>(take_readied(inner), request)
    }

    /// A call over `services` in turn, one for each of `transports`.
    pub(crate) fn start_failover<Owner, S, Req, Res>(
        &mut self,
        transports: Arc<[Arc<str>]>,
        mut services: Vec<S>,
        request: &Req,
    ) -> Result<RunningCall<S, P, Req, Res, P::Saved>, Error>
    where
        P: Protocol<Req, Res>,
    {
        services.reverse();
        let Some(first) = services.pop() else {
            let (link, message) = (
                Link::join::<Owner>().0,
                "a failover needs at least one transport",
            );
            return Err(Error::refusal(
                ErrorKind::Service,
                link.call,
                "NoTransport",
                message,
            ));
        };
        let mut call = self.start_with::<Owner, _, _, _>(first, request);
        call.is_ready = false;
        call.later_services = services;
        call.state.failover = Some(Box::new(Failover::new(transports)));
        Ok(call)
    }

    #[inline(always)]
    fn start_with<Owner, S, Req, Res>(
        &mut self,
        service: S,
        request: &Req,
    ) -> RunningCall<S, P, Req, Res, P::Saved>
    where
        P: Protocol<Req, Res>,
    {
        let (link, offer) = Link::join::<Owner>();
        let names = self.protocol.names(request);
        let plan = self.plans.plan_of(names.operation);
        let node = plan.nodes.id(names.node);
        let is_traced = self.role != Role::Limit && plan.settings.telemetry.spans.are_wanted();
        // Made here and not in the future, so that the span has the caller's as its parent.
        let telemetry = match self.role {
            Role::Limit => CallTelemetry::default(),
            _ => {
                let names = names.or_stage(plan.settings.stage.as_deref());
                CallTelemetry::begin(&plan.events, names, is_traced)
            }
        };
        let mut state = CallState::new(self.role, plan, link, offer, node);
        state.timeline.name(names.node);
        state.telemetry = telemetry;
        state.is_traced = is_traced;
        RunningCall::new(service, !self.waits_for_ready, self.protocol.clone(), state)
    }
}
