//! A second attempt beside a slow one. It is admitted like any other, but never waits or retries.

use std::pin::{Pin, pin};

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout_at};
use tower::Service;
use tracing::Instrument;

use super::attempt::{InFlight, Verdict};
use super::state::{CallState, Progress};
use super::{Role, RunningCall};
use crate::context::Link;
use crate::event::EventKind;
use crate::outcome::{BoxError, RepeatScope};
use crate::protocol::{Names, Protocol};

/// Which of the two attempts gives the call its verdict.
enum Winner<Res> {
    First(Verdict<Res>),
    Hedge(Res),
}

impl<S, F, P, Req, Res, Saved> RunningCall<S, P, Req, Res, Saved>
where
    S: Service<Req, Response = Res, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<Res, S::Error>>,
    P: Protocol<Req, Res, Saved = Saved>,
{
    /// Like [`receive`](Self::receive), but sends a hedge at `due`. The first success wins.
    pub(super) async fn receive_or_hedge(
        &mut self,
        mut first: Pin<&mut InFlight<F>>,
        due: Instant,
    ) -> Verdict<Res> {
        if let Ok(verdict) = timeout_at(due, self.receive(first.as_mut())).await {
            return verdict;
        }
        let Some((mut hedge, request)) = self.fork() else {
            return self.receive(first).await;
        };
        // The percentile is of whole calls, or hedging would lower it.
        let sent = self.state.attempt.sent;
        let call = self.state.link.call;

        let span = self.state.telemetry.span_or_none();
        let hedging = self.state.context().scope(hedge.attempt(request));
        let mut hedging = Box::pin(hedging.instrument(span));
        let winner = match select(pin!(self.receive(first.as_mut())), &mut hedging).await {
            // Another attempt is already on its way, and may yet succeed.
            Either::Left((Err(failed), hedging)) if failed.failure.is_backends_own() => hedging
                .await
                .map_or(Winner::First(Err(failed)), Winner::Hedge),
            Either::Left((verdict, _)) => Winner::First(verdict),
            Either::Right((Ok(response), _)) => Winner::Hedge(response),
            Either::Right((Err(_), first)) => Winner::First(first.await),
        };
        // What the loser's inner layers say as they are dropped is not about the call.
        Link::new(call).lend(|| {
            drop(hedging);
            first.cancel();
        });

        self.state.decider().end_hedge(hedge.state.has_sent);
        match winner {
            Winner::First(verdict) => verdict,
            Winner::Hedge(response) => {
                // The hedge's state now holds the loser, and withdraws it when it is dropped.
                std::mem::swap(&mut self.state.attempt, &mut hedge.state.attempt);
                std::mem::swap(&mut self.state.route, &mut hedge.state.route);
                self.state.attempt.sent = sent;
                Ok(response)
            }
        }
    }

    /// The hedge and its request, if one can be afforded and has somewhere to go.
    fn fork(&mut self) -> Option<(Self, Req)> {
        let request = self.protocol.duplicate(self.saved.as_ref()?)?;
        let state = self.state.pay_for_hedge(self.protocol.names(&request))?;
        let hedge = Self::new(self.service.clone(), false, self.protocol.clone(), state);
        Some((hedge, request))
    }
}

impl CallState {
    /// When to hedge the attempt that has just been sent. A retry has failed, and is not merely slow.
    #[inline]
    pub(super) fn hedge_due(&self) -> Option<Instant> {
        let delay = self
            .plan
            .hedge
            .as_ref()
            .filter(|_| self.last_failure().is_none())?;
        self.attempt.sent?.checked_add(delay.get()?)
    }

    /// The state of the hedge, if the request is safe to send anywhere and there is room for it.
    fn pay_for_hedge(&mut self, names: Names<'_>) -> Option<Box<Self>> {
        self.follow_reload(Some(names.operation));
        if self.safety.scope != RepeatScope::Anywhere {
            return None;
        }
        let (now, mut route) = (Instant::now(), self.route.clone());
        let candidates = self.candidates(now);
        let own = (self.route.as_ref()).map_or(names.on(self.transport()), |route| route.names());
        let group = route.as_ref().map_or(0, |route| route.group());
        if !candidates.has_spare_room(own, group) {
            return None;
        }
        if let Some(route) = &mut route {
            let is_other = |names: Names<'_>| {
                names.node != own.node && candidates.has_spare_room(names, group)
            };
            route.choice = route
                .find(candidates, group..=group, is_other)
                .or(route.choice.take());
        }
        let allowance = self.plan.hedge.clone()?;
        if !allowance.allow(now, || self.decider().pay_for_hedge(now)) {
            return None;
        }
        self.plan.events.emit(EventKind::Hedged {});

        let mut hedge = self.branch(Role::Hedge);
        hedge.progress = Progress::Waiting;
        hedge.route = route;
        hedge.failover = self
            .failover
            .as_ref()
            .map(|it| Box::new(it.same_transport()));
        hedge.decider().follow(self.decider());
        hedge.attempt.must_queue = true;
        Some(hedge)
    }
}
