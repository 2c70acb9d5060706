//! The consent and the gates that keyed work relied on, which are asked again before its result is
//! replayed.
//!
//! This covers what [`below`](super::below) cannot find before the call: a layer inside a router, and
//! the work's own outgoing calls.

use std::sync::{Arc, Weak};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::check::Check;
use super::directory::BackendName;
use super::{Attempt, Declaration, Digest, GovernancePlan, KeptBackends};
use crate::idempotency::Owner;
use crate::outcome::{BoxError, CallId, Error};
use crate::protocol::Names;
use crate::telemetry::Events;

/// One answer that let the work go on. It is stored with the key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Grant {
    Consent {
        records: BackendName,
        subject: String,
        purpose: String,
    },
    Gate {
        gate: BackendName,
        #[serde(with = "StoredAttempt")]
        attempt: Attempt,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Attempt")]
struct StoredAttempt {
    #[serde(skip)]
    number: u32,
    service: String,
    operation: String,
    destination: String,
    may_be_redirected: bool,
    run_id: Option<String>,
    subject: Option<String>,
    purpose: String,
    dataset: Option<String>,
    masked: Option<Digest>,
    validated: Option<Digest>,
    erasure: bool,
}

impl Grant {
    /// All that `plan`'s backends have allowed by letting `attempt` go.
    fn all_for(plan: &GovernancePlan, attempt: &Attempt, kept: &KeptBackends) -> Vec<Self> {
        let gates = plan
            .list_gates(Some(kept))
            .into_iter()
            .map(|gate| Self::Gate {
                gate,
                attempt: Attempt {
                    number: 0,
                    ..attempt.clone()
                },
            });
        let subject = attempt.subject.clone().filter(|_| !attempt.erasure);
        let consent =
            (plan.list_consents(Some(kept)).zip(subject)).map(|(records, subject)| Self::Consent {
                records,
                subject,
                purpose: attempt.purpose.clone(),
            });
        gates.chain(consent).collect()
    }

    pub(crate) fn subject(&self) -> Option<&str> {
        match self {
            Self::Consent { subject, .. } => Some(subject),
            Self::Gate { attempt, .. } => attempt.subject.as_deref(),
        }
    }

    /// The checks that put the same question again.
    fn checks(&self, call: CallId, events: &Events) -> Vec<Check> {
        let open = |plan, declared| Check::of_repeat(Arc::new(plan), call, Names::new(), declared);
        match self {
            Self::Consent {
                records,
                subject,
                purpose,
            } => Vec::from_iter(records.consent_rules(events).into_iter().map(|plan| {
                let mut check = open(plan, Declaration::new().purpose(purpose));
                check.attempt.subject = Some(subject.clone());
                check
            })),
            Self::Gate { gate, attempt } => {
                Vec::from_iter(gate.gate_rules(events).into_iter().map(|plan| {
                    let mut check = open(plan, Declaration::new());
                    check.attempt = attempt.clone();
                    check
                }))
            }
        }
    }
}

/// Hears of the grants that one piece of keyed work relies on. It travels in the
/// [`Context`](crate::Context).
pub(crate) struct Reliance {
    /// Weak, because the work may hand its context to a task that outlives it.
    pub(crate) owner: Weak<Owner>,
    pub(crate) kept: KeptBackends,
    /// That of the keyed work which made this call.
    pub(crate) outer: Option<Arc<Self>>,
    /// A repeat passes its call's own rules anyway, for this subject and declaration.
    pub(crate) call: CallId,
    pub(crate) subject: Option<Arc<str>>,
    pub(crate) declared: Declaration,
}

impl Reliance {
    /// Stores that `attempt` of `call` relies on `plan`'s backends, with each key that it runs under.
    pub(super) async fn note(
        &self,
        plan: &GovernancePlan,
        call: CallId,
        attempt: &Attempt,
    ) -> Result<(), BoxError> {
        for work in std::iter::successors(Some(self), |work| work.outer.as_deref()) {
            if !work.asks_anyway(plan, call, attempt)
                && let Some(owner) = work.owner.upgrade()
                && let grants = Grant::all_for(plan, attempt, &work.kept)
                && !grants.is_empty()
            {
                owner.note_grants(grants).await?;
            }
        }
        Ok(())
    }

    fn asks_anyway(&self, plan: &GovernancePlan, call: CallId, attempt: &Attempt) -> bool {
        let purpose = (self.declared.purpose.as_deref()).unwrap_or(plan.default_purpose());
        let dataset = (self.declared.dataset.as_ref()).or(plan.settings.dataset.as_ref());
        call == self.call
            && self.subject.as_deref() == attempt.subject.as_deref()
            && purpose == attempt.purpose
            && dataset == attempt.dataset.as_ref()
            && (attempt.erasure || !self.declared.erasure)
    }
}

/// Admits a repeat only while each of `grants` would be given again.
pub(crate) async fn confirm(grants: &[Grant], call: CallId, events: &Events) -> Result<(), Error> {
    let checks = grants.iter().flat_map(|grant| grant.checks(call, events));
    let verdicts = Vec::from_iter(checks.map(|check| Arc::new(check).run(None)));
    try_join_all(verdicts).await.map(drop)
}
