//! A call that `CircuitBreakerLayer` could not send at once.

use std::sync::{Arc, LazyLock, Mutex};
use std::task::{self, Poll, ready};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;
use tower::Service;

use super::Chain;
use super::future::Sent;
use super::service::{admit, is_safe};
use crate::admission::{Decision, WaitContext, Waiter};
use crate::context::{Context, Offer, earliest};
use crate::event::Side;
use crate::governance::OuterChecks;
use crate::limit::Limits;
use crate::outcome::{BoxError, Error, ErrorKind, Origin};
use crate::protocol::{Protocol, traits_of};
use crate::status::{Destination, Wait};
use crate::support::{lock, release_readiness};
use crate::timeout::Timer;

/// Calls wait for as long, and in as long a queue, as under an empty policy.
static QUEUE: LazyLock<Limits> = LazyLock::new(|| Limits::new(Arc::default(), Side::ByHand));

pub(super) struct Waiting<S, Req> {
    service: S,
    /// `None` once it has been sent.
    request: Option<Req>,
    offer: Offer,
    context: Context,
    chain: Arc<Chain>,
    came: Instant,
    step: Step,
    is_probe: bool,
    waiter: Waiter,
    timer: Timer,
    /// Shows the call as waiting in the service's status.
    shown: Option<Wait>,
}

enum Step {
    Refused(Error),
    Queued,
    /// The breaker has let it go, and it waits for the inner service.
    Released,
    /// Consent may have been withdrawn meanwhile. The lock only keeps the future `Sync`.
    Checking(Mutex<BoxFuture<'static, Result<(), Error>>>),
    Cleared,
}

impl<S: Service<Req, Error: Into<BoxError> + 'static> + Clone, Req> Waiting<S, Req> {
    #[cold]
    pub(super) fn new(
        service: S,
        request: Req,
        mut offer: Offer,
        refusal: Error,
        chain: Arc<Chain>,
    ) -> Box<Self> {
        Box::new(Self {
            came: offer.now(),
            service,
            request: Some(request),
            offer,
            context: Context::current(),
            chain,
            step: Step::Refused(refusal),
            is_probe: false,
            waiter: Waiter::default(),
            timer: Timer::default(),
            shown: None,
        })
    }

    /// Sends the request when its turn has come, or gives the refusal that stands.
    pub(super) fn poll_send(
        &mut self,
        protocol: &impl Protocol<Req, S::Response>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(S::Future, Sent), Error>> {
        let mut context = self.context.clone();
        let sent = ready!(context.enter(|| self.poll_steps(protocol, cx)));
        Poll::Ready(sent.map_err(|mut refusal| {
            let node = self
                .request
                .as_ref()
                .map(|it| protocol.names(it).public_node());
            let (events, waited) = (&self.chain.events, self.came.elapsed());
            refusal.report_mut().origin = Origin::new(events, node.map(Arc::from), waited, waited);
            refusal
        }))
    }

    fn poll_steps(
        &mut self,
        protocol: &impl Protocol<Req, S::Response>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<(S::Future, Sent), Error>> {
        loop {
            self.offer = self.offer.resumed();
            match &self.step {
                Step::Refused(_) => self.join_queue(protocol)?,
                Step::Queued => {
                    self.is_probe = ready!(self.poll_turn(protocol, cx))?;
                    (self.step, self.shown) = (Step::Released, None);
                }
                Step::Released => {
                    let (call, deadline) = (self.offer.call, self.latest_start());
                    ready!(self.timer.poll_ready(&mut self.service, call, deadline, cx))?;
                    self.step = self.repeat_checks(protocol);
                }
                Step::Checking(checks) => {
                    ready!(lock(checks).poll_unpin(cx))?;
                    self.step = Step::Cleared;
                }
                Step::Cleared => match self.send(protocol) {
                    Ok(sent) => return Poll::Ready(Ok(sent)),
                    Err(refusal) => self.step = Step::Refused(refusal),
                },
            }
        }
    }

    /// Asks again what a `GovernanceLayer` further out asked before the wait.
    fn repeat_checks(&mut self, protocol: &impl Protocol<Req, S::Response>) -> Step {
        let Some(checks) = OuterChecks::current() else {
            return Step::Cleared;
        };
        let context = Context::current().until(self.latest_start());
        let request = self.request.as_mut().expect("polled after completion");
        let verdict = checks.repeat((self.offer, false), protocol, request, context);
        Step::Checking(verdict.into())
    }

    fn send(
        &mut self,
        protocol: &impl Protocol<Req, S::Response>,
    ) -> Result<(S::Future, Sent), Error> {
        let request = self.request.as_ref().expect("polled after completion");
        let mut offer = self.offer;
        offer.is_probe = self.is_probe;
        let permit = admit(&self.chain, protocol, request, &mut offer)?;
        offer.is_probe = false;
        let turn = Some(Box::new((offer.now() - self.came, self.is_probe)));
        let request = self.request.take().expect("seen above");
        Ok((
            offer.call(&mut self.service, request),
            Sent { permit, turn },
        ))
    }

    /// Only the refusal of a waiting breaker sends the call to the queue. Any other stands.
    fn join_queue(&mut self, protocol: &impl Protocol<Req, S::Response>) -> Result<(), Error> {
        let request = self.request.as_ref().expect("polled after completion");
        let may_wait = (self.chain).is_worth_waiting_for(protocol.names(request), self.offer.now());
        release_readiness(&mut self.service);
        match std::mem::replace(&mut self.step, Step::Queued) {
            Step::Refused(error) if !may_wait || error.kind() != ErrorKind::BreakerOpen => {
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Waits in the breaker's queue, and says whether the call is its probe.
    fn poll_turn(
        &mut self,
        protocol: &impl Protocol<Req, S::Response>,
        cx: &mut task::Context<'_>,
    ) -> Poll<Result<bool, Error>> {
        let request = self.request.as_ref().expect("polled after completion");
        let traits = traits_of(protocol, request);
        let names = protocol.names(request).with_traits(Some(&traits));
        let may_retry = is_safe(protocol, request);
        loop {
            let now = Instant::now();
            let ask = WaitContext {
                limits: &QUEUE,
                events: &self.chain.events,
                call: self.offer.call,
                priority: protocol.priority(request),
                deadline: self.latest_start(),
                now,
                waker: cx.waker(),
            };
            let until = match self
                .waiter
                .poll_breaker(ask, &self.chain, names, may_retry)?
            {
                Decision::Go(is_probe) => return Poll::Ready(Ok(is_probe)),
                Decision::WaitUntil(until) => until,
            };
            self.chain.table.watch.renew(Duration::ZERO, now);
            if let (None, Some(recorder)) = (&self.shown, self.chain.events.recorder()) {
                let at = Destination {
                    node: names.node,
                    ..Destination::default()
                };
                self.shown = Some(recorder.wait(at, self.waiter.cause(), now));
            }
            ready!(self.timer.poll_until(until, cx));
        }
    }

    /// The last moment at which the attempt may begin.
    fn latest_start(&self) -> Option<Instant> {
        earliest(self.context.deadline(), self.offer.begin_by)
    }
}
