//! Making clients from the environment.

use std::{collections::BTreeMap, sync::OnceLock};

use tower_ballast::{Policies, ServicePolicy, policy::PolicySet};
use tower_ballast_clients::storage::Transport;

use crate::error::{Error, Result};

pub(super) type Env = BTreeMap<String, String>;

/// Transfers may take any time while they keep moving. An upload has no such measure, so it gets an hour.
const POLICY: &str = r#"
repeat = "safe"
timeout = { attempt = "60s", total = "10m", idle = "60s" }
breaker = { enabled = false }
operations.upload = { match = { method = "POST", path = "/**/objects" }, timeout = { attempt = "1h", total = "3h" } }
"#;

/// The policy of a service, which variables such as `BALLAST_LAKEFS__RETRY__MAX_ATTEMPTS` override.
pub(crate) fn policy(service: &str, toml: &str, env: &Env) -> Result<ServicePolicy> {
    let environment = env
        .iter()
        .map(|(name, value)| (name.clone(), value.clone()))
        .collect();
    let policies = PolicySet::parse_with(service, toml, &environment).map(Policies::from);
    policies
        .and_then(|policies| policies.service(service))
        .map_err(Error::usage)
}

/// A client that goes through the site's proxy, if the environment names one.
pub(crate) fn transport(env: &Env) -> Transport {
    Transport::new(|name| env.get(name).cloned())
}

pub(super) fn transfer_policy(service: &str, env: &Env) -> Result<ServicePolicy> {
    policy(service, POLICY, env)
}

/// A value that is made on first use, since most jobs need no client at all.
pub(super) fn once<T>(cell: &OnceLock<Result<T>>, make: impl FnOnce() -> Result<T>) -> Result<&T> {
    cell.get_or_init(make).as_ref().map_err(Clone::clone)
}

/// A variable that must be set before `service` can be used.
pub(super) fn required<'a>(env: &'a Env, name: &str, service: &str) -> Result<&'a str> {
    let value = env.get(name).filter(|value| !value.is_empty());
    value
        .map(String::as_str)
        .ok_or_else(|| Error::unavailable(format_args!("set {name} to use {service}")))
}
