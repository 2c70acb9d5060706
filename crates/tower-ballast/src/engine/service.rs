//! What a service holds in order to run calls, and how it starts one.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};

use futures_util::future::BoxFuture;
use tower::Service;

use super::RunningCall;
use super::failover::Failover;
use super::in_force::ServicePlans;
use super::plan::CurrentPlans;
use super::state::CallState;
use super::timeline::Timeline;
use crate::context::{self, Context, Link, Scoped};
use crate::idempotency::Codec;
use crate::outcome::{BoxError, Error, ErrorKind};
use crate::protocol::Protocol;
use crate::support::take_readied;
use crate::telemetry::CallTelemetry;

pub(crate) type ResponseFuture<Res> = BoxFuture<'static, Result<Res, Error>>;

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
    /// `LimitLayer` or `CircuitBreakerLayer`: it holds one attempt back, and decides nothing.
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
            plans: ServicePlans::new(plans),
            role,
            waits_for_ready,
        }
    }

    pub(crate) fn role(&self) -> Role {
        self.role
    }

    #[inline]
    pub(crate) fn poll_ready<S, Req>(
        &self,
        inner: &mut S,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>>
    where
        S: Service<Req, Error: Into<BoxError> + 'static>,
    {
        if self.waits_for_ready {
            context::withdraw_offer();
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
        let (timeline, protocol) = (Timeline::at(names.node), self.protocol.clone());
        let mut state = CallState::new(self.role, plan, link, offer, node);
        state.timeline = timeline;
        state.is_traced = is_traced;
        state.telemetry = telemetry;
        RunningCall {
            service,
            is_ready: !self.waits_for_ready,
            later_services: Vec::new(),
            protocol,
            saved: None,
            earlier: None,
            standby: None,
            state,
            request: PhantomData,
        }
    }
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// The future of a call that claims no key.
    #[inline(always)]
    pub(crate) fn unkeyed(
        mut self,
        request: Req,
    ) -> Pin<Box<impl Future<Output = Result<Res, Error>>>> {
        let key = self.no_key(&request);
        boxed_in_context(|| async move { self.run(request, key).await })
    }

    /// The future of a call that claims the key which `codec` finds, if there is one.
    #[inline(always)]
    pub(crate) fn keyed<C: Codec<Req, Res>>(
        mut self,
        codec: Option<&C>,
        request: Req,
    ) -> ResponseFuture<Res>
    where
        S: Send + 'static,
        F: Send + 'static,
        P: Send + 'static,
        Req: Send + 'static,
        Res: Send + 'static,
        Saved: Send + 'static,
    {
        let key = match codec {
            Some(codec) => self.key(codec, &request).map(|key| key.map(Self::in_task)),
            None => self.no_key(&request).and_then(Result::err).map(Err),
        };
        boxed_in_context(|| async move { self.run(request, key).await })
    }

    /// The future of a call through a layer that only holds calls back.
    #[inline(always)]
    pub(crate) fn held_back(
        mut self,
        mut request: Req,
    ) -> Pin<Box<impl Future<Output = Result<Res, Error>>>> {
        boxed_in_context(|| async move {
            self.fix_deadline(&request)?;
            if let Some(reading) = self.read_ahead(&mut request) {
                Box::pin(self.finish_reading(&mut request, reading)).await;
            }
            self.prepare(&mut request);
            let verdict = self.attempt(request).await;
            self.pass_on(verdict)
        })
    }
}

/// Boxes a call's future, to run in the caller's context. The box comes first, so that the compiler can
/// build the future in it and need not copy it there.
#[inline(always)]
fn boxed_in_context<F: Future>(future: impl FnOnce() -> F) -> Pin<Box<Scoped<F>>> {
    let (context, place) = (Context::current(), Box::new_uninit());
    Box::into_pin(Box::write(place, context.scope(future())))
}
