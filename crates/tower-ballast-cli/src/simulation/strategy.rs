//! The ways to make a call that a simulation compares.

use std::convert::Infallible;
use std::path::Path;
use std::pin::Pin;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::policy::{Environment, Policy, PolicySet, Settings};
use tower_ballast::{CircuitBreakerLayer, Error, LimitLayer, Policies, RetryLayer, TimeoutLayer};

use super::client::{Reply, Request, Simulated, replica_url};
use super::scenario::Scenario;
use crate::output::WrongCall;

/// Makes a call, and gives the reply if there was one.
pub(super) type Strategy = Box<dyn Fn(Request) -> Pin<Box<dyn Future<Output = Option<Reply>>>>>;

type Client = BoxCloneService<Request, Reply, Error>;

/// The loop that people write by hand: any failure, a fixed sleep, no budget and no breaker. Each kind
/// of call has its own `numbers`.
pub(super) fn naive(numbers: &[Baseline], retries: bool) -> Strategy {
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
    numbers: Baseline,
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
    // For `limit.shared`. It keeps no keys, since `[idempotency]` is left out.
    let store = MemoryStore::new(0, 0);
    in_each_process(scenario, seed, |seed| {
        let policies = Policies::from(set.clone()).with_store(store.clone());
        let service = policies.with_seed(seed).service(name)?;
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
    let has = |is_on: fn(&Settings) -> bool| policy.all_settings().any(is_on);
    let has_fallback = has(|it| it.fallback.is_some()) && scenario.fallback.is_none();
    let mut sections = vec![
        (
            "[idempotency]",
            "idempotency.enabled",
            has(|it| it.idempotency.is_some()),
        ),
        (
            "[governance]",
            "governance.enabled",
            has(|it| it.governance.is_some()),
        ),
        (
            "[endpoints]",
            "endpoints.enabled",
            has(|it| it.endpoints.is_some()),
        ),
        ("[[fallback]]", "fallback", has_fallback),
    ];
    sections.retain(|(.., is_on)| *is_on);
    if sections.is_empty() {
        return Ok((set, Vec::new()));
    }
    let environment = sections
        .iter()
        .fold(Environment::process(), |all, (_, key, _)| {
            all.with_override(policy.name(), key, "false")
        });
    let left_out = sections.into_iter().map(|(section, ..)| section).collect();
    Ok((PolicySet::load_with(file, &environment)?, left_out))
}

/// The policy's own numbers, which the other strategies use too, so that the comparison is fair.
#[derive(Clone, Copy)]
pub(super) struct Baseline {
    attempts: u32,
    sleep: Duration,
    attempt_limit: Option<Duration>,
    pub(super) recovery: Duration,
}

impl Baseline {
    pub(super) fn from(policy: &Policy, operation: &str) -> anyhow::Result<Self> {
        let settings = match policy.operations().find(|(name, _)| *name == operation) {
            Some((_, settings)) => settings,
            None if operation.is_empty() => policy.settings(),
            None => {
                return Err(
                    WrongCall(format!("the policy has no [operations.{operation}]")).into(),
                );
            }
        };
        Ok(Baseline {
            attempts: settings.retry.max_attempts,
            sleep: settings.retry.base_delay,
            attempt_limit: settings.timeout.enabled.then_some(settings.timeout.attempt),
            recovery: settings.breaker.recovery_timeout,
        })
    }
}
