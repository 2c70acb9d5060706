//! One call's waits for a node that has asked for a pause, is still starting, or may have no room for a
//! retry. It says how long to sleep, and never sleeps.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Plan;
use super::backoff::Sleeps;
use crate::event::EventKind;
use crate::node::{NodeId, NodeRecord, PROBE_INTERVAL, PauseDecision};
use crate::outcome::{CallId, Category, Error, ErrorKind, Failure, Stop};
use crate::protocol::Traits;

/// The longest that the retry of a timeout waits for its node to show that it has room.
const LONGEST_DOUBT: Duration = Duration::from_secs(5);

pub(super) struct Pauses {
    /// What kind of call this is, once that is known.
    pub(super) traits: Option<Arc<Traits>>,
    /// Where the attempt in hand goes.
    node: NodeId,
    /// That node's record, once it is known to have one.
    record: Option<Arc<NodeRecord>>,
    /// How the node stood for the attempt in hand.
    standing: PauseDecision,
    /// When this call began to wait for a start.
    waiting_since: Option<Instant>,
    /// How long pauses have held this call back so far.
    paused_for: Duration,
    /// Set while the last attempt has timed out: when the retry stops waiting for the node to have room.
    doubted_until: Option<Instant>,
}

impl Pauses {
    pub(super) fn at(node: NodeId) -> Self {
        Self {
            traits: None,
            node,
            record: None,
            standing: PauseDecision::Open,
            waiting_since: None,
            paused_for: Duration::ZERO,
            doubted_until: None,
        }
    }

    pub(super) fn node(&self) -> NodeId {
        self.node
    }

    pub(super) fn move_to(&mut self, node: NodeId) {
        if std::mem::replace(&mut self.node, node) != node {
            self.record = None;
            self.standing = PauseDecision::Open;
        }
    }

    /// For a call that goes on to another transport.
    pub(super) fn start_afresh(&mut self, node: NodeId) {
        self.forget_timeout();
        self.waiting_since = None;
        self.move_to(node);
    }

    /// Lets the retry go without waiting for room, since it is not for the node that timed out.
    pub(super) fn forget_timeout(&mut self) {
        self.doubted_until = None;
    }

    pub(super) fn is_start_overdue(&self) -> bool {
        self.standing == PauseDecision::Overdue
    }

    pub(super) fn has_waited_for_start(&self) -> bool {
        self.waiting_since.is_some()
    }

    /// How long the node holds the next attempt back: `None` to send it now.
    pub(super) fn next(
        &mut self,
        sleeps: Sleeps<'_>,
        call: CallId,
    ) -> Result<Option<Duration>, Error> {
        let (settings, now) = (&sleeps.plan.settings, sleeps.now);
        self.record = sleeps
            .plan
            .nodes
            .find(self.node, &settings.retry.budget, now);
        // A call that has met the start itself needs no likeness to others.
        let kind = self
            .traits
            .as_deref()
            .filter(|_| self.waiting_since.is_none());
        self.standing = self.record.as_ref().map_or(PauseDecision::Open, |node| {
            node.with_pause(|pause| pause.decide(settings.warmup.is_some(), kind, now))
        });
        let held = |code, message, wait| {
            Error::refusal(ErrorKind::Paused, call, code, message).with_retry_after(wait)
        };
        match self.standing {
            PauseDecision::Open => self.wait_for_room(sleeps, call),
            PauseDecision::Probe | PauseDecision::Overdue => Ok(None),
            PauseDecision::Starting => self
                .until_next_look(Duration::ZERO, sleeps)
                .map(Some)
                .map_err(|_| held("NodeStarting", "the node is still starting", PROBE_INTERVAL)),
            PauseDecision::Paused(pause) => self
                .wait_out(pause, sleeps)
                .map(Some)
                .map_err(|_| held("NodePaused", "the node has asked for a pause", pause)),
        }
    }

