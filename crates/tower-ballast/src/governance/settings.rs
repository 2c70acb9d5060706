use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::{Consents, Gate, Ledger};
use crate::telemetry::Events;

/// The rules for one kind of call.
#[derive(Clone)]
pub(crate) struct GovernanceSettings {
    pub(crate) purpose: Option<String>,
    pub(crate) dataset: Option<String>,
    pub(crate) erasure: bool,
    /// Set where consent is required.
    pub(crate) consents: Option<Arc<dyn Consents>>,
    pub(crate) masked: bool,
    pub(crate) validated: bool,
    /// Datasets, each with a destination where it may go, or with none.
    pub(crate) restricted: Vec<(String, Option<String>)>,
    pub(crate) gates: Vec<Arc<dyn Gate>>,
    pub(crate) ledger: Option<Arc<dyn Ledger>>,
    pub(crate) audit_all: bool,
    pub(crate) timeout: Duration,
    pub(crate) events: Events,
}

impl Default for GovernanceSettings {
    fn default() -> Self {
        Self {
            purpose: None,
            dataset: None,
            erasure: false,
            consents: None,
            masked: false,
            validated: false,
            restricted: Vec::new(),
            gates: Vec::new(),
            ledger: None,
            audit_all: false,
            timeout: Duration::from_secs(5),
            events: Events::default(),
        }
    }
}

impl fmt::Debug for GovernanceSettings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GovernanceSettings")
            .field("consent", &self.consents.is_some())
            .field("masked", &self.masked)
            .field("validated", &self.validated)
            .field("restricted", &self.restricted)
            .field("gates", &self.gates.len())
            .field("ledger", &self.ledger.is_some())
            .finish_non_exhaustive()
    }
}
