use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll, ready};

use pin_project::pin_project;
use tokio::time::Instant;
use tower::Service;

use super::{Asking, Permits, Waiter};
use crate::bounds::{ErrorOf, ResponseOf};
use crate::breaker::{BreakerPermit, Chain};
use crate::context::{self, Context, Link, Offer};
use crate::endpoint::{Limits, NodeId, Nodes};
use crate::outcome::{BoxError, Error, Repeat};
use crate::protocol::{Protocol, judge};
use crate::support::{release_readiness, take_readied};
use crate::telemetry::{CallTelemetry, Events};
use crate::timeout::Timer;

#[derive(Clone, Debug)]
pub(super) struct Rules {
    pub(super) limits: Limits,
    pub(super) breaker: Option<Arc<Chain>>,
    pub(super) nodes: Arc<Nodes>,
    pub(super) events: Events,
}

/// The service that [`LimitLayer`](super::LimitLayer) makes.
#[derive(Clone, Debug)]
pub struct Limit<S, P> {
    pub(super) inner: S,
    pub(super) protocol: P,
    pub(super) rules: Arc<Rules>,
}

impl<S, P> Limit<S, P> {
    crate::support::inner_accessors!();
}

impl<S, P, Req> Service<Req> for Limit<S, P>
where
    S: Service<Req> + Clone,
    ErrorOf<S, Req>: Into<BoxError> + 'static,
    P: Protocol<Req, ResponseOf<S, Req>>,
{
    type Response = S::Response;
    type Error = Error;
    type Future = ResponseFuture<S, S::Future, P, Req>;

    fn poll_ready(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        context::poll_ready(&mut self.inner, cx)
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let (link, offer) = Link::join::<Self>();
        ResponseFuture {
            inner: None,
            timer: Timer::default(),
            context: Context::current(),
            call: LimitedCall {
                node: self.rules.nodes.id(self.protocol.names(&request).node),
                service: take_readied(&mut self.inner),
                request: Some(request),
                protocol: self.protocol.clone(),
                rules: self.rules.clone(),
                link,
                offer,
                step: Step::Breaker,
                waiter: Waiter::default(),
                permits: Permits::default(),
            },
        }
    }
}

/// The future of [`Limit`].
#[pin_project]
#[must_use = "futures do nothing unless polled"]
pub struct ResponseFuture<S, F, P, Req> {
    #[pin]
    inner: Option<F>,
    #[pin]
    timer: Timer,
    context: Context,
    call: LimitedCall<S, P, Req>,
}

struct LimitedCall<S, P, Req> {
    service: S,
    request: Option<Req>,
    protocol: P,
    rules: Arc<Rules>,
    node: NodeId,
    link: Link,
    offer: Offer,
    step: Step,
    waiter: Waiter,
    permits: Permits,
}

enum Step {
    Breaker,
    Gate,
    Ready,
}

impl<S, P, Req> LimitedCall<S, P, Req>
where
    S: Service<Req, Error: Into<BoxError> + 'static> + Clone,
    P: Protocol<Req, S::Response>,
{
    fn poll_send(
        &mut self,
        mut timer: Pin<&mut Timer>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<S::Future, Error>> {
        let Rules {
            limits,
            breaker,
            nodes,
            events,
        } = &*self.rules;
        let request = self.request.as_ref().expect("polled after completion");
        let (names, deadline, call) = (
            self.protocol.names(request),
            context::deadline(),
            self.link.call,
        );
        loop {
            self.offer = self.offer.resumed();
            let now = self.offer.now();
            let ask = Asking {
                limits,
                priority: self.protocol.priority(request),
                events,
                call,
                deadline,
                now,
                waker: cx.waker(),
            };
            let next = match (&self.step, breaker) {
                (Step::Breaker, None) => Ok(Step::Gate),
                (Step::Breaker, Some(chain)) => {
                    let is_safe = self.protocol.repeat(request) == Repeat::Safe;
                    let turn = self.waiter.poll_breaker(ask, chain, names, is_safe)?;
                    self.offer.is_probe = turn == Ok(true);
                    turn.map(|_| Step::Gate)
                }
                (Step::Gate, _) => match nodes.gate(self.node, limits, now) {
                    Some(gate) => self.waiter.poll_gate(ask, &gate, names)?.map(|slot| {
                        self.permits.slot = Some(slot);
                        Step::Ready
                    }),
                    None => Ok(Step::Ready),
                },
                (Step::Ready, chain) => {
                    let readiness = ready!(context::poll_ready(&mut self.service, cx));
                    readiness.map_err(|error| error.in_call(call))?;
                    match BreakerPermit::acquire(chain.as_ref(), names, &mut self.offer, deadline) {
                        Ok(permit) => break self.permits.breaker = permit,
                        Err(_)
                            if chain
                                .as_ref()
                                .is_some_and(|it| it.is_worth_waiting_for(names, now)) =>
                        {
                            self.permits.slot = None;
                            Ok(Step::Breaker)
                        }
                        Err(refusal) => return Poll::Ready(Err(refusal)),
                    }
                }
            };
            match next {
                Ok(step) => self.step = step,
                Err(until) => {
                    release_readiness(&mut self.service);
                    ready!(timer.as_mut().poll_until(until, cx));
                }
            }
        }
        self.permits
            .slot
            .iter_mut()
            .for_each(|slot| slot.note_sent(self.offer.now()));
        self.offer.is_probe = false;
        let request = self.request.take().expect("seen above");
        Poll::Ready(Ok(self.offer.call(&mut self.service, request)))
    }

    fn settle(&mut self, result: &mut Result<S::Response, Error>) {
        match (judge(&self.protocol, result), result) {
            (None, Ok(response)) => {
                self.permits
                    .succeed(&mut CallTelemetry::default(), &self.protocol, response)
            }
            (None, Err(_)) => {}
            (Some(failure), result) => {
                if self.permits.slot.is_none() {
                    let sent: Instant = self.offer.now();
                    self.rules
                        .nodes
                        .wake_limits(self.node, &self.rules.limits, &failure, sent);
                }
                self.permits.settle(Some(&failure), result.as_ref().err());
            }
        }
    }
}

impl<S, F, P, Req> Future for ResponseFuture<S, F, P, Req>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    P: Protocol<Req, S::Response>,
{
    type Output = Result<S::Response, Error>;

    fn poll(self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let (mut inner, call) = (this.inner, this.call);
        let mut result = ready!(this.context.enter(|| {
            if inner.is_none() {
                inner.set(Some(ready!(call.poll_send(this.timer, cx))?));
            }
            call.link.poll(inner.as_pin_mut().expect("set above"), cx)
        }));
        call.settle(&mut result);
        Poll::Ready(call.link.finish(result))
    }
}

crate::support::opaque_debug!(ResponseFuture<S, F, P, Req>);
