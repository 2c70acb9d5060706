//! Making clients from the environment.

use std::{collections::BTreeMap, sync::OnceLock, time::Duration};

use tower_ballast::{
    Policies, Repeat, ServicePolicy,
    policy::{Config, PolicySet},
};
use tower_ballast_clients::storage::Transport;

use crate::error::{Error, Result};

pub(super) type Env = BTreeMap<String, String>;

const MINUTE: Duration = Duration::from_mins(1);
const HOUR: Duration = Duration::from_hours(1);

/// The policy of a service, which variables such as `BALLAST_LAKEFS__RETRY__MAX_ATTEMPTS` override.
pub(crate) fn policy(service: &str, config: Config, env: &Env) -> Result<ServicePolicy> {
    PolicySet::new_with([(service, config)], &env.iter().collect())
        .and_then(|set| Policies::from(set).service(service))
        .map_err(Error::usage)
}

/// For work that keeps its own time.
pub(crate) fn only_retrying() -> Config {
    Config::new()
        .timeout(|timeout| timeout.enabled(false))
        .breaker(|breaker| breaker.enabled(false))
}

/// A client that goes through the site's proxy, if the environment names one.
pub(crate) fn transport(env: &Env) -> Transport {
    Transport::new(|name| env.get(name).cloned())
}

/// Transfers may take any time while they keep moving. An upload has no such measure, so it gets an hour.
pub(super) fn transfer_policy(service: &str, env: &Env) -> Result<ServicePolicy> {
    let config = Config::new()
        .repeat(Repeat::Safe)
        .timeout(|timeout| timeout.attempt(MINUTE).total(10 * MINUTE).idle(MINUTE))
        .breaker(|breaker| breaker.enabled(false))
        .operation("upload", |upload| {
            upload
                .match_method(["POST"])
                .match_path(["/**/objects"])
                .timeout(|timeout| timeout.attempt(HOUR).total(3 * HOUR))
        });
    policy(service, config, env)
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
