//! The future of a call. Most calls are one attempt that nothing holds back and that succeeds, so
//! only such a first attempt lies inline. At a failure or anything unusual, the call moves into a box.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use pin_project::{pin_project, pinned_drop};
use tower::Service;

use super::attempts::Attempts;
use super::form::{Form, RetryOnly, Whole};
use super::shared::BoundPlans;
use super::start::Start;
use super::state::CallState;
use super::{Plan, Safety};
use crate::breaker::BreakerPass;
use crate::context::{Context, Link, Offer};
use crate::endpoint::NodeId;
use crate::limit::Permits;
use crate::outcome::{BoxError, Error, Failure};
use crate::protocol::{Protocol, judge};
use crate::support::Internal;
use crate::telemetry::{AttemptTelemetry, CallTelemetry};
use crate::timeout::{TimeLimit, Timer};

/// The future of [`Retry`](crate::retry::Retry) and of [`Stack`](crate::stack::Stack).
#[pin_project(PinnedDrop)]
#[must_use = "futures do nothing unless polled"]
pub struct CallFuture<S, F, P, Req, Saved, G: Guards, Rest> {
    #[pin]
    in_flight: Option<F>,
    #[pin]
    guards: G,
    /// Set along with `in_flight`.
    first: Option<First<S, P, Saved>>,
    context: Context,
    rest: Option<Pin<Box<Rest>>>,
    request: PhantomData<fn(Req)>,
}

/// What a call needs to go on from its first attempt.
pub(super) struct First<S, P, Saved> {
    pub(super) plans: Arc<BoundPlans<S>>,
    pub(super) operation: usize,
    pub(super) protocol: P,
    pub(super) link: Link,
    pub(super) offer: Offer,
    pub(super) node: NodeId,
    pub(super) safety: Safety,
    pub(super) saved: Option<Saved>,
}

/// What a stack puts around that attempt.
pub struct Guard {
    pub(super) limit: TimeLimit,
    pub(super) pass: Option<BreakerPass>,
    pub(super) telemetry: CallTelemetry,
}

/// A [`Guard`] with its timer, or for `RetryLayer` nothing.
pub trait Guards {
    /// The form of the attempt loop that takes over.
    type Form<Res>: Form<Res>;

    /// The guard, until it is taken.
    fn parts(self: Pin<&mut Self>) -> Option<(Pin<&mut Timer>, &mut Option<Guard>)>;
}

impl Guards for () {
    type Form<Res> = RetryOnly;

    #[inline(always)]
    fn parts(self: Pin<&mut Self>) -> Option<(Pin<&mut Timer>, &mut Option<Guard>)> {
        None
    }
}

/// See [`Guards`].
#[pin_project]
pub struct TimedGuard(#[pin] pub(super) Timer, pub(super) Option<Guard>);

impl Guards for TimedGuard {
    type Form<Res> = Whole<Res>;

    #[inline(always)]
    fn parts(self: Pin<&mut Self>) -> Option<(Pin<&mut Timer>, &mut Option<Guard>)> {
        let this = self.project();
        Some((this.0, this.1))
    }
}

impl<S, F, P, Req, Saved, G: Guards, Rest> CallFuture<S, F, P, Req, Saved, G, Rest> {
    /// Either all of the first three are given, or else `rest`.
    #[inline(always)]
    pub(super) fn new(
        in_flight: Option<F>,
        first: Option<First<S, P, Saved>>,
        guards: G,
        rest: Option<Pin<Box<Rest>>>,
        context: Context,
    ) -> Self {
        Self {
            in_flight,
            guards,
            first,
            context,
            rest,
            request: PhantomData,
        }
    }
}

impl<S, F, P, Req, Saved, G: Guards, Rest> Future for CallFuture<S, F, P, Req, Saved, G, Rest>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    P: Protocol<Req, S::Response, Saved = Saved>,
    Rest: Future<Output = Result<S::Response, Error>>
        + From<Attempts<S, F, P, Req, Saved, G::Form<S::Response>>>,
{
    type Output = Result<S::Response, Error>;

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let mut this = self.as_mut().project();
        if let Some(first) = this.first {
            let plan = first.plans.plans.at(first.operation);
            let mut guard = this
                .guards
                .parts()
                .map(|(timer, guard)| (timer, guard.as_mut().expect("set with `first`")));
            let mut result = ready!(this.context.enter(|| {
                match &mut guard {
                    Some((timer, guard)) => {
                        let timer =
                            |at, cx: &mut task::Context<'_>| timer.as_mut().poll_until(at, cx);
                        guard.limit.poll(
                            this.in_flight.as_mut(),
                            &mut first.link,
                            timer,
                            &plan.events,
                            cx,
                        )
                    }
                    None => first.link.poll(
                        this.in_flight
                            .as_mut()
                            .as_pin_mut()
                            .expect("polled after completion"),
                        cx,
                    ),
                }
            }));
            this.in_flight.set(None);
            if let (Ok(response), Some(limit)) = (
                &mut result,
                guard
                    .as_ref()
                    .and_then(|(_, it)| it.limit.of_stream(plan.idle())),
            ) {
                first.protocol.limit_stream(response, limit);
            }
            let Some(failure) = judge(&first.protocol, &mut result) else {
                if let (Some((_, guard)), Ok(response)) = (guard, &mut result) {
                    if let Some(saved) = first.saved.take_if(|_| plan.settings.http.resume) {
                        let deadline = this.context.deadline();
                        first
                            .protocol
                            .keep_for_resume(saved, deadline, response, Internal);
                    }
                    first.succeed(guard, response);
                }
                return Poll::Ready(result);
            };
            if let Some(result) = self.as_mut().fail(failure, result) {
                return Poll::Ready(result);
            }
        }
        std::hint::cold_path();
        self.project()
            .rest
            .as_mut()
            .expect("polled after completion")
            .as_mut()
            .poll(cx)
    }
}

