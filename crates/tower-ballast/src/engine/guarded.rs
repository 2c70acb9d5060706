//! A stack's call that is out of the ordinary: admission and the key, around the attempts.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use futures_util::future::{BoxFuture, Either};
use pin_project::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::attempts::Attempts;
use super::form::Whole;
use super::plan::Plan;
use super::start::Start;
use crate::context::{Context, Link};
use crate::event::Side;
use crate::governance::{Governed, Position};
use crate::idempotency::{Codec, KeyedCall, Refusal};
use crate::limit::{Permits, Waiter};
use crate::outcome::{BoxError, Error};
use crate::protocol::{Protocol, judge};
use crate::support::take_readied;
use crate::telemetry::CallTelemetry;
use crate::timeout::{TimeLimit, Timer};

type Boxed<Res> = BoxFuture<'static, Result<Res, Error>>;

type Work<S, F, P, Req, Res, Saved> = Either<Attempts<S, F, P, Req, Saved, Whole<Res>>, Boxed<Res>>;

/// Starts a keyed call. Boxed, so that only a stack with a codec needs its service to be `Send`.
pub(crate) type Claimed<S, P, Req, Res> = Box<dyn FnOnce(Start<S, P>, S, Req) -> Boxed<Res> + Send>;

/// Moves the attempts into the task of a keyed call.
pub(crate) fn keyed<S, P, C, Req>(call: KeyedCall<P, C>) -> Claimed<S, P, Req, S::Response>
where
    S: Service<Req, Response: Send + 'static, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError> + 'static,
    P: Protocol<Req, S::Response, Saved: Send> + Send + 'static,
    C: Codec<Req, S::Response>,
    Req: Send + 'static,
{
    Box::new(|mut start, mut service, request| {
        // The task has a deadline of its own.
        start.offer.has_callers_deadline = false;
        start.begin_by = Context::current().deadline();
        call.run(
            request,
            start.link.call,
            Context::current(),
            move |request| async move {
                start.catch_up(&request);
                let (context, telemetry) = (Context::current(), CallTelemetry::default());
                Attempts::<_, _, _, _, _, Whole<_>>::begin(
                    start,
                    context,
                    telemetry,
                    request,
                    &mut service,
                )
                .await
            },
        )
    })
}

/// A stack's call, in its box.
#[pin_project]
pub struct WholeCall<S, F, P, Req, Res, Saved> {
    /// A call with no key and no governance, which is only its attempts.
    #[pin]
    plain: Option<Attempts<S, F, P, Req, Saved, Whole<Res>>>,
    guarded: Option<Pin<Box<Guarded<S, F, P, Req, Res, Saved>>>>,
}

impl<S, F, P, Req, Res, Saved> From<Attempts<S, F, P, Req, Saved, Whole<Res>>>
    for WholeCall<S, F, P, Req, Res, Saved>
{
    fn from(attempts: Attempts<S, F, P, Req, Saved, Whole<Res>>) -> Self {
        Self {
            plain: Some(attempts),
            guarded: None,
        }
    }
}

#[pin_project]
struct Guarded<S, F, P, Req, Res, Saved> {
    /// Set until governance has admitted the call.
    unsent: Option<Unsent<S, P, Req, Res>>,
    #[pin]
    work: Option<Work<S, F, P, Req, Res, Saved>>,
    /// Kept while the call's last entry is written.
    result: Option<Result<Res, Error>>,
    governed: Option<Governed>,
    #[pin]
    timer: Timer,
    limit: TimeLimit,
    plan: Arc<Plan>,
    protocol: P,
    link: Link,
    context: Context,
    telemetry: CallTelemetry,
}

struct Unsent<S, P, Req, Res> {
    start: Start<S, P>,
    /// The very service that was readied.
    service: S,
    request: Req,
    key: Option<Result<Claimed<S, P, Req, Res>, Refusal>>,
    waiter: Waiter,
}

impl<S, P, Req> WholeCall<S, S::Future, P, Req, S::Response, P::Saved>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    pub(super) fn begin(
        start: Start<S, P>,
        limit: TimeLimit,
        telemetry: CallTelemetry,
        key: Option<Result<Claimed<S, P, Req, S::Response>, Refusal>>,
        request: Req,
        inner: &mut S,
    ) -> Self {
        let context = Context::current().until(limit.deadline);
        if key.is_none() && start.plan.governance.is_none() && !limit.is_over() {
            return Attempts::begin(start, context, telemetry, request, inner).into();
        }
        let service = take_readied(inner);
        let unsent = Unsent {
            start,
            service,
            request,
            key,
            waiter: Waiter::default(),
        };
        let guarded = Some(Guarded::new(unsent, limit, context, telemetry));
        Self {
            plain: None,
            guarded,
        }
    }
}

impl<S, F, P, Req, Res, Saved> Future for WholeCall<S, F, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    type Output = Result<Res, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        match this.plain.as_pin_mut() {
            Some(attempts) => attempts.poll(cx),
            None => this
                .guarded
                .as_mut()
                .expect("one of the two is set")
                .as_mut()
                .poll(cx),
        }
    }
}

