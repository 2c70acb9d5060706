//! A breaker's settings joined to its state, and to the further breakers that a call must pass.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::circuit::Circuit;
use super::machine::{Evidence, LONGEST_PROBE_GAP, Machine, Ticket};
use super::open_nodes::{FollowsNodes, OpenNodeCount, OpenNodes};
use super::{BreakerSettings, Table};
use crate::context::earliest;
use crate::event::{BreakerKey, DEFAULT_BREAKER};
use crate::outcome::{CallId, Error, ErrorKind};
use crate::protocol::{Names, Traits};
use crate::queue::{Place, Queue, QueueRequest, Turn};
use crate::telemetry::Events;

/// All that a call needs, behind one reference count. The table outlives a change of settings.
#[derive(Clone, Debug)]
pub(crate) struct Chain {
    pub(crate) settings: BreakerSettings,
    pub(crate) table: Arc<Table>,
    pub(crate) events: Events,
    /// The stage of a call that names none.
    pub(crate) stage: Option<Arc<str>>,
    next: Option<Arc<Chain>>,
    /// What stands in for this chain on one transport of a failover.
    pub(crate) on_transport: Option<Arc<Chain>>,
}

impl Chain {
    pub(crate) fn new(settings: BreakerSettings, table: Arc<Table>, events: Events) -> Self {
        Self {
            settings,
            table,
            events,
            stage: None,
            next: None,
            on_transport: None,
        }
    }

