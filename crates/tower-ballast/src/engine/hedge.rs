//! A second attempt beside a slow one. It is admitted like any other, but never waits or retries.

use std::pin::Pin;
use std::task::{self, Poll, ready};

use pin_project::{pin_project, pinned_drop};
use tokio::time::Instant;
use tower::Service;

use super::form::Form;
use super::route::Prospect;
use super::start::Start;
use super::state::CallState;
use crate::context::Link;
use crate::event::EventKind;
use crate::outcome::{BoxError, Repeat};
use crate::protocol::{Names, Protocol, judge};
use crate::telemetry::CallTelemetry;
use crate::timeout::Timer;

#[pin_project(PinnedDrop)]
pub(super) struct Hedge<S, F, P, Req, Saved, M> {
    /// Taken when the time has come. A call is hedged at most once.
    due: Option<Instant>,
    #[pin]
    timer: Timer,
    form: M,
    #[pin]
    in_flight: Option<F>,
    call: Option<CallState<S, P, Req, Saved>>,
}

impl<S, F, P, Req, Saved, M> Hedge<S, F, P, Req, Saved, M>
where
    S: Service<Req, Future = F, Error: Into<BoxError> + 'static> + Clone,
    F: Future<Output = Result<S::Response, S::Error>>,
    P: Protocol<Req, S::Response, Saved = Saved>,
    M: Form<S::Response>,
{
    /// For a call whose attempt has been sent, and is not answered yet.
    #[cold]
    pub(super) fn of(first: &CallState<S, P, Req, Saved>) -> Pin<Box<Self>> {
        let delay = first
            .start
            .plan
            .hedge
            .as_ref()
            .filter(|_| first.safety.anywhere == Repeat::Safe);
        let due = || first.attempt.sent()?.checked_add(delay?.get()?);
        Box::pin(Self {
            due: due(),
            timer: Timer::default(),
            form: M::default(),
            in_flight: None,
            call: None,
        })
    }

    /// Ready only if the hedge has won. It has then ended the call, but for dropping the loser.
    pub(super) fn poll(
        self: Pin<&mut Self>,
        first: &mut CallState<S, P, Req, Saved>,
        is_in_flight: bool,
        cx: &mut task::Context<'_>,
    ) -> Poll<S::Response> {
        let mut this = self.project();
        if let Some(due) = *this.due {
            ready!(this.timer.as_mut().poll_until(due, cx));
            // A call that is already retrying has not been slow, but has failed.
            (*this.due, *this.call) = (None, is_in_flight.then(|| first.second()).flatten());
        }
        let Some(call) = this.call else {
            return Poll::Pending;
        };
        let mut result = ready!(call.poll_next_result(this.in_flight, this.timer, this.form, cx));
        let mut call = this.call.take().expect("matched above");
        match (judge(&call.start.protocol, &mut result), result) {
            (None, Ok(mut response)) => {
                first.attempt.permits.withdraw();
                first.attempt.telemetry.abandon(&first.start.plan.events);
                // The percentile is of whole calls, or hedging would lower it.
                (call.attempt.limit, call.telemetry) =
                    (first.attempt.limit, std::mem::take(&mut first.telemetry));
                call.saved = first.saved.take();
                call.succeed(&mut response);
                return Poll::Ready(response);
            }
            (Some(failure), result) => drop(call.settle_failure(&failure, result.as_ref().err())),
            (None, Err(_)) => {}
        }
        Poll::Pending
    }
}

impl<S, P, Req, Saved> CallState<S, P, Req, Saved>
where
    S: Service<Req>,
    P: Protocol<Req, S::Response, Saved = Saved>,
{
    /// The hedge of this call, if one can be afforded and has somewhere to go.
    fn second(&mut self) -> Option<Self> {
        let request = self.start.protocol.duplicate(self.saved.as_ref()?)?;
        self.next();
        let Start {
            plan,
            shared,
            protocol,
            link,
            offer,
            ..
        } = &self.start;
        let (next, now) = (self.next.as_mut()?, Instant::now());
        let prospect = Prospect {
            plan,
            breakers: shared.breakers(plan),
            now,
        };
        let mut route = next.route.clone();
        let own = next
            .route
            .as_ref()
            .map_or(protocol.names(&request), |route| route.names());
        if !prospect.is_at_ease(own) {
            return None;
        }
        if let Some(route) = &mut route {
            let group = route.choice.as_ref()?.group;
            let is_other = |names: Names<'_>| names.node != own.node && prospect.is_at_ease(names);
            route.choice = route
                .find(prospect, group..=group, is_other)
                .or(route.choice.take());
        }
        if !plan
            .hedge
            .as_ref()?
            .allow(now, || next.decider.pay_for_hedge(now))
        {
            return None;
        }
        plan.events.emit(EventKind::Hedged {});
        let start = Start {
            plan: plan.clone(),
            shared: shared.clone(),
            protocol: protocol.clone(),
            link: Link::new(link.call),
            offer: *offer,
            is_traced: self.start.is_traced,
            slot: None,
            begin_by: None,
        };
        let mut second = Self::new(
            start,
            self.node,
            self.safety,
            None,
            self.deadline,
            CallTelemetry::default(),
        );
        let own = second.next();
        own.decider.follow(&next.decider);
        (own.request, own.route, own.is_hedge) = (Some(request), route, true);
        Some(second)
    }
}

#[pinned_drop]
impl<S, F, P, Req, Saved, M> PinnedDrop for Hedge<S, F, P, Req, Saved, M> {
    fn drop(self: Pin<&mut Self>) {
        let mut this = self.project();
        if let Some(call) = this.call {
            call.start.link.lend(|| this.in_flight.set(None));
            call.attempt.permits.withdraw();
            call.attempt.telemetry.abandon(&call.start.plan.events);
        }
    }
}