    /// What the last wait from [`next`](Self::next) was for.
    pub(super) fn cause(&self) -> &'static str {
        match self.standing {
            PauseDecision::Paused(_) => "pause",
            PauseDecision::Starting => "warmup",
            _ => "overload",
        }
    }

    fn wait_for_room(
        &mut self,
        sleeps: Sleeps<'_>,
        call: CallId,
    ) -> Result<Option<Duration>, Error> {
        let Sleeps { plan, now, .. } = sleeps;
        let gate = || plan.nodes.gate(self.node, &plan.limits, now);
        self.doubted_until
            .take_if(|_| gate().is_none_or(|gate| gate.allows_retry(now)));
        let Some(until) = self.doubted_until else {
            return Ok(None);
        };
        let wait = sleeps
            .fit(PROBE_INTERVAL / 4, PROBE_INTERVAL / 2)
            .ok()
            .filter(|_| now < until);
        let message = "the node has not shown that it has room for a retry";
        wait.map(Some)
            .ok_or_else(|| Error::refusal(ErrorKind::Overloaded, call, "NoRoomToRetry", message))
    }

    fn wait_out(&mut self, pause: Duration, sleeps: Sleeps<'_>) -> Result<Duration, Stop> {
        // The longer the pauses, the more callers they gather, and the wider those must be spread.
        let least_spread = sleeps.plan.settings.retry.base_delay;
        let spread = least_spread.max(self.paused_for.saturating_add(pause / 2));
        let wait = sleeps.delay(Some(pause), spread)?;
        self.paused_for = self.paused_for.saturating_add(wait);
        Ok(wait)
    }

    /// The sleep between looks at a node that is starting. Its jitter spreads the callers out when
    /// the node is ready.
    pub(super) fn until_next_look(
        &mut self,
        hint: Duration,
        sleeps: Sleeps<'_>,
    ) -> Result<Duration, Stop> {
        let Sleeps { plan, now, .. } = sleeps;
        if hint > plan.settings.retry.max_hint {
            return Err(Stop::HintTooLong);
        }
        // The node's own clock is not enough: any answer resets it, such as one for another model.
        let is_first = self.waiting_since.is_none();
        let waited = now - *self.waiting_since.get_or_insert(now);
        let allowed = plan.settings.warmup.map(|warmup| warmup.max);
        if Some(waited.saturating_add(hint)) >= allowed {
            return Err(Stop::Warmup);
        }
        let wait = sleeps.fit(hint.max(PROBE_INTERVAL / 2), PROBE_INTERVAL)?;
        if is_first {
            plan.events.emit(EventKind::WarmingUp {});
        }
        Ok(wait)
    }

    /// Passes on what a failure says about the whole node. If that is "starting", says whether the
    /// node is still worth waiting for.
    pub(super) fn note_failure(
        &mut self,
        plan: &Plan,
        failure: &Failure,
        now: Instant,
    ) -> Option<bool> {
        let is_doubted = plan.limits.learn && failure.category() == Category::Timeout;
        self.doubted_until = is_doubted.then(|| now + LONGEST_DOUBT.min(plan.limits.attempt()));

        let settings = &plan.settings.retry;
        if let Some(wait) = failure.hint().map(|hint| hint.min(settings.max_hint)) {
            // A hint that comes with contention is about this request, not about the node.
            if settings.pause_on_throttle && failure.category() != Category::Contention {
                self.listed(plan, now)
                    .with_pause(|pause| pause.extend(wait, now));
            }
            if failure.is_throttle() && plan.is_routed() {
                self.listed(plan, now)
                    .with_pause(|pause| pause.avoid(wait, now));
            }
        }
        if let Some(warmup) = plan.settings.warmup_for(failure) {
            let kind = self.traits.clone();
            let node = self.listed(plan, now);
            return Some(
                node.with_pause(|pause| pause.note_starting(warmup, kind.as_deref(), now)),
            );
        }
        // A connection that fails or hangs does not show that the start is over.
        if !matches!(failure.category(), Category::Connection | Category::Timeout) {
            self.note_answered();
        }
        None
    }

    pub(super) fn note_answered(&self) {
        if self.standing != PauseDecision::Open
            && let Some(node) = &self.record
        {
            node.with_pause(|pause| pause.note_started());
        }
    }

    fn listed(&mut self, plan: &Plan, now: Instant) -> &NodeRecord {
        let budget = &plan.settings.retry.budget;
        self.record
            .get_or_insert_with(|| plan.nodes.list(self.node, budget, now))
    }
}
