//! What the loom models of `breaker` and `engine` share.

use std::sync::Arc;
use std::time::Duration;

use loom::thread::{self, JoinHandle};
use tokio::time::Instant;

/// `LOOM_MAX_PREEMPTIONS` overrides it. With no bound the models take a minute.
const PREEMPTIONS: usize = 3;
const LONG: Duration = Duration::from_secs(3_600);

/// Runs `model` in each order that its threads could take, on a stopped clock.
pub(crate) fn explore(model: impl Fn() + Send + Sync + 'static) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(tokio::time::advance(LONG));
    // Loom's threads take turns on this one, so they all see its clock.
    let _clock = runtime.enter();
    let model = Arc::new(model);
    let mut explorer = loom::model::Builder::new();
    explorer.preemption_bound.get_or_insert(PREEMPTIONS);
    explorer.check(move || {
        let model = model.clone();
        spawn(move || model()).join().unwrap();
    });
}

/// A time after which every wait has ended.
pub(crate) fn long_ago() -> Instant {
    Instant::now() - LONG
}

/// Runs each piece of work on a thread of its own, and gives the results in order.
pub(crate) fn race<S: Clone + Send + 'static, R: Send + 'static, const N: usize>(
    shared: &S,
    works: [fn(&S) -> R; N],
) -> [R; N] {
    let threads = works.map(|work| {
        let shared = shared.clone();
        spawn(move || work(&shared))
    });
    threads.map(|thread| thread.join().unwrap())
}

pub(crate) fn spawn<R: Send + 'static>(work: impl FnOnce() -> R + Send + 'static) -> JoinHandle<R> {
    // Loom's default stack is too small to print a failure.
    thread::Builder::new()
        .stack_size(1 << 15)
        .spawn(work)
        .unwrap()
}
