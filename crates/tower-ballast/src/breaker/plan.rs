//! A breaker's settings joined to its state, and to the further breakers that a call must pass.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::circuit::Circuit;
use super::{Settings, Table};
use crate::context::CallId;
use crate::event::{BreakerKey, DEFAULT_BREAKER, Events};
use crate::outcome::{Error, ErrorKind};
use crate::protocol::Names;

/// All that a call needs, behind one reference count. The table outlives a change of settings.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    pub(crate) settings: Settings,
    pub(crate) table: Arc<Table>,
    pub(crate) events: Events,
    next: Option<Arc<Plan>>,
    /// What stands in for this chain on one transport of a failover.
    pub(crate) on_transport: Option<Arc<Plan>>,
}

impl Plan {
    pub(crate) fn new(settings: Settings, table: Arc<Table>, events: Events) -> Self {
        Self {
            settings,
            table,
            events,
            next: None,
            on_transport: None,
        }
    }

    /// Links `plans`, so that a call takes all of their permits or none.
    pub(crate) fn chain<'a>(
        plans: impl DoubleEndedIterator<Item = &'a Plan>,
        on_transport: Option<Arc<Plan>>,
    ) -> Option<Arc<Plan>> {
        plans.rfold(None, |next, plan| {
            Some(Arc::new(Plan {
                next,
                on_transport: on_transport.clone(),
                ..plan.clone()
            }))
        })
    }

    #[inline]
    pub(super) fn next(&self) -> Option<&Arc<Plan>> {
        self.next.as_ref()
    }

    /// This plan's breaker for a call, if it has one yet.
    #[inline(always)]
    pub(super) fn find(&self, names: Names<'_>) -> Option<Arc<Circuit>> {
        if names.is_empty() {
            self.table.find_unnamed()
        } else {
            self.find_named(names)
        }
    }

    fn find_named(&self, names: Names<'_>) -> Option<Arc<Circuit>> {
        self.table.find(self.settings.key_of(names))
    }

    /// The failures in a row that open the breaker now.
    pub(super) fn threshold(&self) -> u32 {
        let healthy = self.settings.failure_threshold;
        self.settings
            .degraded_threshold
            .map_or(healthy, |degraded| {
                let span = f64::from(degraded) - f64::from(healthy);
                (f64::from(healthy) + span * self.table.census().open_share()).round() as u32
            })
    }

    /// The refusal that this chain would give, from the breaker with the longest wait. It changes
    /// nothing.
    pub(crate) fn check(&self, names: Names<'_>, call: CallId, now: Instant) -> Result<(), Error> {
        let refusals =
            std::iter::successors(Some(self), |plan| plan.next.as_deref()).filter_map(|plan| {
                let circuit = plan.find(names)?;
                let wait = circuit.read(|machine| machine.refusal(&plan.settings, now))?;
                Some((circuit, wait))
            });
        match refusals.max_by_key(|(_, wait)| *wait) {
            Some((circuit, wait)) => Err(refusal(&circuit.key, wait, call)),
            None => Ok(()),
        }
    }
}

pub(super) fn refusal(key: &BreakerKey, wait: Duration, call: CallId) -> Error {
    let message = match key.breaker() {
        DEFAULT_BREAKER => format!("the circuit breaker for {key} is open"),
        name => format!("the circuit breaker `{name}` for {key} is open"),
    };
    Error::refusal(ErrorKind::BreakerOpen, call, "BreakerOpen", message).with_retry_after(wait)
}
