//! The callers, and the operator who reloads policies and changes consent while they call.

use tower::{Service, ServiceExt};
use tower_ballast::{BoxError, Context, Error};

use crate::backend::{backend, next_hop};
use crate::scenario::{CALLS, Layer, Millis, NODES, SUBJECTS, Scenario};
use crate::stacks::{Boxed, Controls, client};
use crate::trace::{Call, CallId, Job, Note, NoteId, Outcome, Trace};
use crate::wires::{OverHttp, Plain, Wire};
use crate::world::{OnDrop, World, ms, wait};

/// Longer than any call can take, so that a leak ends in a finding and not in a hang.
const FOREVER: Millis = 10_000_000;

pub(crate) fn run(scenario: &Scenario) -> Trace {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(async {
            let world = World::new(scenario);
            if scenario.over_http {
                let last = scenario.hops.len() - 1;
                let (mut stack, controls) =
                    client::<OverHttp>(&world, last, backend::<OverHttp>(&world));
                let mut controls = vec![controls];
                for hop in (0..last).rev() {
                    let outer = client::<OverHttp>(&world, hop, next_hop(&world, hop, stack));
                    stack = outer.0;
                    controls.push(outer.1);
                }
                drive::<OverHttp>(&world, stack, &controls).await;
            } else {
                let (stack, controls) = client::<Plain>(&world, 0, backend::<Plain>(&world));
                drive::<Plain>(&world, stack, &[controls]).await;
            }
            std::mem::take(&mut world.state().trace)
        })
}

async fn drive<W: Wire>(world: &World, stack: Boxed<W>, controls: &[Controls]) {
    let mut callers = Vec::new();
    for number in 0..CALLS {
        wait(
            world
                .below(world.scenario().gap)
                .saturating_sub(world.scenario().gap / 3),
        )
        .await;
        if world.chance(0.08) {
            meddle(world, controls);
        }
        callers.push(tokio::spawn(caller::<W>(
            world.clone(),
            stack.clone(),
            job(world, number),
        )));
    }
    // Each caller keeps its service, and with it any permit that the service has not given back.
    wait(FOREVER).await;
    for Controls { hop, permits, .. } in controls {
        let count = world.hop(*hop).permits - permits.available_permits();
        world.note(Note::PermitsHeld { hop: *hop, count });
    }
    for caller in callers.into_iter().filter(|caller| caller.is_finished()) {
        caller.await.expect("a call panicked");
    }
}

fn meddle(world: &World, controls: &[Controls]) {
    let subject = world.below(SUBJECTS.len() as u64) as usize;
    let consents = world.chance(0.75);
    world.state().consents[subject] = consents;

    let Controls { hop, policies, .. } = &controls[world.below(controls.len() as u64) as usize];
    if let Some((policies, sets)) = policies
        && world.chance(0.2)
    {
        let version = 1 - world.state().versions[*hop];
        policies.replace(sets[version].clone()).unwrap();
        world.state().versions[*hop] = version;
        world.note(Note::Reloaded { hop: *hop, version });
    }
}

/// Calls that are near in time often share a key, and those that do ask for the same work.
fn job(world: &World, number: u64) -> Job {
    let key = world
        .chance(world.scenario().keyed_share)
        .then(|| number / 12 + world.below(3));
    let traits = key.unwrap_or_else(|| world.below(1_000)) as usize;
    Job {
        node: traits % NODES.len(),
        subject: traits % SUBJECTS.len(),
        safe: traits % 5 < 2,
        key,
    }
}

/// Makes one call, perhaps with a short deadline, and perhaps hangs up.
async fn caller<W: Wire>(world: World, mut stack: Boxed<W>, job: Job) -> Boxed<W> {
    stack.ready().await.unwrap();
    let mut context = Context::current();
    let mut deadline = None;
    if world.chance(0.3) {
        let limit = world.pick(&[0, 1, 2, 5, 15, 70, 400]);
        (context, deadline) = (context.with_timeout(ms(limit)), Some(world.now() + limit));
    }
    let call = context.scope(make_call::<W>(&world, &mut stack, 0, job, None, deadline));
    if world.chance(0.1) {
        let patience = ms(world.pick(&[0, 1, 5, 30, 200]));
        drop(tokio::time::timeout(patience, call).await);
    } else {
        drop(call.await);
    }
    stack
}

/// Calls a stack that is ready, and notes how that ends. `inherited` is the caller's deadline.
pub(crate) async fn make_call<W: Wire>(
    world: &World,
    stack: &mut Boxed<W>,
    hop: usize,
    job: Job,
    parent: Option<(CallId, NoteId)>,
    inherited: Option<Millis>,
) -> Result<W::Response, BoxError> {
    let call = start::<W>(world, hop, job, parent, inherited);
    let end = OnDrop(Outcome::Cancelled, |outcome: &Outcome| {
        world.note(Note::Ended {
            call,
            outcome: *outcome,
        });
    });
    let context = Context::current()
        .with_run_id(call.to_string())
        .with_subject(SUBJECTS[job.subject]);
    let result = context
        .scope(async move { stack.call(W::request(call, job)).await })
        .await;
    end.end_with(match &result {
        Ok(response) => W::outcome(response),
        Err(error) => {
            let error: &Error = error
                .downcast_ref()
                .expect("every layer gives one type of error");
            Outcome::Failed {
                kind: Some(error.kind()),
                effect: Some(error.effect()),
            }
        }
    });
    result
}

fn start<W: Wire>(
    world: &World,
    hop: usize,
    job: Job,
    parent: Option<(CallId, NoteId)>,
    inherited: Option<Millis>,
) -> CallId {
    let (shape, now) = (world.hop(hop), world.now());
    let is_given_key = W::TAKES_KEYS && shape.by_hand && shape.honors_key && !job.safe;
    let detached = shape.has(Layer::Keys) && (job.key.is_some() || is_given_key);
    let mut state = world.state();
    let own = shape
        .outer_limit(state.versions[hop])
        .map(|limit| now + limit);
    // Only a timeout layer enforces a deadline, and only on what it waits for.
    let enforced = if detached {
        shape.has_timeout_above(Layer::Keys)
    } else {
        shape.has_timeout()
    };
    let deadline = own.into_iter().chain(inherited.filter(|_| enforced)).min();
    let Trace { calls, notes } = &mut state.trace;
    notes.push((now, Note::Started { call: calls.len() }));
    calls.push(Call {
        hop,
        job,
        parent,
        deadline,
        detached,
    });
    calls.len() - 1
}
