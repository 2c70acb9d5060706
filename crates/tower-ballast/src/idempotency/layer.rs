use std::sync::Arc;
use std::time::Duration;

use tower::Layer;

use super::{Ending, Idempotency, KeyPlan, Record, Scope, Store};
use crate::bounds::IsClone;
use crate::outcome::BoxError;
use crate::policy::{IdempotencySettings, OnUnknown};
use crate::telemetry::Events;

/// Runs keyed work once. See the [module](crate::idempotency).
#[derive(Clone, Debug)]
pub struct IdempotencyLayer<P, C> {
    protocol: P,
    codec: C,
    plan: KeyPlan,
}

impl<P, C> IdempotencyLayer<P, C> {
    /// A layer that keeps the keys of `service` in `store`. The protocol says which results are
    /// failures and which requests are safe to repeat; the codec finds keys and stores results.
    pub fn new(service: &str, scope: Scope, store: impl Store, protocol: P, codec: C) -> Self {
        let (policy, tasks, events) = Default::default();
        let plan = KeyPlan {
            service: service.into(),
            settings: IdempotencySettings {
                scope,
                ..IdempotencySettings::built_in().clone()
            },
            policy,
            store: Arc::new(store),
            tasks,
            events,
        };
        Self {
            protocol,
            codec,
            plan,
        }
    }

    /// Refuses a request that is not safe to repeat and has no key. Default: it runs unguarded.
    #[must_use]
    pub fn required(mut self, required: bool) -> Self {
        self.plan.settings.required = required;
        self
    }

    /// How long a result is kept. After that the key runs its work again. Default: 24 h.
    #[must_use]
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.plan.settings.ttl = ttl;
        self
    }

    /// How long a claim outlives its owner. Running work renews it three times in this time, each a
    /// write to the store. Default: 30 s; the least is 10 ms.
    #[must_use]
    pub fn lease(mut self, lease: Duration) -> Self {
        self.plan.settings.lease = lease.max(Duration::from_millis(10));
        self
    }

    /// The largest result that is stored. A larger one still blocks a second run. Default: 1 MiB.
    #[must_use]
    pub fn max_result(mut self, bytes: usize) -> Self {
        self.plan.settings.max_result = bytes;
        self
    }

    /// The limit for the work, which replaces the caller's deadline. Default: 2 min.
    #[must_use]
    pub fn total(mut self, limit: Duration) -> Self {
        self.plan.policy.timeout.total = limit;
        self
    }

    /// Runs work again when its outcome is unknown, even if it is not safe to repeat. Default: the
    /// key stays blocked until it is resolved.
    #[must_use]
    pub fn rerun_unknown(mut self, rerun: bool) -> Self {
        self.plan.settings.on_unknown = if rerun {
            OnUnknown::Rerun
        } else {
            OnUnknown::Block
        };
        self
    }

    /// Says that the scope is no secret, although its header's name or its value suggests one, as
    /// `X-Org-Key` does. Default: such a call is refused, because a scope is stored.
    #[must_use]
    pub fn public_scope(mut self, is_public: bool) -> Self {
        self.plan.settings.public_scope = is_public;
        self
    }

    /// Whether a repeat needs the first call's credentials. Turn it off where every caller is
    /// authenticated before this layer, so that a repeat with a fresh token is served. Default: on,
    /// unless the scope comes from code.
    #[must_use]
    pub fn same_credentials(mut self, same: bool) -> Self {
        self.plan.settings.same_credentials = same;
        self
    }

    /// Headers that a repeat may change, beside the well-known ones such as `traceparent`.
    #[must_use]
    pub fn ignore_headers(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.plan.settings.ignore_headers = names.into_iter().map(Into::into).collect();
        self
    }

    /// Asks `hook` what became of unknown work whenever a repeat meets it. It has 30 s to give
    /// [`Ending::Released`] (run it), a result, or [`Ending::Unknown`] (stay blocked).
    #[must_use]
    pub fn reconcile<F>(mut self, hook: impl Fn(Record) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<Ending, BoxError>> + Send + 'static,
    {
        self.plan.tasks.set_reconcile(hook);
        self
    }

    /// Sends this layer's events to `events`.
    #[must_use]
    pub fn events(mut self, events: Events) -> Self {
        self.plan.events = events;
        self
    }

    /// Refuses new keyed calls through this layer and its clones, and waits until those that are
    /// running have stored their results.
    pub async fn shutdown(&self) {
        self.plan.tasks.shutdown().await;
    }
}

impl<S: IsClone, P: Clone, C: Clone> Layer<S> for IdempotencyLayer<P, C> {
    type Service = Idempotency<S, P, C>;

    fn layer(&self, inner: S) -> Self::Service {
        Idempotency {
            inner,
            protocol: self.protocol.clone(),
            codec: self.codec.clone(),
            plan: Arc::new(KeyPlan {
                events: self.plan.events.or_named(),
                ..self.plan.clone()
            }),
            rules_below: Default::default(),
        }
    }
}
