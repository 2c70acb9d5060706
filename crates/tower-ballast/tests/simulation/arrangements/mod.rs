//! Our layers in any order, with other people's services between and around them, on a clock that
//! moves between any two readings.

mod parts;
mod plan;
mod promises;
mod wires;
mod world;

use futures_util::future::join_all;
use http_body_util::BodyExt;
use tower::{Service, ServiceExt};

pub(crate) use plan::Plan;
pub(crate) use promises::PROMISES;
pub(crate) use world::Facts;

use crate::world::{ms, wait};
use plan::Backend;
use wires::{Boxed, Job, OverHttp, Plain, Wire};
use world::World;

const CALLS: usize = 24;

pub(crate) fn run(plan: &Plan) -> Facts {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    let world = World::new(plan);
    if plan.over_http {
        runtime.block_on(drive::<OverHttp>(&world, plan));
    } else {
        runtime.block_on(drive::<Plain>(&world, plan));
    }
    std::mem::take(&mut world.state().facts)
}

async fn drive<W: Wire>(world: &World, plan: &Plan) {
    let service = parts::assemble::<W>(world, plan);
    let mut callers = Vec::new();
    for _ in 0..CALLS {
        let caller = tokio::spawn(caller::<W>(world.clone(), service.clone(), plan.backend));
        if plan.backend == Backend::Erratic {
            callers.push(caller);
            wait(world.pick(&[0, 0, 3, 40])).await;
        } else {
            caller.await.expect("a call panicked");
        }
    }
    for ending in join_all(callers).await {
        ending.expect("a call panicked");
    }
    // Work that was left to other tasks counts too.
    wait(1_000_000).await;
}

async fn caller<W: Wire>(world: World, mut service: Boxed<W>, backend: Backend) {
    let job = Job {
        call: 0,
        branch: 1,
        safe: world.chance(0.4),
    };
    let hangs_up = backend == Backend::Erratic && world.chance(0.1);
    let patience = if hangs_up {
        world.pick(&[0, 2, 30])
    } else {
        10_000_000
    };
    service.ready().await.unwrap();
    let call = service.call(W::request(job));
    world.tick();
    let whole = async {
        if let Ok(response) = call.await {
            drop(W::body(response).collect().await);
        }
    };
    let ended = tokio::time::timeout(ms(patience), whole).await.is_ok();
    assert!(ended || hangs_up, "a call never ended");
}