impl<S, F, P, Req, Res, Saved> Guarded<S, F, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    fn new(
        mut unsent: Unsent<S, P, Req, Res>,
        limit: TimeLimit,
        mut context: Context,
        telemetry: CallTelemetry,
    ) -> Pin<Box<Self>> {
        let Start {
            plan,
            protocol,
            link,
            offer,
            ..
        } = &mut unsent.start;
        let rules = plan.governance.as_ref().filter(|_| !limit.is_over());
        let (position, request) = (Position::Admission, &mut unsent.request);
        Box::pin(Self {
            governed: rules.map(|rules| {
                Governed::open(rules, position, *offer, protocol, request, &mut context)
            }),
            work: None,
            result: limit.is_over().then(|| Err(Error::expired(link.call))),
            timer: Timer::default(),
            limit,
            plan: plan.clone(),
            protocol: protocol.clone(),
            // The attempts report to this future, and it to whatever is further out.
            link: std::mem::replace(link, Link::new(offer.call)),
            context,
            telemetry,
            unsent: (!limit.is_over()).then_some(unsent),
        })
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<Res, Error>> {
        let (mut context, _span) = (self.context.clone(), self.telemetry.enter());
        let mut result = ready!(context.enter(|| self.as_mut().poll_steps(cx)));
        let this = self.project();
        match (judge(this.protocol, &mut result), &mut result) {
            (None, Ok(response)) => {
                Permits::default().succeed(this.telemetry, this.protocol, response)
            }
            (failure, _) => this.telemetry.end(failure.as_ref()),
        }
        Poll::Ready(this.link.finish(result))
    }

    fn poll_steps(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Result<Res, Error>> {
        let mut this = self.project();
        if let Some(unsent) = this.unsent {
            let mut verdict =
                ready!(unsent.poll_slot(this.limit.deadline, this.timer.as_mut(), cx));
            if let (Ok(()), Some(governed)) = (&verdict, this.governed.as_mut()) {
                verdict = ready!(governed.poll_check(cx));
            }
            let unsent = this.unsent.take().expect("seen above");
            match verdict.and_then(|()| unsent.send()) {
                Ok(work) => this.work.set(Some(work)),
                Err(refusal) => *this.result = Some(Err(refusal)),
            }
        }
        if let Some(work) = &*this.work {
            // The attempts keep the deadline themselves, unless they are in a task.
            let is_keyed = matches!(work, Either::Right(_));
            let timer = |at, cx: &mut task::Context<'_>| match is_keyed {
                true => this.timer.as_mut().poll_until(at, cx),
                false => Poll::Pending,
            };
            let (work, events) = (this.work.as_mut(), &this.plan.events);
            *this.result = Some(ready!(this.limit.poll(work, this.link, timer, events, cx)));
            if this.work.is_none() {
                // The time ran out, and the work goes on without its caller.
                *this.governed = None;
            }
            this.work.set(None);
        }
        if let (Some(governed), Some(result)) = (this.governed, &mut *this.result) {
            governed.close(judge(this.protocol, result).as_ref(), result.as_ref().err());
            ready!(governed.poll_wait(cx))?;
        }
        Poll::Ready(this.result.take().expect("polled after completion"))
    }
}

impl<S, P, Req> Unsent<S, P, Req, S::Response>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    /// On a server, waits for room.
    fn poll_slot(
        &mut self,
        deadline: Option<Instant>,
        mut timer: Pin<&mut Timer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(), Error>> {
        let Start {
            plan,
            protocol,
            link,
            slot,
            shared,
            ..
        } = &mut self.start;
        while slot.is_none() && plan.events.side() == Side::Server {
            let (names, now) = (protocol.names(&self.request), Instant::now());
            let current = self.waiter.is_waiting().then(|| shared.plans.get());
            let plan = current
                .as_ref()
                .map_or(&*plan, |plans| plans.of(names.operation));
            let Some(gate) = plan
                .nodes
                .gate(plan.nodes.id(names.node), &plan.limits, now)
            else {
                break;
            };
            match self.waiter.poll_gate(
                plan.asking(
                    link.call,
                    protocol.priority(&self.request),
                    deadline,
                    now,
                    cx.waker(),
                ),
                &gate,
                names,
            )? {
                Ok(taken) => *slot = Some(taken),
                Err(until) => ready!(timer.as_mut().poll_until(until, cx)),
            }
        }
        Poll::Ready(Ok(()))
    }

    fn send(mut self) -> Result<Work<S, S::Future, P, Req, S::Response, P::Saved>, Error> {
        let Self {
            mut start, request, ..
        } = self;
        match (self.key, &start.plan.keys) {
            (Some(Ok(claimed)), _) => Ok(Either::Right(claimed(start, self.service, request))),
            (Some(Err(refusal)), Some(keys)) => Err(keys.refuse(refusal, start.link.call)),
            _ => {
                start.catch_up(&request);
                let (context, telemetry) = (Context::current(), CallTelemetry::default());
                Ok(Either::Left(Attempts::begin(
                    start,
                    context,
                    telemetry,
                    request,
                    &mut self.service,
                )))
            }
        }
    }
}

crate::support::opaque_debug!(WholeCall<S, F, P, Req, Res, Saved>);
