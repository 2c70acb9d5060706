//! One admitted call, and what its end says about the backend.

use std::hint::cold_path;
use std::sync::Arc;

use tokio::time::Instant;

use super::Plan;
use super::circuit::Circuit;
use super::machine::{Evidence, Ticket};
use super::plan::refusal;
use crate::context::{self, Call, CallId, Expiry};
use crate::outcome::{Category, Error, ErrorKind, Failure};
use crate::protocol::Names;

/// Settles when dropped, so that a cancelled or panicking probe frees its slot.
pub(crate) struct Admission {
    plan: Arc<Plan>,
    circuit: Arc<Circuit>,
    ticket: Ticket,
    call: CallId,
    may_be_starting: bool,
    started: Instant,
    deadline: Option<Instant>,
    standing: Standing,
    /// The same call's admission by the next breaker of the chain.
    next: Option<Box<Admission>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    /// A drop is weighed by how long the call ran.
    Running,
    /// A drop only gives the ticket back.
    Uncounted,
    Settled,
}

/// An admission whose call is about to be sent. It is far smaller, which keeps the layer's future
/// from being copied as it is built.
pub(super) enum Leave<'a> {
    Unguarded,
    /// By one breaker, which is closed. The ticket holds nothing, so it needs no settling if lost.
    Closed(&'a Arc<Plan>, Arc<Circuit>, Ticket),
    Admitted(Box<Admission>),
}

impl<'a> Leave<'a> {
    /// Decides as [`Admission::acquire`] does.
    #[inline(always)]
    pub(super) fn ask(
        plan: Option<&'a Arc<Plan>>,
        names: Names<'_>,
        mut call: Call,
    ) -> Result<Self, Error> {
        let Some(first) = plan else {
            return Ok(Self::Unguarded);
        };
        if first.next().is_none()
            && let Some(circuit) = first.find(names)
            && let Some(ticket) = circuit.admit_if_closed()
        {
            return Ok(Self::Closed(first, circuit, ticket));
        }
        cold_path();
        let admission = Admission::acquire(plan, names, &mut call)?;
        Ok(admission.map_or(Self::Unguarded, |a| Self::Admitted(Box::new(a))))
    }

    #[inline(always)]
    pub(super) fn used(self, call: &Call, started: Instant) -> Option<Admission> {
        match self {
            Self::Unguarded => None,
            Self::Closed(plan, circuit, ticket) => {
                Some(Admission::new(plan, circuit, ticket, call, started))
            }
            Self::Admitted(admission) => {
                cold_path();
                Some(*admission)
            }
        }
    }
}

impl Admission {
    /// Admits a call by every breaker of a chain, or by none. `Ok(None)` is a call that no breaker
    /// guards.
    #[inline(never)]
    pub(crate) fn acquire(
        plan: Option<&Arc<Plan>>,
        names: Names<'_>,
        call: &mut Call,
    ) -> Result<Option<Self>, Error> {
        let Some(plan) = plan else { return Ok(None) };
        let (key, started) = (plan.settings.key_of(names), call.now());
        let Some(circuit) = plan.table.circuit(key, plan, started) else {
            return Self::acquire(plan.next(), names, call);
        };
        let ticket = match circuit.admit_if_closed() {
            Some(ticket) => ticket,
            None => Self::probe(plan, &circuit, names, call)?,
        };
        let mut admission = Self::new(plan, circuit, ticket, call, started);
        // If a later breaker refuses, the ticket goes back unused.
        admission.standing = Standing::Uncounted;
        admission.next = Self::acquire(plan.next(), names, call)?.map(Box::new);
        admission.standing = Standing::Running;
        Ok(Some(admission))
    }

    #[inline(always)]
    fn new(
        plan: &Arc<Plan>,
        circuit: Arc<Circuit>,
        ticket: Ticket,
        call: &Call,
        started: Instant,
    ) -> Self {
        Self {
            started,
            plan: plan.clone(),
            circuit,
            ticket,
            call: call.id,
            may_be_starting: call.may_be_starting(),
            deadline: context::deadline(),
            standing: Standing::Running,
            next: None,
        }
    }

    /// Asks the whole chain first, so that a call which will be refused takes no probe's slot.
    #[cold]
    fn probe(
        plan: &Plan,
        circuit: &Circuit,
        names: Names<'_>,
        call: &mut Call,
    ) -> Result<Ticket, Error> {
        let now = call.now();
        plan.check(names, call.id, now)?;
        circuit
            .admit(plan, now)
            .map_err(|wait| refusal(&circuit.key, wait, call.id))
    }

    #[inline]
    pub(crate) fn settle(&mut self, failure: Option<&Failure>, error: Option<&Error>) {
        match failure {
            None if self.next.is_none() => self.record(Evidence::Healthy),
            _ => self.conclude(&|each| failure.map_or(Evidence::Healthy, |f| each.weigh(f, error))),
        }
    }

    /// Ends a failover in which every transport failed or had an open breaker.
    pub(crate) fn settle_unreachable(mut self, anything_sent: bool) {
        self.conclude(&|each| {
            // Open transports show that their node is down, though they cannot fail its probe.
            let shown = each.circuit.key.names().is_node() && each.ticket.probe.is_none();
            if anything_sent || shown {
                Evidence::Unhealthy
            } else {
                Evidence::None
            }
        });
    }

    /// Makes a drop count for nothing, however late it comes.
    pub(crate) fn ignoring_drop(mut self) -> Self {
        let mut next = Some(&mut self);
        while let Some(each) = next {
            each.standing = Standing::Uncounted;
            next = each.next.as_deref_mut();
        }
        self
    }

    fn conclude(&mut self, weigh: &dyn Fn(&Self) -> Evidence) {
        self.record(weigh(self));
        if let Some(next) = &mut self.next {
            next.conclude(weigh);
        }
    }

    #[inline]
    fn record(&mut self, evidence: Evidence) {
        if std::mem::replace(&mut self.standing, Standing::Settled) != Standing::Settled {
            self.circuit.settle(&self.plan, self.ticket, evidence);
        }
    }

    fn weigh(&self, failure: &Failure, error: Option<&Error>) -> Evidence {
        match failure.category() {
            Category::Client | Category::Contention => Evidence::Healthy,
            _ if !failure.counts_against_backend() => Evidence::None,
            _ if self.may_be_starting && failure.code() == Failure::CONNECTION_REFUSED => {
                Evidence::None
            }
            Category::Timeout if self.was_cut_short(error) => self.weigh_cut_short(),
            _ => Evidence::Unhealthy,
        }
    }

    fn was_cut_short(&self, error: Option<&Error>) -> bool {
        match error {
            Some(ours) if ours.kind() == ErrorKind::Timeout => !ours.is_full_timeout(),
            // The backend's own timeout may be only its obedience to a short deadline that we sent.
            _ => self
                .deadline
                .is_some_and(|at| at - self.started < self.plan.settings.slow_after),
        }
    }

    fn weigh_cut_short(&self) -> Evidence {
        let slow = self.started.elapsed() >= self.plan.settings.slow_after;
        if slow {
            Evidence::Unhealthy
        } else {
            Evidence::None
        }
    }

    #[cold]
    fn abandon(&mut self) {
        let had_whole_limit = Expiry::current().is_some_and(|expiry| {
            expiry.call == self.call && expiry.full_since == Some(self.started)
        });
        self.record(match self.standing {
            Standing::Running if had_whole_limit => Evidence::Unhealthy,
            Standing::Running if !std::thread::panicking() => self.weigh_cut_short(),
            _ => Evidence::None,
        });
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        if self.standing != Standing::Settled {
            self.abandon();
        }
    }
}