impl<S, F, P, Req, Saved, G: Guards, Rest> CallFuture<S, F, P, Req, Saved, G, Rest>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response, Saved = Saved>,
    Rest: From<Attempts<S, F, P, Req, Saved, G::Form<S::Response>>>,
{
    #[cold]
    #[inline(never)]
    fn fail(
        mut self: Pin<&mut Self>,
        failure: Failure,
        result: Result<S::Response, Error>,
    ) -> Option<Result<S::Response, Error>> {
        let (mut call, mut form) = (
            self.as_mut().take_state()?,
            G::Form::<S::Response>::default(),
        );
        let this = self.project();
        let ended = this.context.enter(|| call.fail(failure, result, &mut form));
        if ended.is_none() {
            let attempts = Attempts::resume(call, form, std::mem::take(this.context));
            *this.rest = Some(Box::pin(attempts.into()));
        }
        ended
    }
}

impl<S, P, Saved> First<S, P, Saved> {
    #[inline(always)]
    fn plan(&self) -> &Arc<Plan> {
        self.plans.plans.at(self.operation)
    }

    #[inline(always)]
    fn succeed<Req, Res>(&self, guard: &mut Guard, response: &mut Res)
    where
        P: Protocol<Req, Res>,
    {
        guard.telemetry.count_only_attempt();
        let pass = guard
            .pass
            .as_ref()
            .zip(self.plans.shared.breakers(self.plan()));
        if self.protocol.is_streaming(response)
            || pass.is_some_and(|(pass, chain)| !pass.is_clean(chain))
        {
            self.permits(guard)
                .succeed(&mut guard.telemetry, &self.protocol, response);
        } else if guard.telemetry.is_on() {
            guard.telemetry.end(None);
        }
    }

    #[inline(never)]
    fn permits(&self, guard: &mut Guard) -> Permits {
        let chain = self.plans.shared.breakers(self.plan());
        let pass = guard.pass.take().zip(chain);
        let breaker = pass.map(|(pass, chain)| {
            pass.into_permit(
                chain.clone(),
                guard.limit.started,
                &self.offer,
                guard.limit.deadline,
            )
        });
        Permits {
            breaker,
            slot: None,
            load: None,
        }
    }
}

impl<S, F, P, Req, Saved, G: Guards, Rest> CallFuture<S, F, P, Req, Saved, G, Rest> {
    /// The call as the attempt loop would have it, had that sent the first attempt.
    #[cold]
    fn take_state(self: Pin<&mut Self>) -> Option<CallState<S, P, Req, Saved>> {
        let this = self.project();
        let (first, mut guard) = (
            this.first.take()?,
            this.guards.parts().and_then(|(_, guard)| guard.take()),
        );
        let permits = guard.as_mut().map(|guard| first.permits(guard));
        let (limit, telemetry) = guard.map(|guard| (guard.limit, guard.telemetry)).unzip();
        let start = Start {
            plan: first.plan().clone(),
            shared: first.plans.shared.clone(),
            protocol: first.protocol,
            link: first.link,
            offer: first.offer,
            is_traced: false,
            slot: None,
            begin_by: None,
        };
        let (deadline, telemetry) = (this.context.deadline(), telemetry.unwrap_or_default());
        let mut call = CallState::new(
            start,
            first.node,
            first.safety,
            first.saved,
            deadline,
            telemetry,
        );
        (call.attempt.limit, call.attempt.permits) = (limit, permits.unwrap_or_default());
        call.attempt.telemetry =
            AttemptTelemetry::begin(&call.start.plan.events, 1, false, Default::default);
        Some(call)
    }

    #[cold]
    #[inline(never)]
    fn abandon(mut self: Pin<&mut Self>) {
        if let Some(mut call) = self.as_mut().take_state() {
            call.abandon(self.project().in_flight);
        }
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved, G: Guards, Rest> PinnedDrop for CallFuture<S, F, P, Req, Saved, G, Rest> {
    #[inline]
    fn drop(self: Pin<&mut Self>) {
        if self.in_flight.is_some() {
            self.abandon();
        }
    }
}

impl<S, F, P, Req, Saved, G: Guards, Rest> std::fmt::Debug
    for CallFuture<S, F, P, Req, Saved, G, Rest>
{
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("CallFuture").finish_non_exhaustive()
    }
}

crate::support::opaque_debug!(Guard);
crate::support::opaque_debug!(TimedGuard);
