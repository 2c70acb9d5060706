//! Builds the backend, and each part above it.

use std::io;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::future::{BoxFuture, join};
use futures_util::{FutureExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use tower::buffer::Buffer;
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::{
    BoxError, CircuitBreakerLayer, Error, Policies, RetryLayer, TimeoutLayer, vouch,
};

use super::plan::{Backend, FAILURE_THRESHOLD, MAX_ATTEMPTS, Part, Plan};
use super::wires::{Boxed, Job, Wire};
use super::world::{Call, World};
use crate::backend::transport_error;
use crate::scenario::Millis;
use crate::stacks::boxed;
use crate::world::{ms, wait};

const LIMIT: Millis = 50;
/// Longer than any limit, and than `slow_after`.
const HANG: Millis = 20_000;

type Ending<W> = Result<<W as Wire>::Response, BoxError>;
type Pending<W> = BoxFuture<'static, Ending<W>>;

pub(super) fn assemble<W: Wire>(world: &World, plan: &Plan) -> Boxed<W> {
    let outermost = plan.parts.iter().position(|part| part.is_ours());
    let mut service = backend::<W>(world.clone(), plan.backend, plan.parts.len());
    for (place, part) in plan.parts.iter().enumerate().rev() {
        service = match *part {
            Part::Stack => stack::<W>(world, plan, service),
            _ if !part.is_ours() => foreign::<W>(world.clone(), plan, place, service),
            _ if plan.is_vouched_below(place) => layer::<W>(world, plan, *part, vouch(service)),
            _ => layer::<W>(world, plan, *part, service),
        };
        if outermost == Some(place) {
            service = witness::<W>(world.clone(), service);
        }
    }
    service
}

/// A layer that does not retry leaves that to those above it.
fn max_attempts(world: &World) -> u32 {
    world.pick(&[1, MAX_ATTEMPTS, MAX_ATTEMPTS])
}

fn recovery(plan: &Plan) -> Millis {
    match plan.backend {
        Backend::Erratic => 20,
        Backend::Hangs | Backend::FailsLate => 3_600_000,
    }
}

fn layer<W: Wire>(
    world: &World,
    plan: &Plan,
    part: Part,
    inner: impl Service<W::Request, Response = W::Response, Error = BoxError, Future = Pending<W>>
    + Clone
    + Send
    + 'static,
) -> Boxed<W> {
    let protocol = W::protocol(world);
    match part {
        Part::Retry => {
            let retry = RetryLayer::new(protocol)
                .seed(plan.seed)
                .max_attempts(max_attempts(world))
                .backoff(ms(2), ms(10))
                .wait_for_ready(plan.wait_for_ready);
            boxed(retry.layer(inner))
        }
        Part::Timeout => boxed(
            TimeoutLayer::new(ms(LIMIT))
                .propagate(protocol)
                .layer(inner),
        ),
        _ => {
            let breaker = CircuitBreakerLayer::new(protocol)
                .failure_threshold(FAILURE_THRESHOLD)
                .recovery_timeout(ms(recovery(plan)))
                .slow_after(ms(HANG / 2));
            boxed(breaker.layer(inner))
        }
    }
}

fn stack<W: Wire>(world: &World, plan: &Plan, inner: Boxed<W>) -> Boxed<W> {
    let (attempts, recovery) = (max_attempts(world), recovery(plan));
    let wait_for_ready = plan.wait_for_ready;
    let toml = format!(
        "retry = {{ max_attempts = {attempts}, base_delay = '2ms', max_delay = '10ms' }}
        timeout = {{ attempt = '{LIMIT}ms', total = '1s', wait_for_ready = {wait_for_ready} }}
        breaker = {{ failure_threshold = {FAILURE_THRESHOLD}, recovery_timeout = '{recovery}ms' }}"
    );
    let policies = Policies::parse("client", &toml)
        .unwrap()
        .with_seed(plan.seed);
    W::by_policy(world, &policies.service("client").unwrap(), inner)
}

fn foreign<W: Wire>(world: World, plan: &Plan, place: usize, mut inner: Boxed<W>) -> Boxed<W> {
    match plan.parts[place] {
        Part::Yield => middleware::<W>(inner, move |inner, request| {
            world.tick();
            let (future, world) = (inner.call(request), world.clone());
            Box::pin(async move {
                let ending = future.await;
                world.tick();
                tokio::task::yield_now().await;
                wait(world.pick(&[0, 1, 4])).await;
                ending
            })
        }),
        Part::Fallback => middleware::<W>(inner, move |inner, request| {
            let (job, world) = (W::job(&request), world.clone());
            let primary = inner.call(request);
            Box::pin(async move {
                if let Ok(response) = primary.await {
                    return Ok(response);
                }
                world.tick();
                world.apply(job, place);
                wait(world.pick(&[0, 3, HANG])).await;
                if world.chance(0.3) {
                    Ok(W::response(200, Body::empty()))
                } else {
                    Err(reset())
                }
            })
        }),
        Part::FanOut => middleware::<W>(inner, move |inner, request| {
            let job = W::job(&request);
            let half = |bit| {
                W::request(Job {
                    branch: 2 * job.branch + bit,
                    ..job
                })
            };
            let first = inner.call(half(0));
            let second: Pending<W> = Box::pin(inner.clone().oneshot(half(1)));
            Box::pin(join(first, second).map(move |(first, second)| match first {
                Ok(response) if W::status(&response) == 200 => after_work::<W>(second),
                failed => after_work::<W>(failed),
            }))
        }),
        Part::Spawn => middleware::<W>(inner, |inner, request| {
            Box::pin(tokio::spawn(inner.call(request)).map(Result::unwrap))
        }),
        Part::WorkFirst => middleware::<W>(inner, move |inner, request| {
            let job = W::job(&request);
            work_first::<W>(world.clone(), job, place, inner.call(request))
        }),
        Part::Handler => BoxCloneService::new(service_fn(move |request: W::Request| {
            let job = W::job(&request);
            let is_eager = world.chance(0.5) && inner.ready().now_or_never().is_some();
            let nested: Pending<W> = if is_eager {
                inner.call(request)
            } else {
                Box::pin(inner.clone().oneshot(request))
            };
            work_first::<W>(world.clone(), job, place, nested)
        })),
        _ => BoxCloneService::new(Buffer::new(inner, 1_000)),
    }
}

fn work_first<W: Wire>(world: World, job: Job, place: usize, inner: Pending<W>) -> Pending<W> {
    Box::pin(async move {
        world.apply(job, place);
        world.tick();
        after_work::<W>(inner.await)
    })
}

/// What an honest service gives once it has done work. It never passes on the backend's own
/// refusal, which nobody could tell from the truth.
fn after_work<W: Wire>(ending: Ending<W>) -> Ending<W> {
    match ending {
        Ok(response) if W::status(&response) == 429 => Ok(W::response(500, Body::empty())),
        Err(error) if !error.is::<Error>() => Err(reset()),
        other => other,
    }
}

/// Gives each call of our outermost layer a record, and notes the effect that it reports.
fn witness<W: Wire>(world: World, inner: Boxed<W>) -> Boxed<W> {
    middleware::<W>(inner, move |inner, request| {
        let (job, world) = (W::job(&request), world.clone());
        let call = world.state().facts.0.len();
        world.state().facts.0.push(Call {
            safe: job.safe,
            ..Call::default()
        });
        let future = inner.call(W::request(Job { call, ..job }));
        Box::pin(future.inspect(move |ending| {
            world.state().facts.0[call].reported = match ending {
                // The report on a success is about the attempts that failed before it.
                Ok(response) if W::status(response) == 200 => None,
                Ok(response) => W::effect(response),
                Err(error) => Some(error.downcast_ref::<Error>().unwrap().effect()),
            };
        }))
    })
}

fn backend<W: Wire>(world: World, kind: Backend, place: usize) -> Boxed<W> {
    #[derive(Clone, Copy)]
    enum Act {
        Refuse,
        Throttle,
        Succeed,
        Crash,
        Reset,
        Hang,
        Cut,
        Stall,
    }
    use Act::*;

    BoxCloneService::new(service_fn(move |request: W::Request| -> Pending<W> {
        let job = W::job(&request);
        world.state().facts.0[job.call].sent.push(job.branch);
        world.tick();
        // Runs of refusals are what let a layer say that nothing was applied.
        let act = world.pick(match kind {
            Backend::Hangs => &[Hang][..],
            Backend::FailsLate => &[Cut, Stall],
            Backend::Erratic if job.call % 3 == 0 => &[Refuse],
            Backend::Erratic => &[
                Refuse, Throttle, Throttle, Succeed, Crash, Crash, Reset, Hang, Cut, Stall,
            ],
        });
        if !matches!(act, Refuse | Throttle) {
            world.apply(job, place);
        }
        let latency = world.pick(&[0, 1, 5]);
        Box::pin(async move {
            wait(if matches!(act, Hang) { HANG } else { latency }).await;
            let (status, body) = match act {
                Refuse => return Err(transport_error(io::ErrorKind::ConnectionRefused)),
                Reset | Hang => return Err(reset()),
                Throttle => (429, Body::empty()),
                Crash => (500, Body::empty()),
                Succeed => (200, Body::empty()),
                Cut => (200, breaks_after(latency)),
                Stall => (200, breaks_after(HANG)),
            };
            Ok(W::response(status, body))
        })
    }))
}

fn breaks_after(time: Millis) -> Body {
    Body::new(StreamBody::new(stream::once(async move {
        wait(time).await;
        Err::<Frame<Bytes>, _>(io::Error::from(io::ErrorKind::ConnectionReset))
    })))
}

fn reset() -> BoxError {
    io::Error::from(io::ErrorKind::ConnectionReset).into()
}

/// A service that forwards readiness, and handles each request with `call`.
fn middleware<W: Wire>(
    inner: Boxed<W>,
    call: impl FnMut(&mut Boxed<W>, W::Request) -> Pending<W> + Clone + Send + 'static,
) -> Boxed<W> {
    BoxCloneService::new(Middleware(inner, call))
}

#[derive(Clone)]
struct Middleware<S, F>(S, F);

impl<S: Service<Req>, F: FnMut(&mut S, Req) -> S::Future, Req> Service<Req> for Middleware<S, F> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: Req) -> S::Future {
        (self.1)(&mut self.0, request)
    }
}
