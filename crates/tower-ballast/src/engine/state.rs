//! The facts of a call, as its attempts go on.

use std::pin::Pin;
use std::sync::Arc;

use tokio::time::Instant;

use super::attempt::Attempt;
use super::decide::RetryDecider;
use super::route::Route;
use super::start::Start;
use super::{Plan, Safety};
use crate::endpoint::NodeId;
use crate::governance::Governed;
use crate::limit::Waiter;
use crate::outcome::{Error, Failure};
use crate::telemetry::CallTelemetry;

pub(super) struct CallState<S, P, Req, Saved> {
    pub(super) start: Start<S, P>,
    pub(super) node: NodeId,
    pub(super) safety: Safety,
    pub(super) saved: Option<Saved>,
    pub(super) deadline: Option<Instant>,
    pub(super) telemetry: CallTelemetry,
    pub(super) attempt: Attempt,
    /// Made at the first failure or wait, so that a call which succeeds at once carries none of it.
    pub(super) next: Option<Box<NextAttempt<S, Req>>>,
}

pub(super) struct NextAttempt<S, Req> {
    pub(super) decider: RetryDecider,
    pub(super) step: Step,
    /// The settings now in force, by which the attempt is admitted.
    pub(super) plan: Arc<Plan>,
    pub(super) request: Option<Req>,
    pub(super) route: Option<Route>,
    pub(super) waiter: Waiter,
    pub(super) is_probe: bool,
    pub(super) is_hedge: bool,
    /// Kept through the attempt, because some services cancel their calls when they are dropped.
    pub(super) service: Option<S>,
    pub(super) is_ready: bool,
    pub(super) governed: Option<Governed>,
    pub(super) last_failure: Option<Failure>,
    /// Becomes the cause of a later refusal, so that the caller still sees the real fault.
    pub(super) last_error: Option<Error>,
}

/// Where the next attempt stands. It takes the steps in this order.
pub(super) enum Step {
    /// `None` is for ever.
    Sleep(Option<Instant>),
    Pick,
    Breaker,
    Pause,
    Gate,
    Ready,
    /// Latency that the policy injects.
    Delay(Instant),
    Govern,
    /// The first attempt was refused before the call's future was made.
    Refused(Option<Error>),
}

impl<S, P, Req, Saved> CallState<S, P, Req, Saved> {
    pub(super) fn new(
        start: Start<S, P>,
        node: NodeId,
        safety: Safety,
        saved: Option<Saved>,
        deadline: Option<Instant>,
        telemetry: CallTelemetry,
    ) -> Self {
        Self {
            start,
            node,
            safety,
            saved,
            deadline,
            telemetry,
            attempt: Attempt::default(),
            next: None,
        }
    }

    /// Gives the account so far to a timeout that may be dropping the call.
    pub(super) fn abandon<F>(&mut self, mut in_flight: Pin<&mut Option<F>>) {
        let was_in_flight = in_flight.is_some();
        self.start.link.lend(|| in_flight.set(None));
        self.attempt.telemetry.abandon(&self.start.plan.events);
        let account = self.next().decider.abandon(was_in_flight);
        self.start.link.report(account);
    }

    pub(super) fn next(&mut self) -> &mut NextAttempt<S, Req> {
        let Start { plan, offer, .. } = &self.start;
        self.next.get_or_insert_with(|| {
            Box::new(NextAttempt {
                decider: RetryDecider::new(
                    plan.clone(),
                    offer,
                    self.node,
                    self.safety,
                    self.deadline,
                ),
                step: Step::Pick,
                plan: plan.clone(),
                request: None,
                route: None,
                waiter: Waiter::default(),
                is_probe: false,
                is_hedge: false,
                service: None,
                is_ready: false,
                governed: None,
                last_failure: None,
                last_error: None,
            })
        })
    }
}
