//! The consent that keyed work relied on, which is looked up again before its result is replayed.
//!
//! This covers what [`below`](super::below) cannot find before the call: a layer inside a router, and
//! the work's own outgoing calls.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use serde::{Deserialize, Serialize};

use super::check::{Check, Position};
use super::{Consents, Declaration, GovernancePlan};
use crate::context::{Context, Offer};
use crate::outcome::{BoxError, CallId, Error};
use crate::protocol::Names;
use crate::support::lock;
use crate::telemetry::Events;

/// Work that relies on more than this leaves no result to replay.
const MAX_GRANTS: usize = 1024;
/// How many sets of consent records one storing layer keeps at hand.
const MAX_MET: usize = 16;

/// One subject's consent to one purpose. It is stored with the result.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Grant {
    /// The default purpose of the rules that asked, by which another process finds their records.
    records: String,
    subject: String,
    purpose: String,
}

/// Gathers the grants of one piece of keyed work. It travels in the [`Context`].
pub(crate) struct Reliance {
    /// A repeat of this call, for this subject, passes its own rules and those below anyway.
    call: CallId,
    subject: Option<String>,
    rules_below: Vec<Arc<GovernancePlan>>,
    met: MetRecords,
    grants: Mutex<BTreeSet<Grant>>,
    /// That of the keyed work which made this call.
    outer: Option<Arc<Self>>,
}

impl Reliance {
    pub(crate) fn start(
        call: CallId,
        rules_below: Vec<Arc<GovernancePlan>>,
        met: MetRecords,
        context: &mut Context,
    ) -> Arc<Self> {
        let reliance = Arc::new(Self {
            call,
            subject: context.subject().map(str::to_owned),
            rules_below,
            met,
            grants: Mutex::default(),
            outer: context.reliance(),
        });
        context.set_reliance(reliance.clone());
        reliance
    }

    /// Notes that `call` has found this consent in force.
    pub(super) fn note(&self, plan: &GovernancePlan, call: CallId, subject: &str, purpose: &str) {
        if let Some(outer) = &self.outer {
            outer.note(plan, call, subject, purpose);
        }
        let Some(consents) = &plan.consents else {
            return;
        };
        let is_below = || self.rules_below.iter().any(|it| it.has_rules_of(plan));
        if self.subject.as_deref() == Some(subject) && (call == self.call || is_below()) {
            return;
        }
        let grant = Grant {
            records: plan.default_purpose().to_owned(),
            subject: subject.to_owned(),
            purpose: purpose.to_owned(),
        };
        self.met.keep(&grant.records, consents);
        let mut grants = lock(&self.grants);
        if grants.len() <= MAX_GRANTS {
            grants.insert(grant);
        }
    }

    /// `None` if they are too many to store.
    pub(crate) fn grants(&self) -> Option<Vec<Grant>> {
        let grants = lock(&self.grants);
        (grants.len() <= MAX_GRANTS).then(|| grants.iter().cloned().collect())
    }
}

/// The consent records that one storing layer's work has asked, newest last.
#[derive(Clone, Default)]
pub(crate) struct MetRecords(Arc<Mutex<VecDeque<Named>>>);

type Named = (String, Arc<dyn Consents>);

impl MetRecords {
    fn keep(&self, name: &str, consents: &Arc<dyn Consents>) {
        let mut met = lock(&self.0);
        if !met
            .iter()
            .any(|it| it.0 == name && Arc::ptr_eq(&it.1, consents))
        {
            if met.len() == MAX_MET {
                met.pop_front();
            }
            met.push_back((name.to_owned(), consents.clone()));
        }
    }

    /// Those of this name, or else, as after a restart, all that the process has under it.
    fn named(&self, name: &str) -> Vec<Arc<dyn Consents>> {
        let met = lock(&self.0);
        let mut found = Vec::from_iter(met.iter().filter(|it| it.0 == name).map(|it| it.1.clone()));
        if found.is_empty() {
            let all = lock(&ALL_RECORDS);
            let named = all.iter().filter(|((known, _), _)| known == name);
            found.extend(named.filter_map(|(_, consents)| consents.upgrade()));
        }
        if found.is_empty() {
            found.push(Arc::new(NoRecords));
        }
        found
    }

    /// Admits a repeat only while each of `grants` is in force.
    pub(crate) async fn confirm(
        &self,
        grants: Vec<Grant>,
        call: CallId,
        events: &Events,
    ) -> Result<(), Error> {
        for grant in grants {
            for consents in self.named(&grant.records) {
                let mut plan = GovernancePlan {
                    consents: Some(consents),
                    events: events.clone(),
                    ..GovernancePlan::default()
                };
                plan.settings.purpose = Some(grant.records.clone());
                let mut context = Context::current().with_subject(&*grant.subject);
                let mut offer = Offer::new();
                offer.call = call;
                let (names, declared) = (Names::new(), Declaration::new().purpose(&grant.purpose));
                let (plan, position) = (Arc::new(plan), Position::Admission);
                let check = Check::open(plan, position, offer, names, declared, &mut context);
                Arc::new(check).run(None).await?;
            }
        }
        Ok(())
    }
}

/// Every set of consent records that rules were given, by the rules' default purpose and its address.
static ALL_RECORDS: LazyLock<Mutex<HashMap<(String, usize), Weak<dyn Consents>>>> =
    LazyLock::new(Mutex::default);

impl GovernancePlan {
    /// Lets a storing layer find these consent records before any call has reached them.
    pub(crate) fn register_consents(&self) {
        let Some(consents) = &self.consents else {
            return;
        };
        let mut all = lock(&ALL_RECORDS);
        if all.len() == all.capacity() {
            all.retain(|_, consents| consents.strong_count() > 0);
        }
        let key = (
            self.default_purpose().to_owned(),
            Arc::as_ptr(consents).addr(),
        );
        all.insert(key, Arc::downgrade(consents));
    }
}

/// Stands for records that this process lacks. Its error denies the repeat.
struct NoRecords;

#[async_trait::async_trait]
impl Consents for NoRecords {
    async fn in_force(&self, _: &str, purpose: &str) -> Result<bool, BoxError> {
        Err(format!(
            "the stored result needs consent to {purpose:?}, and no layer here has its records"
        )
        .into())
    }
}
