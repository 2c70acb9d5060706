//! Idempotency in the assembled stack.

use std::sync::Arc;

use crate::idempotency::{KeyPlan, KeyedTasks, Store};
use crate::policy::{Policy, PolicyError, Problem, Settings};
use crate::quota::Shares;
use crate::telemetry::Events;

/// What the program has supplied for `[idempotency]`.
#[derive(Clone, Debug, Default)]
pub(super) struct Keys {
    pub(super) store: Option<Arc<dyn Store>>,
    pub(super) tasks: KeyedTasks,
}

impl Policy {
    /// Whether the service, or any of its operations, has `[idempotency]` and so needs a store.
    #[doc(hidden)]
    pub fn uses_keys(&self) -> bool {
        self.all_settings()
            .any(|settings| settings.idempotency.is_some())
    }

    /// Whether the service, or any of its operations, has `limit.shared` and so needs a store.
    #[doc(hidden)]
    pub fn shares_limits(&self) -> bool {
        self.all_settings()
            .any(|settings| settings.limit.enabled && settings.limit.shared)
    }
}

impl Keys {
    pub(super) fn check(&self, policy: &Policy) -> Result<(), PolicyError> {
        let lack = if policy.uses_keys() && self.store.is_none() {
            "[idempotency], and no store was given"
        } else if policy.shares_limits() && self.shares().is_none() {
            "`limit.shared`, and no store that keeps shares was given"
        } else {
            return Ok(());
        };
        let problem = Problem::error(format!("the policy of `{}` has {lack}", policy.name()));
        Err(problem
            .suggesting(Some("call `Policies::with_store` first"))
            .into())
    }

    pub(super) fn shares(&self) -> Option<Arc<dyn Shares>> {
        self.store.as_ref()?.shares()
    }

    pub(super) fn plan(&self, settings: &Settings, events: &Events) -> Option<Arc<KeyPlan>> {
        Some(Arc::new(KeyPlan {
            service: events.service().into(),
            settings: settings.idempotency.clone()?,
            policy: settings.clone(),
            store: self.store.clone()?,
            tasks: self.tasks.clone(),
            events: events.clone(),
        }))
    }
}
