//! Runs one scenario three times: without retries, with naive ones, and with the policy.

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Context;
use rand::rngs::{SmallRng, StdRng};
use rand::{RngExt, SeedableRng};
use serde_json::json;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::policy::{Environment, Policy, PolicySet};
use tower_ballast::{Endpoint, FnProtocol, Names, Policies, Repeat, Stamp};

use super::backend::{Backend, Reply};
use super::report::Report;
use super::scenario::Scenario;
use super::tally::{Outcome, Tally};
use crate::output::WrongCall;
use crate::policy_file;
use crate::sync::lock;

/// Callers keep coming for up to this long after the run, so that its last calls do not meet an
/// idle backend.
const OVERRUN: Duration = Duration::from_secs(600);

pub(crate) fn simulate(
    file: &Path,
    scenario: Scenario,
    seed: u64,
    with_naive: bool,
) -> anyhow::Result<Report> {
    let (set, policy) = policy_file::load(file)?;
    let borrowed = Borrowed::from(&policy, &scenario.operation)?;
    let seconds = scenario.seconds(borrowed.recovery)?;
    let run = Run {
        scenario: &scenario,
        seed,
        seconds,
    };

    let no_retries = Borrowed {
        attempts: 1,
        ..borrowed
    };
    let service = Policies::from(without_backends(file, set, &policy)?)
        .with_seed(seed)
        .service(policy.name())?;
    let replicas = (0..scenario.backend.replicas).map(|n| format!("sim://{n}").parse());
    if scenario.backend.replicas > 1 {
        service.set_endpoints(replicas.collect::<Result<Vec<_>, _>>()?);
    }
    let repeat = if scenario.safe {
        Repeat::Safe
    } else {
        Repeat::Never
    };
    let operation: Arc<str> = scenario.operation.as_str().into();
    let protocol = FnProtocol::<Request, Reply>::new()
        .repeat(move |_| repeat)
        .names(|request| {
            Names::new()
                .with_node(request.node())
                .with_operation(&request.operation)
        })
        .stamp(|request, stamp| {
            if let Stamp::Endpoint(endpoint) = stamp {
                request.replica = Some(endpoint.clone());
            }
        })
        .classify(|result| result.ok()?.clone());
    let stack = service
        .stack(protocol)
        .layer(service_fn(|request: Request| async move {
            Ok::<_, Infallible>(request.caller.send(request.node().parse().ok()).await)
        }));

    let mut results = vec![run.with("no retries", |caller| no_retries.call_naively(caller))?];
    if with_naive {
        results.push(run.with("naive retries", |caller| borrowed.call_naively(caller))?);
    }
    results.push(run.with("this policy", |caller| {
        let reply = stack.clone().oneshot(Request {
            caller,
            operation: operation.clone(),
            replica: None,
        });
        async { matches!(reply.await, Ok(None)) }
    })?);
    Ok(Report {
        service: policy.name().to_owned(),
        scenario,
        seed,
        seconds,
        results,
    })
}

/// Idempotency and governance need a store and a ledger, and change nothing that is measured here.
/// The scenario says what replicas there are.
fn without_backends(file: &Path, set: PolicySet, policy: &Policy) -> anyhow::Result<PolicySet> {
    let explained = json!(policy.explain());
    let operations = explained["operations"].as_array().into_iter().flatten();
    let keys = [
        "idempotency.enabled",
        "governance.enabled",
        "endpoints.enabled",
        "fallback",
    ];
    let mut scopes = operations.chain([&explained]);
    if !scopes.any(|scope| {
        keys.iter()
            .map(|key| &scope["settings"][key]["value"])
            .any(|value| value == true || value.is_array())
    }) {
        return Ok(set);
    }
    let off =
        |environment: Environment, key| environment.with_override(policy.name(), key, "false");
    Ok(PolicySet::load_with(
        file,
        &keys.into_iter().fold(Environment::process(), off),
    )?)
}

