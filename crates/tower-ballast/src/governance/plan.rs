use std::fmt;
use std::sync::Arc;

use super::{Consents, Gate, Ledger};
use crate::policy::{Audit, GovernanceSettings, Requirement};
use crate::telemetry::Events;

/// The rules for one kind of call, joined to the backends that they ask.
#[derive(Clone)]
pub(crate) struct GovernancePlan {
    pub(crate) settings: GovernanceSettings,
    /// Set where consent is required.
    pub(crate) consents: Option<Arc<dyn Consents>>,
    pub(crate) gates: Vec<Arc<dyn Gate>>,
    /// Set where something is audited.
    pub(crate) ledger: Option<Arc<dyn Ledger>>,
    pub(crate) events: Events,
    /// The type of the HTTP client below says that it may.
    pub(crate) follows_redirects: bool,
}

impl GovernancePlan {
    pub(crate) fn without_rules(events: &Events) -> Self {
        Self {
            events: events.clone(),
            ..Self::default()
        }
    }

    pub(super) fn requires(&self, requirement: Requirement) -> bool {
        self.settings.require.contains(&requirement)
    }

    /// The purpose of a request that declares none.
    pub(super) fn default_purpose(&self) -> &str {
        (self.settings.purpose.as_deref()).unwrap_or(self.events.service())
    }

    pub(super) fn has_rules_of(&self, other: &Self) -> bool {
        fn address<T: ?Sized>(backend: &Arc<T>) -> *const () {
            Arc::as_ptr(backend).cast()
        }
        self.settings == other.settings
            && self.consents.as_ref().map(address) == other.consents.as_ref().map(address)
            && (self.gates.iter().map(address)).eq(other.gates.iter().map(address))
    }

    pub(super) fn audits_all(&self) -> bool {
        self.settings.audit == Audit::All
    }
}

impl Default for GovernancePlan {
    fn default() -> Self {
        Self {
            settings: GovernanceSettings::built_in().clone(),
            consents: None,
            gates: Vec::new(),
            ledger: None,
            events: Events::default(),
            follows_redirects: false,
        }
    }
}

impl fmt::Debug for GovernancePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GovernancePlan")
            .field("settings", &self.settings)
            .field("gates", &self.gates.len())
            .field("ledger", &self.ledger.is_some())
            .finish_non_exhaustive()
    }
}
