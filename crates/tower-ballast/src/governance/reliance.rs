//! The consent that keyed work relied on, which is looked up again before its result is replayed.
//!
//! This covers what [`below`](super::below) cannot find before the call: a layer inside a router, and
//! the work's own outgoing calls.

use std::sync::{Arc, Weak};

use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};

use super::check::{Check, Position};
use super::consent_records::RecordsName;
use super::{Attempt, Declaration, GovernancePlan, KeptRules};
use crate::context::{Context, Offer};
use crate::idempotency::Owner;
use crate::outcome::{BoxError, CallId, Error};
use crate::protocol::Names;
use crate::telemetry::Events;

/// One subject's consent to one purpose. It is stored with the key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Grant {
    records: RecordsName,
    pub(crate) subject: String,
    purpose: String,
}

/// Hears of the consent that one piece of keyed work relies on. It travels in the [`Context`].
pub(crate) struct Reliance {
    /// Weak, because the work may hand its context to a task that outlives it.
    pub(crate) owner: Weak<Owner>,
    pub(crate) kept: KeptRules,
    /// That of the keyed work which made this call.
    pub(crate) outer: Option<Arc<Self>>,
    /// A repeat passes its call's own rules and those below anyway, for this subject and declaration.
    pub(crate) call: CallId,
    pub(crate) rules_below: Vec<Arc<GovernancePlan>>,
    pub(crate) subject: Option<Arc<str>>,
    pub(crate) declared: Declaration,
}

impl Reliance {
    /// Stores that `attempt` of `call` relies on consent under `plan`, with each key that it runs under.
    pub(super) async fn note(
        &self,
        plan: &Arc<GovernancePlan>,
        call: CallId,
        attempt: &Attempt,
    ) -> Result<(), BoxError> {
        let subject = attempt.subject.as_ref().filter(|_| !attempt.erasure);
        for work in std::iter::successors(Some(self), |work| work.outer.as_deref()) {
            if !work.asks_anyway(plan, call, attempt)
                && let (Some(subject), Some(owner)) = (subject, work.owner.upgrade())
                && let Some(records) = plan.records_name()
            {
                work.kept.keep(plan);
                let grant = Grant {
                    records,
                    subject: subject.clone(),
                    purpose: attempt.purpose.clone(),
                };
                owner.note_grant(grant).await?;
            }
        }
        Ok(())
    }

    fn asks_anyway(&self, plan: &GovernancePlan, call: CallId, attempt: &Attempt) -> bool {
        let purpose = (self.declared.purpose.as_deref()).unwrap_or(plan.default_purpose());
        (call == self.call || self.rules_below.iter().any(|it| it.has_rules_of(plan)))
            && self.subject.as_deref() == attempt.subject.as_deref()
            && purpose == attempt.purpose
            && !self.declared.erasure
    }
}

/// Admits a repeat only while each of `grants` is in force.
pub(crate) async fn confirm(grants: &[Grant], call: CallId, events: &Events) -> Result<(), Error> {
    let mut checks = Vec::new();
    for grant in grants {
        for plan in grant.records.rules(events) {
            let (mut offer, mut context) = (
                Offer::new(),
                Context::current().with_subject(&*grant.subject),
            );
            offer.call = call;
            let (names, declared) = (Names::new(), Declaration::new().purpose(&grant.purpose));
            let (plan, position) = (Arc::new(plan), Position::Admission);
            let check = Check::open(plan, position, offer, names, declared, &mut context);
            checks.push(Arc::new(check).run(None));
        }
    }
    try_join_all(checks).await.map(drop)
}