/// The policy's own numbers, which the other two strategies use too, so that the comparison is fair.
#[derive(Clone, Copy)]
struct Borrowed {
    attempts: u64,
    sleep: Duration,
    attempt_limit: Option<Duration>,
    recovery: Duration,
}

impl Borrowed {
    fn from(policy: &Policy, operation: &str) -> anyhow::Result<Self> {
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

    /// The loop that people write by hand: any failure, a fixed sleep, no budget and no breaker.
    async fn call_naively(self, caller: Caller) -> bool {
        for attempt in 1..=self.attempts {
            if attempt > 1 {
                sleep(self.sleep).await;
            }
            if let Ok(None) = timeout(
                self.attempt_limit.unwrap_or(Duration::MAX),
                caller.send(None),
            )
            .await
            {
                return true;
            }
        }
        false
    }
}

#[derive(Clone)]
struct Request {
    caller: Caller,
    operation: Arc<str>,
    replica: Option<Endpoint>,
}

impl Request {
    fn node(&self) -> &str {
        self.replica.as_ref().map_or("backend", Endpoint::node)
    }
}

struct World {
    replicas: Vec<Backend>,
    tally: Tally,
}

/// One call's way to the backend.
#[derive(Clone)]
struct Caller {
    world: Arc<Mutex<World>>,
    start: Instant,
    number: Option<usize>,
    /// The seed of the call's next request, which is the same for every strategy.
    luck: Arc<AtomicU64>,
}

impl Caller {
    /// To `replica`, or else to one at random.
    async fn send(&self, replica: Option<usize>) -> Reply {
        let now = self.start.elapsed();
        let luck = self.luck.fetch_add(1, Ordering::Relaxed);
        let (reply, sent) = {
            let replicas = &mut lock(&self.world).replicas;
            let replica = replica.unwrap_or(luck as usize % replicas.len());
            replicas[replica].receive(now, luck)
        };
        lock(&self.world)
            .tally
            .request_arrived(now, self.number, reply.is_none());
        sleep_until(self.start + sent).await;
        reply
    }
}

struct Run<'a> {
    scenario: &'a Scenario,
    seed: u64,
    seconds: usize,
}

impl Run<'_> {
    /// Calls arrive at random, at the same moments for every strategy, and never wait for one another.
    fn with<F>(&self, strategy: &'static str, call: impl Fn(Caller) -> F) -> anyhow::Result<Outcome>
    where
        F: Future<Output = bool> + Send + 'static,
    {
        let mut rng = StdRng::seed_from_u64(self.seed);
        let mut lucks = SmallRng::seed_from_u64(rng.random());
        let replicas = 0..self.scenario.backend.replicas;
        let world = Arc::new(Mutex::new(World {
            replicas: replicas.map(|n| Backend::new(self.scenario, n)).collect(),
            tally: Tally::new(self.seconds),
        }));
        let end = Duration::from_secs(self.seconds as u64);

        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()?;
        runtime.block_on(async {
            let start = Instant::now();
            let mut next = Duration::ZERO;
            while next < end || (next < end + OVERRUN && lock(&world).tally.has_open_calls()) {
                next +=
                    Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / self.scenario.rate);
                sleep_until(start + next).await;
                let began = start.elapsed();
                let number = lock(&world).tally.call_began(began);
                let (succeeded, world) = (
                    call(Caller {
                        world: world.clone(),
                        start,
                        number,
                        luck: Arc::new(AtomicU64::new(lucks.random())),
                    }),
                    world.clone(),
                );
                tokio::spawn(async move {
                    let succeeded = succeeded.await;
                    lock(&world)
                        .tally
                        .call_ended(began, start.elapsed(), succeeded);
                });
            }
            while lock(&world).tally.has_open_calls() {
                sleep(OVERRUN).await;
            }
        });
        Ok(lock(&world)
            .tally
            .outcome(strategy, self.scenario.faults_end()))
    }
}
