//! The consent and the gates that keyed work relied on, which are asked again before its result is
//! replayed.
//!
//! This covers what [`below`](super::below) cannot find before the call: a layer inside a router, and
//! the work's own outgoing calls.

use std::sync::{Arc, Weak};

use futures_util::TryFutureExt;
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
    /// What `plan`'s gates have allowed by letting `attempt` go.
    fn of_gates(plan: &GovernancePlan, attempt: &Attempt, kept: &KeptBackends) -> Vec<Self> {
        let grant = |gate| Self::Gate {
            gate,
            attempt: Attempt {
                number: 0,
                ..attempt.clone()
            },
        };
        plan.list_gates(Some(kept)).into_iter().map(grant).collect()
    }

    /// The consent that `attempt` needed under `plan`, if any.
    fn of_consent(plan: &GovernancePlan, attempt: &Attempt, kept: &KeptBackends) -> Option<Self> {
        Some(Self::Consent {
            subject: attempt.subject.clone().filter(|_| !attempt.erasure)?,
            records: plan.list_consents(Some(kept))?,
            purpose: attempt.purpose.clone(),
        })
    }

    pub(crate) fn subject(&self) -> Option<&str> {
        match self {
            Self::Consent { subject, .. } => Some(subject),
            Self::Gate { attempt, .. } => attempt.subject.as_deref(),
        }
    }

    /// The checks that put the same question again.
    fn checks(&self, call: CallId, events: &Events) -> Vec<Check> {
        let open = |plan, declared| Check::of_unsent(Arc::new(plan), call, Names::new(), declared);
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
    /// A repeat passes its call's own rules and `rules_below` anyway, for this subject and declaration.
    pub(crate) call: CallId,
    pub(crate) rules_below: Vec<Arc<GovernancePlan>>,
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
            if let Some(owner) = work.owner.upgrade()
                && let grants = work.grants_to_store(plan, call, attempt)
                && !grants.is_empty()
            {
                owner.note_grants(grants).await?;
            }
        }
        Ok(())
    }

    /// Leaves out what a repeat is asked anyway.
    fn grants_to_store(
        &self,
        plan: &GovernancePlan,
        call: CallId,
        attempt: &Attempt,
    ) -> Vec<Grant> {
        let is_as_declared = self.is_as_declared(plan, attempt);
        if is_as_declared && call == self.call {
            return Vec::new();
        }
        let mut grants = Grant::of_gates(plan, attempt, &self.kept);
        // Unlike a gate, consent does not depend on where the call goes or what it does there.
        let is_below = (self.rules_below.iter()).any(|below| std::ptr::eq(&**below, plan));
        if !(is_as_declared && is_below) {
            grants.extend(Grant::of_consent(plan, attempt, &self.kept));
        }
        grants
    }

    /// Whether `attempt` has the subject and the declaration of the keyed request.
    fn is_as_declared(&self, plan: &GovernancePlan, attempt: &Attempt) -> bool {
        let purpose = (self.declared.purpose.as_deref()).unwrap_or(plan.default_purpose());
        let dataset = (self.declared.dataset.as_ref()).or(plan.settings.dataset.as_ref());
        self.subject.as_deref() == attempt.subject.as_deref()
            && purpose == attempt.purpose
            && dataset == attempt.dataset.as_ref()
            && (attempt.erasure || !self.declared.erasure)
    }
}

/// Admits a repeat only while each of `grants` would be given again. It finds their backends at once.
pub(crate) fn confirm(
    grants: &[Grant],
    call: CallId,
    events: &Events,
) -> impl Future<Output = Result<(), Error>> + use<> {
    let checks = grants.iter().flat_map(|grant| grant.checks(call, events));
    let verdicts = Vec::from_iter(checks.map(|check| Arc::new(check).run(None)));
    try_join_all(verdicts).map_ok(drop)
}
