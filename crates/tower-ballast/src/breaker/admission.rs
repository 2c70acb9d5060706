//! One admitted call, and what its end says about the backend.

use std::sync::Arc;

use tokio::time::Instant;

use super::Plan;
use super::circuit::Circuit;
use super::machine::{Evidence, Ticket};
use super::plan::refusal;
use crate::context::{self, Call, Expiry};
use crate::outcome::{Category, Error, ErrorKind, Failure};
use crate::protocol::Names;

/// Settles when dropped, so that a cancelled or panicking probe frees its slot.
pub(crate) struct Admission {
    plan: Arc<Plan>,
    circuit: Arc<Circuit>,
    ticket: Ticket,
    call: Call,
    started: Instant,
    deadline: Option<Instant>,
    /// `None` until the call has a result.
    evidence: Option<Evidence>,
    /// The same call's admission by the next breaker of the chain.
    next: Option<Box<Admission>>,
}

impl Admission {
    /// Admits a call by every breaker of a chain, or by none. `Ok(None)` is a call that no breaker
    /// guards.
    #[inline]
    pub(crate) fn acquire(
        plan: Option<Arc<Plan>>,
        names: Names<'_>,
        call: &mut Call,
    ) -> Result<Option<Self>, Error> {
        let Some(plan) = plan else { return Ok(None) };
        let started = call.now();
        let Some(circuit) = plan
            .table
            .circuit(plan.settings.key_of(names), &plan, started)
        else {
            return Ok(Self::acquire_rest(&plan, names, call)?.map(|rest| *rest));
        };
        let ticket = match circuit.admit_if_closed() {
            Some(ticket) => ticket,
            None => Self::probe(&plan, &circuit, names, call)?,
        };
        let mut admission = Self {
            plan,
            circuit,
            ticket,
            call: *call,
            started,
            deadline: context::deadline(),
            // If a later breaker refuses, the ticket goes back unused.
            evidence: Some(Evidence::None),
            next: None,
        };
        if admission.plan.next().is_some() {
            admission.next = Self::acquire_rest(&admission.plan, names, call)?;
        }
        admission.evidence = None;
        Ok(Some(admission))
    }

    #[inline(never)]
    fn acquire_rest(
        plan: &Plan,
        names: Names<'_>,
        call: &mut Call,
    ) -> Result<Option<Box<Self>>, Error> {
        Ok(Self::acquire(plan.next().cloned(), names, call)?.map(Box::new))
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
    pub(crate) fn settle(mut self, failure: Option<&Failure>, error: Option<&Error>) {
        self.conclude(|each| failure.map_or(Evidence::Healthy, |f| each.weigh(f, error)));
    }

    /// Ends a failover in which every transport failed or had an open breaker.
    pub(crate) fn settle_unreachable(mut self, anything_sent: bool) {
        self.conclude(|each| {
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
        self.conclude(|_| Evidence::None);
        self
    }

    #[inline]
    fn conclude(&mut self, weigh: impl Fn(&Self) -> Evidence) {
        let mut next = Some(self);
        while let Some(each) = next {
            each.evidence = Some(weigh(each));
            next = each.next.as_deref_mut();
        }
    }

    fn weigh(&self, failure: &Failure, error: Option<&Error>) -> Evidence {
        match failure.category() {
            Category::Client | Category::Contention => Evidence::Healthy,
            _ if !failure.counts_against_backend() => Evidence::None,
            _ if self.call.may_be_starting && failure.code() == Failure::CONNECTION_REFUSED => {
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
    fn weigh_dropped(&self) -> Evidence {
        let had_whole_limit = Expiry::current().is_some_and(|expiry| {
            expiry.call == self.call.id && expiry.full_since == Some(self.started)
        });
        if had_whole_limit {
            Evidence::Unhealthy
        } else if std::thread::panicking() {
            Evidence::None
        } else {
            self.weigh_cut_short()
        }
    }
}

impl Drop for Admission {
    #[inline]
    fn drop(&mut self) {
        let evidence = self.evidence.unwrap_or_else(|| self.weigh_dropped());
        self.circuit.settle(&self.plan, self.ticket, evidence);
    }
}
