//! The facts of a call that do not depend on its types.

use std::sync::Arc;

use tokio::time::Instant;

use super::Role;
use super::attempt::Attempt;
use super::begin::Admission;
use super::decide::RetryDecider;
use super::failover::Failover;
use super::in_force::PlanInForce;
use super::route::Route;
use super::safety::Safety;
use super::timeline::Timeline;
use crate::breaker::Chain;
use crate::context::{Context, Link, Offer, earliest};
use crate::event::{EventKind, Side};
use crate::idempotency::Trail;
use crate::node::NodeId;
use crate::outcome::{Failure, Report, Stop};
use crate::protocol::Traits;
use crate::quota::Demand;
use crate::status::Causes;
use crate::telemetry::CallTelemetry;
use crate::timeout::TimeLimit;

/// Settles when it is dropped, so that a cancelled call leaks nothing and is still accounted for.
pub(super) struct CallState {
    pub(super) role: Role,
    /// Every step reads its settings here. [`follow_reload`](Self::follow_reload) brings them up to date.
    pub(super) plan: PlanInForce,
    /// The call's tie to the layers around it, and what it tells those inside it.
    pub(super) link: Link,
    pub(super) offer: Offer,
    /// A stack's own limit on the whole call. It is kept only for a key or an upload, which need more
    /// of it than the deadline.
    pub(super) total: Option<Box<TimeLimit>>,
    pub(super) deadline: Option<Instant>,
    /// The node that the request itself names.
    pub(super) node: NodeId,
    /// What kind of call this is. It is worked out only while a node is in trouble.
    pub(super) traits: Option<Arc<Traits>>,
    pub(super) safety: Safety,
    pub(super) demand: Demand,
    pub(super) progress: Progress,
    /// Whether any attempt has reached the inner service.
    pub(super) has_sent: bool,
    /// The attempt in hand.
    pub(super) attempt: Attempt,
    pub(super) telemetry: CallTelemetry,
    pub(super) timeline: Timeline,
    pub(super) is_traced: bool,
    /// Set under governance.
    pub(super) admission: Option<Box<Admission>>,
    /// The call has not waited since that admission, so its consent need not be looked up again.
    pub(super) is_just_admitted: bool,
    /// Set where the policy chooses the endpoint.
    pub(super) route: Option<Box<Route>>,
    /// Set for work whose destination is stored before it is sent.
    pub(super) trail: Option<Arc<dyn Trail>>,
    /// Set for a call with transports.
    pub(super) failover: Option<Box<Failover>>,
    /// Made at the first failure or wait, so that a call which succeeds at once does without.
    pub(super) decider: Option<Box<RetryDecider>>,
}

/// How far a call's attempts have come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Progress {
    NotBegun,
    /// Before an attempt, or between two.
    Waiting,
    InFlight,
    /// The attempts are made under a key's claim, and go on if this call is dropped.
    HandedOver,
    Ended,
}

impl CallState {
    #[inline(always)]
    pub(super) fn new(
        role: Role,
        plan: PlanInForce,
        link: Link,
        offer: Offer,
        node: NodeId,
    ) -> Box<Self> {
        // The box comes first, so that the compiler can build the state in it.
        Box::write(
            Box::new_uninit(),
            Self {
                role,
                plan,
                link,
                offer,
                total: None,
                deadline: None,
                node,
                traits: None,
                safety: Safety::UNSETTLED,
                demand: Demand::default(),
                progress: Progress::NotBegun,
                has_sent: false,
                attempt: Attempt::default(),
                telemetry: CallTelemetry::default(),
                timeline: Timeline::default(),
                is_traced: false,
                admission: None,
                is_just_admitted: false,
                route: None,
                trail: None,
                failover: None,
                decider: None,
            },
        )
    }

    /// The state of a part of this call that runs by itself, and tells this one of its end.
    pub(super) fn branch(&self, role: Role) -> Box<Self> {
        let (link, offer) = (Link::new(self.link.call), self.offer.resumed());
        let mut branch = Self::new(role, self.plan.clone(), link, offer, self.node);
        branch.timeline = self.timeline.clone();
        branch.deadline = self.deadline;
        branch.safety = self.safety;
        branch.demand = self.demand;
        branch.traits = self.traits.clone();
        branch.is_traced = self.is_traced;
        branch
    }

