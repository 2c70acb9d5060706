//! Runs one scenario with each strategy.

use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rand::distr::weighted::WeightedIndex;
use rand::rngs::{SmallRng, StdRng};
use rand::{RngExt, SeedableRng};
use tokio::sync::Semaphore;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until};

use super::backend::Backend;
use super::client::{Call, Reply, Request, World};
use super::report::Report;
use super::scenario::{Kind, Scenario};
use super::strategy::{self, Baseline, Strategy};
use super::tally::{Outcome, Tally};
use crate::policy_file;
use crate::sync::lock;

/// Callers keep coming for up to this long after the run, so that its last calls do not meet an
/// idle backend.
const OVERRUN: Duration = Duration::from_secs(600);

/// The strategies to run beside no retries and the policy.
#[derive(Clone, Copy)]
pub(crate) struct Columns {
    pub(crate) naive: bool,
    pub(crate) by_hand: bool,
}

pub(crate) fn simulate(
    file: &Path,
    scenario: Scenario,
    seed: u64,
    columns: Columns,
) -> anyhow::Result<Report> {
    let (set, policy) = policy_file::load(file)?;
    let numbers_of = |kind| Baseline::from(&policy, scenario.operation_of(kind));
    let numbers = scenario.kinds.iter().map(numbers_of);
    let numbers = numbers.collect::<anyhow::Result<Vec<_>>>()?;
    let (set, left_out) = strategy::simulated_part(file, set, &policy, &scenario)?;
    let seconds = scenario.seconds(numbers[0].recovery)?;

    let mut strategies = vec![("no retries", strategy::naive(&numbers, false))];
    if columns.naive {
        strategies.push(("naive retries", strategy::naive(&numbers, true)));
    }
    if columns.by_hand {
        strategies.push((
            "layers by hand",
            strategy::by_hand(&scenario, numbers[0], seed)?,
        ));
    }
    strategies.push((
        "this policy",
        strategy::policy(&scenario, &set, policy.name(), seed)?,
    ));
    let results = strategies
        .into_iter()
        .map(|(name, strategy)| run(&scenario, seed, seconds, name, strategy))
        .collect::<anyhow::Result<_>>()?;
    Ok(Report {
        service: policy.name().to_owned(),
        scenario,
        seed,
        seconds,
        left_out,
        results,
    })
}

/// The same calls arrive at the same moments for every strategy.
fn run(
    scenario: &Scenario,
    seed: u64,
    seconds: usize,
    name: &'static str,
    strategy: Strategy,
) -> anyhow::Result<Outcome> {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut lucks = SmallRng::seed_from_u64(rng.random());
    let mut choices = SmallRng::seed_from_u64(!seed);
    let kinds = WeightedIndex::new(scenario.kinds.iter().map(Kind::weight))?;
    let world = Arc::new(Mutex::new(world(scenario, seconds)));
    let pool = Rc::new(Semaphore::new(
        scenario.callers.unwrap_or(Semaphore::MAX_PERMITS),
    ));
    let (strategy, end) = (Rc::new(strategy), Duration::from_secs(seconds as u64));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()?;
    LocalSet::new().block_on(&runtime, async {
        let start = Instant::now();
        for (id, at) in arrivals(scenario, rng).enumerate() {
            if at >= end + OVERRUN || (at >= end && !lock(&world).tally.has_open_calls()) {
                break;
            }
            sleep_until(start + at).await;
            let index = choices.sample(&kinds);
            let kind = &scenario.kinds[index];
            let request = Request::new(Call {
                world: world.clone(),
                start,
                number: lock(&world).tally.call_arrived(start.elapsed(), index),
                id,
                kind: index,
                kind_name: kind.name.clone(),
                process: choices.random_range(0..scenario.processes),
                operation: scenario.operation_of(kind).to_owned(),
                is_safe: kind.safe.unwrap_or(scenario.safe),
                luck: lucks.random::<u64>().into(),
            });
            spawn_local(make_call(request, pool.clone(), strategy.clone()));
        }
        while lock(&world).tally.has_open_calls() {
            sleep(OVERRUN).await;
        }
    });
    Ok(lock(&world).tally.outcome(name, scenario))
}

/// A call's time runs from when a caller takes it up to its reply's head.
async fn make_call(request: Request, pool: Rc<Semaphore>, strategy: Rc<Strategy>) {
    let _caller = pool.acquire().await;
    let (call, began) = (request.call.clone(), Instant::now());
    let success = strategy(request).await.filter(Reply::is_success);
    if let Some(number) = call.number {
        let tally = &mut lock(&call.world).tally;
        tally.call_ended(number, began.elapsed(), success.is_some());
    }
    if let Some(reply) = success {
        reply.read_to_end().await;
    }
}

fn world(scenario: &Scenario, seconds: usize) -> World {
    let backend = |capacity, faults| Backend::new(capacity, &scenario.kinds, faults);
    let faults_of = |replica| {
        if replica == 0 {
            &scenario.faults[..]
        } else {
            &[]
        }
    };
    let replicas = 0..scenario.backend.replicas;
    World {
        replicas: replicas
            .map(|n| backend(&scenario.backend, faults_of(n)))
            .collect(),
        fallback: scenario.fallback.as_ref().map(|it| backend(it, &[])),
        tally: Tally::new(seconds),
    }
}

/// When calls arrive, without end: at random, and in the scenario's bursts.
fn arrivals(scenario: &Scenario, mut rng: StdRng) -> impl Iterator<Item = Duration> {
    let mut gap =
        move || Duration::from_secs_f64(-(1.0 - rng.random::<f64>()).ln() / scenario.rate);
    let bursts = scenario.bursts.iter();
    let mut bursts = bursts
        .flat_map(|it| (0..it.calls).map(|_| it.at))
        .peekable();
    let mut next = gap();
    std::iter::repeat_with(move || {
        let at = next;
        bursts.next_if(|burst| *burst <= at).unwrap_or_else(|| {
            next += gap();
            at
        })
    })
}
