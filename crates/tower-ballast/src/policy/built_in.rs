//! The settings of layers that are built by hand: those of a policy that says nothing.

use std::sync::LazyLock;

use super::settings::{
    BreakerKind, BreakerSettings, DaemonSettings, GovernanceSettings, IdempotencySettings,
    ProxySettings, Settings, WarmupSettings,
};
use super::{Config, Environment, PolicySet};
use crate::idempotency::Scope;

fn resolve(config: Config) -> Settings {
    let set = PolicySet::new_with([("", config)], &Environment::default());
    let set = set.expect("the built-in values are valid");
    set.get("").expect("it was just made").settings().clone()
}

/// A policy that names the sections which are otherwise off.
static NAMED: LazyLock<Settings> = LazyLock::new(|| {
    let config = Config::new()
        .idempotency(|keys| keys.scope(Scope::None))
        .warmup(|warmup| warmup)
        .proxy(|proxy| proxy)
        .governance(|rules| rules)
        .named_breaker("daemon", |breaker| breaker.kind(BreakerKind::Daemon));
    resolve(config)
});

impl Default for Settings {
    /// The settings of an empty policy.
    fn default() -> Self {
        static EMPTY: LazyLock<Settings> = LazyLock::new(|| resolve(Config::new()));
        EMPTY.clone()
    }
}

impl BreakerSettings {
    /// The breaker that refuses calls for `recovery_timeout`, as under `adaptive = false`.
    pub(crate) fn timed() -> Self {
        static PLAIN: LazyLock<Settings> = LazyLock::new(|| resolve(Config::new().adaptive(false)));
        PLAIN.breaker.clone()
    }
}

impl WarmupSettings {
    pub(crate) fn built_in() -> Self {
        NAMED.warmup.expect("it is named")
    }
}

impl IdempotencySettings {
    pub(crate) fn built_in() -> &'static Self {
        NAMED.idempotency.as_ref().expect("it is named")
    }
}

impl GovernanceSettings {
    pub(crate) fn built_in() -> &'static Self {
        NAMED.governance.as_ref().expect("it is named")
    }
}

impl ProxySettings {
    /// A `[proxy]` that states nothing.
    pub fn built_in() -> &'static Self {
        NAMED.proxy.as_ref().expect("it is named")
    }
}

impl DaemonSettings {
    pub(crate) fn built_in() -> Self {
        NAMED.breakers[0].settings.daemon.expect("it is a daemon")
    }
}
