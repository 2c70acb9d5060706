//! The ways to make a call that a simulation compares.

use std::convert::Infallible;
use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use anyhow::Context;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::policy::{Environment, Policy, PolicySet};
use tower_ballast::{CircuitBreakerLayer, Error, LimitLayer, Policies, RetryLayer, TimeoutLayer};

use super::client::{Reply, Request, Simulated, replica_url};
use super::scenario::Scenario;
use crate::output::WrongCall;

/// Makes a call, and gives the reply if there was one.
pub(super) type Strategy = Box<dyn Fn(Request) -> Pin<Box<dyn Future<Output = Option<Reply>>>>>;

type Client = BoxCloneService<Request, Reply, Error>;

/// The loop that people write by hand: any failure, a fixed sleep, no budget and no breaker. Each kind
/// of call has its own `numbers`.
pub(super) fn naive(numbers: &[Borrowed], retries: bool) -> Strategy {
    let numbers = numbers.to_vec();
    Box::new(move |request| {
        let numbers = numbers[request.call.kind];
        let attempts = if retries { numbers.attempts } else { 1 };
        Box::pin(async move {
            for attempt in 1..=attempts {
                if attempt > 1 {
                    sleep(numbers.sleep).await;
                }
                let limit = numbers.attempt_limit.unwrap_or(Duration::MAX);
                if let Ok(reply) = timeout(limit, request.clone().send()).await
                    && reply.is_success()
                {
                    return Some(reply);
                }
            }
            None
        })
    })
}

/// The layers with no settings but the timeout, which has no default.
pub(super) fn by_hand(
    scenario: &Scenario,
    numbers: Borrowed,
    seed: u64,
) -> anyhow::Result<Strategy> {
    in_each_process(scenario, seed, |seed| {
        let layers = ServiceBuilder::new()
            .layer(RetryLayer::new(Simulated).seed(seed))
            .layer(CircuitBreakerLayer::new(Simulated))
            .layer(LimitLayer::new(Simulated))
            .layer(TimeoutLayer::new(
                numbers.attempt_limit.unwrap_or(Duration::MAX),
            ));
        Ok(Client::new(layers.service_fn(send)))
    })
}

pub(super) fn policy(
    scenario: &Scenario,
    set: &PolicySet,
    name: &str,
    seed: u64,
) -> anyhow::Result<Strategy> {
    in_each_process(scenario, seed, |seed| {
        let service = Policies::from(set.clone()).with_seed(seed).service(name)?;
        if scenario.backend.replicas > 1 {
            let replicas = (0..scenario.backend.replicas).map(|n| replica_url(n).parse());
            service.set_endpoints(replicas.collect::<Result<Vec<_>, _>>()?);
        }
        Ok(Client::new(
            service.stack(Simulated).layer(service_fn(send)),
        ))
    })
}

async fn send(request: Request) -> Result<Reply, Infallible> {
    Ok(request.send().await)
}

fn in_each_process(
    scenario: &Scenario,
    seed: u64,
    client: impl Fn(u64) -> anyhow::Result<Client>,
) -> anyhow::Result<Strategy> {
    let clients = (0..scenario.processes as u64).map(|n| client(seed.wrapping_add(n << 32)));
    let clients = clients.collect::<anyhow::Result<Vec<_>>>()?;
    Ok(Box::new(move |request| {
        let reply = clients[request.call.process].clone().oneshot(request);
        Box::pin(async { reply.await.ok() })
    }))
}

/// The policy without the sections that cannot be simulated, and the names of those that it had.
///
/// Idempotency and governance need a store and a ledger, and change nothing that is measured here.
/// The scenario says what replicas there are, and whether there is a fallback.
pub(super) fn simulated_part(
    file: &Path,
    set: PolicySet,
    policy: &Policy,
    scenario: &Scenario,
) -> anyhow::Result<(PolicySet, Vec<&'static str>)> {
    let explained = json!(policy.explain());
    let operations = explained["operations"].as_array().into_iter().flatten();
    let scopes = Vec::from_iter(operations.chain([&explained]));
    let is_on = |key: &str| {
        let mut values = scopes.iter().map(|scope| &scope["settings"][key]["value"]);
        values.any(|value| value == true || value.is_array())
    };
    let mut sections = vec![
        ("[idempotency]", "idempotency.enabled"),
        ("[governance]", "governance.enabled"),
        ("[endpoints]", "endpoints.enabled"),
    ];
    if scenario.fallback.is_none() {
        sections.push(("[[fallback]]", "fallback"));
    }
    sections.retain(|(_, key)| is_on(key));
    if sections.is_empty() {
        return Ok((set, Vec::new()));
    }
    let environment = sections
        .iter()
        .fold(Environment::process(), |all, (_, key)| {
            all.with_override(policy.name(), key, "false")
        });
    let left_out = sections.into_iter().map(|(section, _)| section).collect();
    Ok((PolicySet::load_with(file, &environment)?, left_out))
}

/// The policy's own numbers, which the other strategies use too, so that the comparison is fair.
#[derive(Clone, Copy)]
pub(super) struct Borrowed {
    attempts: u64,
    sleep: Duration,
    attempt_limit: Option<Duration>,
    pub(super) recovery: Duration,
}

impl Borrowed {
    pub(super) fn from(policy: &Policy, operation: &str) -> anyhow::Result<Self> {
        let explained = json!(policy.explain());
        let mut operations = explained["operations"].as_array().into_iter().flatten();
        let scope = match operations.find(|known| known["name"] == operation) {
            Some(scope) => scope,
            None if operation.is_empty() => &explained,
            None => {
                return Err(
                    WrongCall(format!("the policy has no [operations.{operation}]")).into(),
                );
            }
        };
        let value = |key: &str| &scope["settings"][key]["value"];
        let number = |key: &str| {
            value(key)
                .as_f64()
                .with_context(|| format!("the policy has no {key}"))
        };
        let time = |key| number(key).map(|millis| Duration::from_secs_f64(millis / 1e3));
        Ok(Borrowed {
            attempts: number("retry.max_attempts")? as u64,
            sleep: time("retry.base_delay")?,
            attempt_limit: Some(time("timeout.attempt")?)
                .filter(|_| value("timeout.enabled") == true),
            recovery: time("breaker.recovery_timeout")?,
        })
    }
}
