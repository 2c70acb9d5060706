//! Finds again the consent records that some keyed work asked, even in another process.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Consents, GovernancePlan, Ledger};
use crate::outcome::BoxError;
use crate::support::lock;
use crate::telemetry::Events;

/// How many rules one storing layer keeps alive.
const MAX_KEPT: usize = 16;

/// What a stored result calls a set of consent records.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RecordsName {
    /// The default purpose of the rules that have them, which is all that another process can go by.
    purpose: String,
    /// Drawn at random, and known only to the process that did the work.
    id: u64,
}

struct Registered {
    id: u64,
    consents: Weak<dyn Consents>,
    ledger: Option<Weak<dyn Ledger>>,
    timeout: Duration,
}

/// All that any rules were given, by the rules' default purpose and the records' address.
static REGISTERED: LazyLock<Mutex<HashMap<(String, usize), Registered>>> =
    LazyLock::new(Mutex::default);

impl GovernancePlan {
    /// Lets a storing layer find these consent records, also before any call has reached them.
    pub(crate) fn register_consents(&self) {
        self.records_name();
    }

    pub(super) fn records_name(&self) -> Option<RecordsName> {
        let (consents, purpose) = (self.consents.as_ref()?, self.default_purpose().to_owned());
        let mut all = lock(&REGISTERED);
        if all.len() == all.capacity() {
            all.retain(|_, it| it.consents.strong_count() > 0);
        }
        let key = (purpose.clone(), Arc::as_ptr(consents).addr());
        let id = all.get(&key).map_or_else(rand::random, |known| known.id);
        let registered = Registered {
            id,
            consents: Arc::downgrade(consents),
            ledger: self.ledger.as_ref().map(Arc::downgrade),
            timeout: self.settings.timeout,
        };
        all.insert(key, registered);
        Some(RecordsName { purpose, id })
    }
}

impl RecordsName {
    /// Rules that ask only for consent: in those very records if this process has them, or else in
    /// each that it has under their purpose. With none, the rules deny.
    pub(super) fn rules(&self, events: &Events) -> Vec<GovernancePlan> {
        let rules = |consents| {
            let mut plan = GovernancePlan {
                consents: Some(consents),
                events: events.clone(),
                ..GovernancePlan::default()
            };
            plan.settings.purpose = Some(self.purpose.clone());
            plan
        };
        let all = lock(&REGISTERED);
        let alike = all.iter().filter(|(key, _)| key.0 == self.purpose);
        let mut found = Vec::from_iter(alike.filter_map(|(_, it)| {
            let mut plan = rules(it.consents.upgrade()?);
            plan.ledger = it.ledger.as_ref().and_then(Weak::upgrade);
            plan.settings.timeout = it.timeout;
            Some((it.id, plan))
        }));
        drop(all);
        match found.iter().position(|(id, _)| *id == self.id) {
            Some(at) => vec![found.swap_remove(at).1],
            None if found.is_empty() => vec![rules(Arc::new(NoRecords))],
            None => found.into_iter().map(|(_, plan)| plan).collect(),
        }
    }
}

/// The rules that one storing layer's work has met lately. A handler may make its own for each call,
/// and they would be gone before the repeat.
#[derive(Clone, Default)]
pub(crate) struct KeptRules(Arc<Mutex<VecDeque<Arc<GovernancePlan>>>>);

impl KeptRules {
    pub(super) fn keep(&self, plan: &Arc<GovernancePlan>) {
        let mut kept = lock(&self.0);
        if !kept.iter().any(|known| known.has_rules_of(plan)) {
            kept.truncate(MAX_KEPT - 1);
            kept.push_front(plan.clone());
        }
    }
}

struct NoRecords;

#[async_trait::async_trait]
impl Consents for NoRecords {
    async fn in_force(&self, _: &str, purpose: &str) -> Result<bool, BoxError> {
        let why = format!(
            "the stored result needs consent to {purpose:?}, and no layer here has its records"
        );
        Err(why.into())
    }
}
