use std::sync::Arc;
use std::time::Duration;

use tower::Layer;

use super::{Consents, Gate, Governance, GovernancePlan, Ledger, Position};
use crate::bounds::IsClone;
use crate::policy::{Audit, Requirement, Restriction};
use crate::telemetry::Events;

/// Checks each attempt before it is sent, and records it. See the [module](crate::governance).
#[derive(Clone, Debug)]
pub struct GovernanceLayer<P> {
    protocol: P,
    plan: GovernancePlan,
    position: Position,
}

impl<P> GovernanceLayer<P> {
    /// A layer with no rules and no ledger. Wherever it stands, its rules hold for each attempt and each
    /// stored result. Below the retry layer it makes the fewest checks.
    pub fn new(protocol: P) -> Self {
        Self {
            protocol,
            plan: GovernancePlan::default(),
            position: Position::Attempt,
        }
    }

    /// Its twin, to go above the idempotency and retry layers. It holds every attempt to the digests
    /// that the call was admitted with, and records how calls end.
    #[must_use]
    pub fn admission(&self) -> Self
    where
        P: Clone,
    {
        Self {
            position: Position::Admission,
            ..self.clone()
        }
    }

    /// Requires a subject, and that subject's consent to `purpose` unless the request declares another
    /// purpose or is an erasure.
    #[must_use]
    pub fn require_consent(mut self, consents: impl Consents, purpose: impl Into<String>) -> Self {
        self.plan.consents = Some(Arc::new(consents));
        self.plan.settings.purpose = Some(purpose.into());
        self.plan.list_backends();
        self
    }

    /// Requires the payload to have the digest that the request declares as
    /// [`masked`](super::Declaration::masked). The payload is read once more for each attempt.
    #[must_use]
    pub fn require_masked(mut self) -> Self {
        self.plan.settings.require.push(Requirement::Masked);
        self
    }

    /// Requires the payload to have the digest that the request declares as
    /// [`validated`](super::Declaration::validated). The payload is read once more for each attempt.
    #[must_use]
    pub fn require_validated(mut self) -> Self {
        self.plan.settings.require.push(Requirement::Validated);
        self
    }

    /// Lets `dataset` go only to these nodes. Letter case does not matter.
    #[must_use]
    pub fn restrict(mut self, dataset: &str, destinations: &[&str]) -> Self {
        let listed = destinations.iter().map(|to| Some((*to).to_owned()));
        self.plan
            .settings
            .restricted
            .extend(listed.chain([None]).map(|destination| Restriction {
                dataset: dataset.to_owned(),
                destination,
            }));
        self
    }

    /// Adds a rule. Every gate must allow an attempt.
    #[must_use]
    pub fn gate(mut self, gate: impl Gate) -> Self {
        self.plan.gates.push(Arc::new(gate));
        self.plan.list_backends();
        self
    }

    /// Records retries, denials and give-ups in `ledger`.
    #[must_use]
    pub fn ledger(mut self, ledger: impl Ledger) -> Self {
        self.plan.ledger = Some(Arc::new(ledger));
        self.plan.list_backends();
        self
    }

    /// Also records first attempts and successes, so that every call waits for the ledger.
    #[must_use]
    pub fn audit_all(mut self) -> Self {
        self.plan.settings.audit = Audit::All;
        self
    }

    /// How long a gate, the consent records or the ledger may take to answer. Default: 5 s.
    #[must_use]
    pub fn timeout(mut self, limit: Duration) -> Self {
        self.plan.settings.timeout = limit;
        self.plan.list_backends();
        self
    }

    /// Sends this layer's events to `events`, whose name is the service's in gates and entries.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.plan.events = events;
        self
    }
}

impl<S: IsClone, P: Clone> Layer<S> for GovernanceLayer<P> {
    type Service = Governance<S, P>;

    fn layer(&self, inner: S) -> Self::Service {
        Governance {
            inner,
            protocol: self.protocol.clone(),
            plan: Arc::new(GovernancePlan {
                events: self.plan.events.or_named(),
                #[cfg(feature = "http-core")]
                follows_redirects: crate::http::Unseen::below_adapter::<S>().redirects,
                ..self.plan.clone()
            }),
            position: self.position,
        }
    }
}
