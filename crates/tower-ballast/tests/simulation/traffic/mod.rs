//! More calls than there is room for, to nodes that fail, come and go, with fallbacks,
//! hedges, a reload and retries from further out.

mod plan;
mod promises;
mod repeats;
mod world;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, TryFutureExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::{Body, Http};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::policy::PolicySet;
use tower_ballast::{
    Context, Effect, Error, Policies, Priority, Report, RetryLayer, ServicePolicy,
};

pub(crate) use plan::Plan;
pub(crate) use promises::PROMISES;
pub(crate) use world::Facts;

use crate::scenario::{Millis, pick};
use crate::world::{ms, wait};
use plan::{REPLICAS, TOTAL};
use world::{Call, Ending, World};

const CALLS: usize = 100;
const NEVER: Millis = 1_000_000;

pub(crate) fn run(plan: &Plan) -> Facts {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(drive(plan))
}

async fn drive(plan: &Plan) -> Facts {
    let (world, rng) = (World::new(plan), &mut SmallRng::seed_from_u64(!plan.seed));
    let version = |number| PolicySet::parse("api", &plan.policy(number)).unwrap();
    let policies = Policies::from(version(0)).with_seed(plan.seed);
    let policies = policies.with_store(MemoryStore::new(CALLS, 1 << 20));
    let service = policies.service("api").unwrap();

    let (mut events, listener) = (policies.subscribe(), world.clone());
    tokio::spawn(async move {
        while let Some(event) = events.recv().await {
            if let Some(call) = event.run_id().and_then(|run| run.parse().ok()) {
                listener
                    .facts()
                    .events
                    .push((listener.now(), call, event.kind().clone()));
            }
        }
    });

    let mut callers = Vec::new();
    for number in 0..CALLS {
        if number == CALLS / 2 {
            policies.replace(version(1)).unwrap();
            world.facts().reloaded_at = world.now();
        }
        if plan.has_replicas && number % 15 == 0 {
            let set = Vec::from_iter(REPLICAS.into_iter().filter(|_| rng.random_bool(0.5)));
            service.set_endpoints(
                set.iter()
                    .map(|node| format!("http://{node}").parse().unwrap()),
            );
            world.facts().sets.push((world.now(), set));
        }
        callers.push(tokio::spawn(caller(plan, &world, &service, number, rng)));
        if plan.reads_queues {
            tokio::task::yield_now().await;
            let longest = queues(&policies, &service).max();
            world.facts().queues.extend(longest);
        }
        wait(pick(rng, &[0, 0, 0, 10, 60, 250])).await;
    }
    for ending in join_all(callers).await {
        ending.expect("a call panicked");
    }
    // Keyed work goes on without its caller.
    wait(3 * TOTAL).await;
    let slots = service
        .limits()
        .into_iter()
        .map(|it| it.in_flight() as usize);
    let left_over = slots.chain(queues(&policies, &service)).sum();
    Facts {
        left_over,
        ..std::mem::take(&mut world.facts())
    }
}

fn queues(policies: &Policies, service: &ServicePolicy) -> impl Iterator<Item = usize> + use<> {
    let breakers = policies.breakers().summary().into_iter();
    let limits = service.limits().into_iter().flat_map(|limit| {
        let for_rate = limit.waiting_for_learned_rate();
        [for_rate, limit.waiting() - for_rate]
    });
    limits.chain(breakers.map(|breaker| breaker.waiting()))
}

fn caller(
    plan: &Plan,
    world: &World,
    service: &ServicePolicy,
    number: usize,
    rng: &mut SmallRng,
) -> impl Future<Output = ()> + use<> {
    let (is_safe, time_left) = (rng.random_bool(0.5), pick(rng, &[TOTAL, TOTAL, 700, 40]));
    let has_key = plan.claims_keys && !is_safe;
    let upload = if is_safe { pick(rng, &[0, 40]) } else { 0 };
    let method = match (is_safe, upload) {
        (true, 0) => "GET",
        (true, _) => "PUT",
        (false, _) => "POST",
    };
    let mut head = Request::builder()
        .method(method)
        .uri(format!("http://own/{number}"))
        .header("authorization", "caller");
    if has_key {
        head = head.header("idempotency-key", number);
    }
    world.facts().calls.push(Call {
        is_safe,
        has_key,
        upload,
        began: world.now(),
        deadline: world.now() + time_left,
        ending: None,
    });
    let context = Context::current()
        .with_run_id(number.to_string())
        .with_timeout(ms(time_left))
        .with_priority(pick(
            rng,
            &[Priority::Low, Priority::Normal, Priority::High],
        ));
    let piece = move |_| std::io::Result::Ok(Frame::data(bytes::Bytes::from(vec![0; upload / 2])));
    let body = match upload {
        0 => Body::empty(),
        _ => Body::new(StreamBody::new(stream::iter((0..2).map(piece)))),
    };
    let request = head.body(body).unwrap();
    let (reply, world) = (send(plan, world, service, request), world.clone());
    let patience = if rng.random_bool(0.1) {
        pick(rng, &[0, 20, 200])
    } else {
        NEVER
    };
    let whole = context.scope(async move {
        let result = reply.await;
        let (outcome, is_not_applied, attempts) = describe(&result);
        world.facts().calls[number].ending = Some(Ending {
            at: world.now(),
            outcome,
            is_not_applied,
            attempts,
        });
        if let Ok(response) = result {
            drop(response.into_body().bytes(1_000).await);
        }
    });
    tokio::time::timeout(ms(patience), whole)
        .map(move |ended| assert!(ended.is_ok() || patience < NEVER, "a call never ended"))
}

fn send(
    plan: &Plan,
    world: &World,
    service: &ServicePolicy,
    request: Request<Body>,
) -> BoxFuture<'static, Result<Response<Body>, Error>> {
    let world = world.clone();
    let nodes = service_fn(move |request| world.receive(request));
    if plan.is_server {
        let response = service.http_server().layer(nodes).oneshot(request);
        response.map_err(|never| match never {}).boxed()
    } else if plan.has_outer_retry {
        let outer = RetryLayer::new(Http::new()).upstream_honors_key(true);
        let outer = outer
            .max_attempts(2)
            .backoff(ms(20), ms(20))
            .seed(plan.seed);
        let client = outer.layer(service.http_client().layer(nodes));
        client.oneshot(request).boxed()
    } else {
        service.http_client().layer(nodes).oneshot(request).boxed()
    }
}

/// What the caller is told: the outcome, whether nothing was applied, and the attempts.
fn describe(result: &Result<Response<Body>, Error>) -> (String, bool, u32) {
    let of = |report: &Report| {
        let code = report.failure().code().to_owned();
        (
            code,
            report.effect() == Effect::NotApplied,
            report.attempts(),
        )
    };
    match result {
        Err(error) => of(error.report()),
        Ok(response) => match response.extensions().get() {
            Some(report) if !response.status().is_success() => of(report),
            report => (
                response.status().to_string(),
                false,
                report.map_or(1, Report::attempts),
            ),
        },
    }
}
