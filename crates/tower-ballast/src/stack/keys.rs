//! Idempotency in the assembled stack.

use std::sync::Arc;

use crate::event::Side;
use crate::idempotency::{KeyPlan, KeySettings, KeyedTasks, Scope, Store};
use crate::outcome::Repeat;
use crate::policy::{self, OnUnknownSetting, Policy, PolicyError, Problem, ScopeSetting};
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
        self.all_settings().any(|settings| {
            settings
                .idempotency
                .as_ref()
                .is_some_and(|keys| keys.enabled)
        })
    }
}

impl Keys {
    pub(super) fn check(&self, policy: &Policy) -> Result<(), PolicyError> {
        if self.store.is_some() || !policy.uses_keys() {
            return Ok(());
        }
        let problem = Problem::error(format!(
            "the policy of `{}` has [idempotency], and no store was given",
            policy.name()
        ));
        Err(problem
            .suggesting(Some("call `Policies::with_store` first"))
            .into())
    }
}

pub(super) fn plan(
    settings: &policy::Settings,
    side: Side,
    repeat: Option<Repeat>,
    keys: &Keys,
    events: &Events,
) -> Option<Arc<KeyPlan>> {
    let section = settings
        .idempotency
        .as_ref()
        .filter(|section| section.enabled)?;
    Some(Arc::new(KeyPlan {
        service: events.service().into(),
        scope: match &section.scope {
            ScopeSetting::None => Scope::None,
            ScopeSetting::Header(name) => Scope::Header(name.clone()),
            ScopeSetting::Code => Scope::Code,
        },
        settings: KeySettings {
            required: section.required,
            ttl: section.ttl,
            lease: section.lease,
            max_result: section.max_result,
            rerun_unknown: section.on_unknown == OnUnknownSetting::Rerun,
            total: settings.timeout.enabled.then_some(settings.timeout.total),
            repeat,
            upstream_honors_key: side == Side::Client && settings.retry.upstream_honors_key,
        },
        store: keys.store.clone()?,
        tasks: keys.tasks.clone(),
        events: events.clone(),
    }))
}
