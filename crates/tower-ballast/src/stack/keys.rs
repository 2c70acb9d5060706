//! Idempotency in the assembled stack.

use std::sync::Arc;

use super::Policies;
use super::plans::{Side, State};
use crate::idempotency::{Ending, Keeper, Plan, Record, Scope, Settings, Store};
use crate::outcome::{BoxError, Repeat};
use crate::policy::{self, OnUnknownSetting, Policy, PolicyError, Problem, ScopeSetting};

/// What the program has supplied for `[idempotency]`.
#[derive(Clone, Debug, Default)]
pub(super) struct Keys {
    store: Option<Arc<dyn Store>>,
    keeper: Keeper,
}

impl Policies {
    /// Keeps idempotency records in `store`. Call it before [`service`](Self::service), which fails
    /// for a policy that has `[idempotency]` and no store.
    #[must_use]
    pub fn with_store(mut self, store: impl Store) -> Self {
        self.keys.store = Some(Arc::new(store));
        self
    }

    /// Asks `hook` what became of unknown work, as
    /// [`IdempotencyLayer::reconcile`](crate::IdempotencyLayer::reconcile) does, for every service.
    /// Call it before [`service`](Self::service).
    #[must_use]
    pub fn with_reconcile<F>(mut self, hook: impl Fn(Record) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Ending, BoxError>> + Send + 'static,
    {
        self.keys.keeper.set_reconcile(hook);
        self
    }

    /// Refuses new keyed calls, and waits until those that are running have stored their results.
    ///
    /// Keyed work outlives its caller, so a server's own graceful shutdown does not wait for it. Call
    /// this after that; work that an exit cuts short is left unknown.
    pub async fn shutdown(&self) {
        self.keys.keeper.shutdown().await;
    }
}

impl Policy {
    /// Whether the service, or any of its operations, has `[idempotency]` and so needs a store.
    #[doc(hidden)]
    pub fn uses_keys(&self) -> bool {
        let operations = self.operations.iter().map(|operation| &operation.settings);
        operations.chain([&self.base]).any(|settings| {
            settings
                .idempotency
                .as_ref()
                .is_some_and(|keys| keys.enabled)
        })
    }
}

impl Keys {
    pub(super) fn has_store(&self) -> bool {
        self.store.is_some()
    }

    pub(super) fn check(&self, policy: &Policy) -> Result<(), PolicyError> {
        if self.has_store() || !policy.uses_keys() {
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
    state: &State,
) -> Option<Arc<Plan>> {
    let section = settings
        .idempotency
        .as_ref()
        .filter(|section| section.enabled)?;
    Some(Arc::new(Plan {
        service: state.events.service().into(),
        scope: match &section.scope {
            ScopeSetting::None => Scope::None,
            ScopeSetting::Header(name) => Scope::Header(name.clone()),
            ScopeSetting::Code => Scope::Code,
        },
        settings: Settings {
            required: section.required,
            ttl: section.ttl,
            lease: section.lease,
            max_result: section.max_result,
            rerun_unknown: section.on_unknown == OnUnknownSetting::Rerun,
            total: settings.timeout.enabled.then_some(settings.timeout.total),
            repeat,
            upstream_honors_key: side == Side::Client && settings.retry.upstream_honors_key,
        },
        store: state.keys.store.clone()?,
        keeper: state.keys.keeper.clone(),
        events: state.events.clone(),
    }))
}
