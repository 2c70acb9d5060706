//! One admitted call, and what its end says about the backend.

use std::sync::Arc;

use tokio::time::Instant;

use super::Plan;
use super::circuit::Circuit;
use super::machine::{Evidence, Ticket};
use crate::context::{self, Call, Expiry};
use crate::outcome::{Category, Error, ErrorKind, Failure};
use crate::protocol::Names;

/// Settles when dropped, so that a cancelled or panicking probe frees its slot.
pub(super) struct Permit {
    plan: Arc<Plan>,
    circuit: Arc<Circuit>,
    ticket: Ticket,
    call: Call,
    started: Instant,
    deadline: Option<Instant>,
    /// `None` until the call has a result.
    evidence: Option<Evidence>,
}

impl Permit {
    /// Admits a call or refuses it. `Ok(None)` is a call that no breaker guards.
    #[inline]
    pub(super) fn acquire(
        plan: Arc<Plan>,
        names: Names<'_>,
        call: &mut Call,
    ) -> Result<Option<Self>, Error> {
        let started = call.now();
        let Some(circuit) = plan
            .table
            .circuit(plan.settings.key_of(names), &plan, started)
        else {
            return Ok(None);
        };
        let ticket = circuit.admit(&plan, started).map_err(|wait| {
            let message = format!("the circuit breaker for {} is open", circuit.key);
            Error::refusal(ErrorKind::BreakerOpen, call.id, "BreakerOpen", message)
                .with_retry_after(wait)
        })?;
        let deadline = context::deadline();
        Ok(Some(Self {
            plan,
            circuit,
            ticket,
            call: *call,
            started,
            deadline,
            evidence: None,
        }))
    }

    #[inline]
    pub(super) fn settle(mut self, failure: Option<&Failure>, error: Option<&Error>) {
        self.evidence = Some(failure.map_or(Evidence::Healthy, |f| self.weigh(f, error)));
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

impl Drop for Permit {
    #[inline]
    fn drop(&mut self) {
        let evidence = self.evidence.unwrap_or_else(|| self.weigh_dropped());
        self.circuit.settle(&self.plan, self.ticket, evidence);
    }
}