    pub(super) fn decider(&mut self) -> &mut RetryDecider {
        let decider = self.decider.get_or_insert_with(|| {
            let plan = self.plan.shared();
            let decider =
                RetryDecider::new(plan, &self.offer, self.node, self.safety, self.deadline);
            Box::new(decider)
        });
        if decider.pauses.traits.is_none() {
            decider.pauses.traits.clone_from(&self.traits);
        }
        decider
    }

    /// Takes up the settings now in force for `operation`, or else for the call's own.
    #[inline]
    pub(super) fn follow_reload(&mut self, operation: Option<&str>) {
        if self.plan.refresh(operation) && self.progress != Progress::NotBegun {
            self.safety.tighten(&self.plan);
            if let Some(decider) = &mut self.decider {
                decider.follow_reload(self.plan.shared(), self.safety);
            }
        }
    }

    /// Notes that the call has waited, so that the clock is read again.
    #[inline]
    pub(super) fn note_time_passed(&mut self) {
        self.offer = self.offer.resumed();
        self.is_just_admitted = false;
    }

    /// The last moment at which an attempt may begin.
    pub(super) fn latest_start(&self) -> Option<Instant> {
        earliest(self.deadline, self.offer.begin_by)
    }

    /// The failure of the attempt before the one in hand.
    #[inline]
    pub(super) fn last_failure(&self) -> Option<&Failure> {
        self.decider.as_ref()?.last_failure.as_ref()
    }

    #[inline]
    pub(super) fn transport(&self) -> Option<&Arc<str>> {
        Some(self.failover.as_ref()?.transport())
    }

    /// The breakers that each attempt passes.
    #[inline]
    pub(super) fn breakers(&self) -> Option<&Arc<Chain>> {
        let chain = self.plan.breakers.as_ref();
        match self.failover {
            Some(_) => chain?.on_transport.as_ref(),
            None => chain,
        }
    }

    /// The breaker that holds calls while it is open. A failover tries its next transport instead.
    pub(super) fn waiting_breaker(&self) -> Option<&Arc<Chain>> {
        let chain = self.plan.breakers.as_ref()?;
        (chain.settings.waits() && self.failover.is_none()).then_some(chain)
    }

    /// Gives the account so far to the layer that is dropping the call, or else to the log.
    #[cold]
    fn abandon(&mut self) {
        self.attempt.telemetry.abandon(&self.plan.events);
        if self.role == Role::Hedge {
            return self.attempt.permits.withdraw();
        }
        if self.role == Role::Limit {
            // A timeout further out ends an attempt like this, and the breaker may count it.
            if let Some(sent) = self.attempt.sent {
                self.plan.nodes.watch.renew(sent.elapsed(), Instant::now());
            }
            return;
        }
        let cancelled = Failure::permanent(Causes::CANCELLED);
        if self.progress == Progress::HandedOver {
            let mut report = Report::of(cancelled);
            report.origin = self.origin_of_unfinished();
            return Context::current().note_cancelled(&report);
        }
        let in_flight = self.progress == Progress::InFlight;
        let account = self.decider().abandon(in_flight);
        let is_heard = self.link.report(account);
        let origin = self.record_cancellation(&cancelled, in_flight);
        let mut report = account.report(cancelled, Some(Stop::Cancelled));
        report.origin = origin;
        Context::current().note_cancelled(&report);
        if !is_heard && report.is_outcome_unknown() && self.plan.events.side() != Side::Server {
            let _span = self.telemetry.enter();
            self.plan.events.emit(EventKind::Failed { report });
        }
    }
}

impl Drop for CallState {
    #[inline]
    fn drop(&mut self) {
        if !matches!(self.progress, Progress::NotBegun | Progress::Ended) {
            self.abandon();
        }
    }
}