    /// Links `chains`, so that a call takes all of their permits or none.
    pub(crate) fn link<'a>(
        chains: impl DoubleEndedIterator<Item = &'a Chain>,
        on_transport: Option<Arc<Chain>>,
    ) -> Option<Arc<Chain>> {
        chains.rfold(None, |next, chain| {
            Some(Arc::new(Chain {
                next,
                on_transport: on_transport.clone(),
                ..chain.clone()
            }))
        })
    }

    #[inline]
    pub(super) fn next(&self) -> Option<&Arc<Chain>> {
        self.next.as_ref()
    }

    /// Those of a call's names that this chain's breakers are keyed by.
    #[inline]
    pub(super) fn key_of<'a>(&'a self, names: Names<'a>) -> Names<'a> {
        self.settings.key_of(names.or_stage(self.stage.as_deref()))
    }

    /// This chain's breaker for a call, if it has one yet.
    pub(super) fn find(&self, names: Names<'_>) -> Option<Arc<Circuit>> {
        self.table.find(self.key_of(names))
    }

    /// Makes the brakes among `chains` follow `nodes`, in place of those that did.
    pub(crate) fn install_brakes(nodes: &OpenNodes, chains: &[Arc<Chain>]) {
        let brakes = chains
            .iter()
            .filter(|chain| chain.settings.cluster.is_some());
        nodes.replace_brakes(brakes.map(|brake| Arc::downgrade(brake) as _).collect());
    }

    pub(super) fn change<R>(&self, circuit: &Circuit, f: impl FnOnce(&mut Machine) -> R) -> R {
        circuit.change(&self.settings, &self.events, f)
    }

    pub(super) fn admit(&self, circuit: &Circuit, now: Instant) -> Result<Ticket, Duration> {
        self.change(circuit, |machine| machine.admit(&self.settings, now))
    }

    #[cold]
    pub(super) fn settle(
        &self,
        circuit: &Circuit,
        ticket: Ticket,
        evidence: Evidence,
        call: Option<&Traits>,
        sent: Instant,
    ) {
        // A brake follows the share of open nodes, and not the results of calls.
        let evidence = self.settings.cluster.map_or(evidence, |_| Evidence::None);
        let (threshold, now) = (self.threshold(), Instant::now());
        if evidence == Evidence::Unhealthy {
            self.table.watch.renew(now - sent, now);
        }
        let was_open = circuit.admit_if_closed().is_none();
        self.change(circuit, |machine| {
            machine.settle(
                ticket,
                evidence,
                call,
                &self.settings,
                threshold,
                (sent, now),
            )
        });
        if was_open && circuit.admit_if_closed().is_some() {
            // The calls that would have made good probes lose their lead.
            circuit
                .queue
                .get()
                .into_iter()
                .for_each(|queue| queue.wake_all());
        }
        self.wake_waiting(circuit);
    }

    pub(super) fn wake_waiting(&self, circuit: &Circuit) {
        let has_waiters = circuit
            .queue
            .get()
            .is_some_and(|queue| queue.wake_front(true));
        if self.settings.waits() && !has_waiters {
            self.change(circuit, Machine::forget_outage_if_over);
        }
    }

    pub(super) fn spares(&self, circuit: &Circuit, names: Names<'_>, now: Instant) -> bool {
        circuit.read(|machine| machine.spares(&self.settings, names.traits(), now))
    }

    /// Takes a call's turn at a waiting breaker: `Go(true)` as its probe. Also says whether the
    /// breaker is open.
    pub(crate) fn poll_turn(
        &self,
        names: Names<'_>,
        place: &mut Option<Place>,
        mut queue_request: QueueRequest<'_>,
        (came, now): (Instant, Instant),
    ) -> (Turn<bool>, bool) {
        // An operator's order is a refusal, which the permit gives.
        let circuit = self
            .find(names)
            .filter(|circuit| !circuit.read(Machine::is_forced));
        let is_open = circuit
            .as_ref()
            .is_some_and(|circuit| circuit.admit_if_closed().is_none());
        let Some(circuit) = circuit.filter(|_| is_open || place.is_some()) else {
            *place = None;
            return (Turn::Go(false), false);
        };
        let evidence_ends = circuit
            .read(|machine| machine.evidence_ends(came))
            .filter(|_| is_open);
        if evidence_ends.is_some_and(|end| end <= now)
            || (place.is_none() && self.spares(&circuit, names, now))
        {
            return (Turn::Go(true), true);
        }
        if place.is_none() {
            self.change(&circuit, |machine| machine.note_waiter(now));
        }
        queue_request.rank.1 &= is_open;
        // New calls can still be prompt, and old ones have the least time left.
        let queue = circuit
            .queue
            .get_or_init(|| Arc::new(Queue::newest_first()));
        let release = || self.change(&circuit, |machine| machine.release(&self.settings, now));
        let turn = match queue.poll_turn(place, queue_request, release) {
            Turn::Wait(until) => Turn::Wait(earliest(until, evidence_ends)),
            turn => turn,
        };
        (turn, is_open)
    }

    /// Whether this breaker is open, and not by an operator's order.
    pub(crate) fn holds_callers(&self, names: Names<'_>) -> bool {
        self.find(names).is_some_and(|circuit| {
            circuit.admit_if_closed().is_none() && !circuit.read(Machine::is_forced)
        })
    }

    /// The refusal of a call that has waited for this breaker in vain.
    pub(crate) fn still_open(&self, names: Names<'_>, call: CallId) -> Error {
        let key = BreakerKey::new(&self.table.name().into(), self.key_of(names));
        refusal(&key, LONGEST_PROBE_GAP, call)
    }

    /// Whether this is a waiting breaker, and it alone stands in the way of a call.
    pub(crate) fn is_worth_waiting_for(&self, names: Names<'_>, now: Instant) -> bool {
        self.settings.waits()
            && !self
                .find(names)
                .is_some_and(|circuit| circuit.read(Machine::is_forced))
            && self
                .next()
                .is_none_or(|next| next.check(names, CallId::NONE, now).is_ok())
    }

    /// Whether every breaker is closed, with no call waiting.
    pub(crate) fn is_closed_with_no_queue(&self, names: Names<'_>) -> bool {
        self.find(names)
            .is_none_or(|circuit| circuit.admit_if_closed().is_some() && circuit.waiting() == 0)
            && self
                .next()
                .is_none_or(|next| next.is_closed_with_no_queue(names))
    }

    /// The failures in a row that open the breaker now.
    pub(super) fn threshold(&self) -> u32 {
        let healthy = self.settings.failure_threshold;
        self.settings.component.map_or(healthy, |component| {
            let span = f64::from(component.degraded_threshold) - f64::from(healthy);
            (f64::from(healthy) + span * self.table.open_nodes.count().open_share()).round() as u32
        })
    }

    /// The refusal that this chain would give, from the breaker with the longest wait. It changes
    /// nothing.
    pub(crate) fn check(&self, names: Names<'_>, call: CallId, now: Instant) -> Result<(), Error> {
        let refusals =
            std::iter::successors(Some(self), |chain| chain.next.as_deref()).filter_map(|chain| {
                let circuit = chain
                    .find(names)
                    .filter(|it| it.admit_if_closed().is_none() && !chain.spares(it, names, now))?;
                let wait = circuit.read(|machine| machine.refusal(&chain.settings, now))?;
                Some((circuit, wait))
            });
        match refusals.max_by_key(|(_, wait)| *wait) {
            Some((circuit, wait)) => Err(refusal(&circuit.key, wait, call)),
            None => Ok(()),
        }
    }
}

impl FollowsNodes for Chain {
    fn follow(&self, count: OpenNodeCount) {
        let tripped = self
            .settings
            .cluster
            .is_some_and(|brake| brake.trips(count));
        self.change(self.table.unnamed(), |machine| {
            machine.follow(tripped, Instant::now())
        });
    }
}

pub(super) fn refusal(key: &BreakerKey, wait: Duration, call: CallId) -> Error {
    let message = match key.breaker() {
        DEFAULT_BREAKER => format!("the circuit breaker for {key} is open"),
        name => format!("the circuit breaker `{name}` for {key} is open"),
    };
    Error::refusal(ErrorKind::BreakerOpen, call, "BreakerOpen", message).with_retry_after(wait)
}
