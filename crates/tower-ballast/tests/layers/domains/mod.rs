//! The kinds of breaker, failover, the registry and the admin router.

mod admin;
mod cluster;
mod daemon;
mod failover;
mod kinds;
mod policy;
mod registry;

use std::io;
use std::time::Duration;

use tower_ballast::breaker::BreakerState;
use tower_ballast::policy::{Environment, PolicySet};
use tower_ballast::{Error, ErrorKind, Names, Policies, ServicePolicy};

const SECOND: Duration = Duration::from_secs(1);
/// Each call is one attempt, and only the named breakers apply.
const BARE: &str = "retry.enabled = false\nbreaker.enabled = false\n";
/// Each call is one attempt, and `[breaker]` is timed.
const TIMED: &str = "retry.enabled = false\nbreaker.on_open = 'refuse'\n";

fn set(toml: &str) -> PolicySet {
    PolicySet::parse_with("svc", toml, &Environment::default()).unwrap()
}

fn load(toml: &str) -> (Policies, ServicePolicy) {
    let policies = Policies::from(set(toml)).with_seed(7);
    let service = policies.service("svc").unwrap();
    (policies, service)
}

fn node(name: &str) -> Names<'_> {
    Names::new().with_node(name)
}

async fn call(service: &ServicePolicy, names: Names<'_>, works: bool) -> Result<(), Error> {
    let call = service.call().node(names.node().to_owned());
    let call = call
        .transport(names.transport().to_owned())
        .stage(names.stage().to_owned());
    let attempt = || async {
        works
            .then_some(())
            .ok_or(io::Error::from(io::ErrorKind::ConnectionReset))
    };
    call.operation(names.operation().to_owned())
        .run(attempt)
        .await
}

/// Fails calls until one is refused, and gives how many that took and the wait.
async fn trip(service: &ServicePolicy, names: Names<'_>) -> (u32, Duration) {
    for failures in 0..100 {
        let error = call(service, names, false).await.unwrap_err();
        if error.kind() == ErrorKind::BreakerOpen {
            return (failures, error.retry_after().unwrap());
        }
    }
    panic!("no breaker opened for {names:?}");
}

/// The state of the first key of a breaker.
fn state(service: &ServicePolicy, breaker: &str) -> BreakerState {
    service.breaker(breaker).unwrap().summary()[0].state()
}
