//! A call's transports: which one is in use, and what those before it have shown.

use std::sync::Arc;
use std::time::Duration;

use super::state::CallState;
use crate::breaker::BreakerPermit;
use crate::context::{earliest, has_expired};
use crate::outcome::{Category, Error, ErrorKind, Failure, Stop};
use crate::protocol::Names;

pub(super) struct Failover {
    /// In order of preference. There is at least one.
    transports: Arc<[Arc<str>]>,
    in_use: usize,
    cascade: Cascade,
    /// Every transport so far had an open breaker, or failed in a way that counts.
    all_down: bool,
    /// The soonest that a transport's open breaker will admit a call.
    reopens_in: Option<Duration>,
}

/// The call's standing with the breakers that judge all of its transports together.
enum Cascade {
    NotAsked,
    Refused,
    Passed(Option<BreakerPermit>),
}

impl Failover {
    pub(super) fn new(transports: Arc<[Arc<str>]>) -> Self {
        Self {
            transports,
            in_use: 0,
            cascade: Cascade::NotAsked,
            all_down: true,
            reopens_in: None,
        }
    }

    /// For a hedge, which stays on the transport in use.
    pub(super) fn same_transport(&self) -> Self {
        Self {
            in_use: self.in_use,
            cascade: Cascade::Passed(None),
            ..Self::new(self.transports.clone())
        }
    }

    pub(super) fn transport(&self) -> &Arc<str> {
        &self.transports[self.in_use]
    }

    fn is_last(&self) -> bool {
        self.in_use + 1 == self.transports.len()
    }

    fn take_permit(&mut self) -> Option<BreakerPermit> {
        match &mut self.cascade {
            Cascade::Passed(permit) => permit.take(),
            Cascade::NotAsked | Cascade::Refused => None,
        }
    }

    pub(super) fn succeed(&mut self) {
        if let Some(mut permit) = self.take_permit() {
            permit.settle(None, None);
        }
    }

    /// Ends a call that has failed. The cascade counts that only if every transport is down.
    pub(super) fn fail<Res>(
        &mut self,
        failure: &Failure,
        result: Result<Res, Error>,
        has_sent: bool,
    ) -> Result<Res, Error> {
        let (error, all_down) = (result.as_ref().err(), self.is_last() && self.all_down);
        match self.take_permit() {
            Some(permit) if all_down && is_open(error) => permit.settle_unreachable(has_sent),
            Some(mut permit) if all_down || !failure.counts_against_backend() => {
                permit.settle(Some(failure), error);
            }
            _ => {}
        }
        result.map_err(|error| match self.reopens_in {
            Some(wait) if is_open(Some(&error)) => error.with_retry_after(wait),
            _ => error,
        })
    }
}

fn is_open(error: Option<&Error>) -> bool {
    error.is_some_and(|error| error.kind() == ErrorKind::BreakerOpen)
}

impl CallState {
    /// Passes the breakers that stand over all the transports, once for the call.
    pub(super) fn pass_cascade(&mut self, names: Names<'_>) -> Result<(), Error> {
        let Some(failover) = &mut self.failover else {
            return Ok(());
        };
        if let Cascade::NotAsked = failover.cascade {
            failover.cascade = Cascade::Refused;
            let chain = self.plan.cascade.as_ref();
            let permit = BreakerPermit::acquire(chain, names, &mut self.offer, self.deadline)?;
            // A hang is counted against its transport, and says nothing of the others.
            failover.cascade = Cascade::Passed(permit.map(BreakerPermit::ignoring_drop));
        }
        Ok(())
    }

    /// Says whether a call that has to `stop` on this transport goes on to the next.
    ///
    /// That is not a retry, so a failure that is marked exhausted does not prevent it.
    pub(super) fn may_fail_over(
        &mut self,
        failure: &Failure,
        error: Option<&Error>,
        stop: Stop,
    ) -> Result<(), Stop> {
        let Some(failover) = &mut self.failover else {
            return Err(stop);
        };
        failover.all_down &= is_open(error) || failure.counts_against_backend();
        if is_open(error) {
            failover.reopens_in = earliest(failover.reopens_in, failure.hint());
        }
        if failover.is_last() || matches!(failover.cascade, Cascade::Refused) {
            return Err(stop);
        }
        let is_unavailable = error.is_some_and(|error| {
            use ErrorKind::{BreakerOpen, Paused, Service};
            matches!(error.kind(), BreakerOpen | Paused | Service)
        });
        match failure.category() {
            _ if has_expired(self.latest_start()) => Err(Stop::Deadline),
            Category::Refused if !is_unavailable => Err(stop),
            Category::Refused => self.decider().may_start_afresh(),
            _ if failure.is_backends_own() => self.decider().may_start_afresh(),
            _ => Err(Stop::Permanent),
        }
    }

    /// Each transport gets the policy's attempts anew.
    pub(super) fn move_to_next_transport(&mut self) {
        if let Some(failover) = &mut self.failover {
            failover.in_use += 1;
            tracing::debug!(transport = &**failover.transport(), "failing over");
        }
        self.decider().start_afresh();
    }
}
