//! One timer that the calls of a thread share.
//!
//! tokio keeps all of a runtime's timers under one lock, and nearly every call ends long before its
//! limit. So a waiting call only joins its thread's list. Whoever is still there at the next tick is
//! woken, and arms a timer of its own.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::task::{self, Wake, Waker};
use std::time::Duration;

use futures_util::FutureExt;
use slab::Slab;
use tokio::runtime::{self, Handle, RuntimeFlavor};
use tokio::task::coop::unconstrained;
use tokio::time::{Instant, sleep_until};

use crate::support::lock;

/// Long beside most calls, which are then never woken early, and short beside most time limits.
const PERIOD: Duration = Duration::from_secs(1);

enum ThreadTick {
    NotStarted,
    Started(Arc<Tick>),
    /// This thread's clock is paused, and would jump to a tick that outlives its calls.
    Never,
}

thread_local! {
    static TICK: RefCell<ThreadTick> = const { RefCell::new(ThreadTick::NotStarted) };
}

struct Tick {
    due: Instant,
    /// The runtime that drives it, where the thread might go on to run another. A worker never does.
    runtime: Option<runtime::Id>,
    /// `None` once the tick has come.
    waiting: Mutex<Option<Slab<Waker>>>,
}

/// A call's place in a tick's list, which it leaves on drop.
pub(super) struct Place {
    tick: Arc<Tick>,
    index: usize,
}

impl Place {
    /// A place that wakes `waker` before `at`, if this thread has such a tick.
    #[inline]
    pub(super) fn take(at: Instant, waker: &Waker) -> Option<Self> {
        let place = TICK.try_with(|current| {
            let current = &mut *current.borrow_mut();
            loop {
                match current {
                    ThreadTick::Never => return None,
                    ThreadTick::NotStarted => {}
                    ThreadTick::Started(tick) if tick.is_of_another_runtime() => {}
                    ThreadTick::Started(tick) => match &mut *lock(&tick.waiting) {
                        None => {}
                        Some(_) if at <= tick.due => return None,
                        Some(waiting) => {
                            let index = waiting.insert(waker.clone());
                            let tick = tick.clone();
                            return Some(Self { tick, index });
                        }
                    },
                }
                *current = ThreadTick::start()?;
            }
        });
        place.ok().flatten()
    }

    /// Whether the tick is still to come, and will wake `waker`.
    pub(super) fn is_waiting(&self, waker: &Waker) -> bool {
        let mut waiting = lock(&self.tick.waiting);
        let own = waiting.as_mut().map(|waiting| &mut waiting[self.index]);
        own.map(|own| own.clone_from(waker)).is_some()
    }
}

impl Drop for Place {
    #[inline]
    fn drop(&mut self) {
        let mut waiting = lock(&self.tick.waiting);
        let waker = waiting.as_mut().map(|waiting| waiting.remove(self.index));
        // Dropping a waker can drop its task, and with it other places.
        drop(waiting);
        drop(waker);
    }
}

impl Tick {
    #[inline]
    fn is_of_another_runtime(&self) -> bool {
        let current = || Handle::try_current().ok().map(|runtime| runtime.id());
        self.runtime.is_some() && self.runtime != current()
    }
}

impl ThreadTick {
    /// Gives `None` if the runtime is shutting down.
    #[cold]
    fn start() -> Option<Self> {
        let runtime = Handle::try_current().ok()?;
        let (before, now) = (std::time::Instant::now(), Instant::now());
        if !(before..=std::time::Instant::now()).contains(&now.into_std()) {
            return Some(Self::Never);
        }
        let is_worker = runtime.runtime_flavor() == RuntimeFlavor::MultiThread
            && tokio::task::try_id().is_some();
        let tick = Arc::new(Tick {
            due: now + PERIOD,
            runtime: (!is_worker).then(|| runtime.id()),
            waiting: Mutex::new(Some(Slab::new())),
        });
        let alarm = WakeAllOnDrop(tick.clone());
        // Armed here, because the task cannot start while this thread is blocked.
        let mut sleep = Box::pin(unconstrained(sleep_until(tick.due)));
        let waker = Waker::from(tick.clone());
        sleep
            .poll_unpin(&mut task::Context::from_waker(&waker))
            .is_pending()
            .then_some(())?;
        runtime.spawn(async move {
            sleep.await;
            drop(alarm);
        });
        let is_to_come = lock(&tick.waiting).is_some();
        is_to_come.then_some(Self::Started(tick))
    }
}

/// On drop, so that nobody is left waiting when a runtime shuts down.
struct WakeAllOnDrop(Arc<Tick>);

impl Drop for WakeAllOnDrop {
    fn drop(&mut self) {
        self.0.wake_by_ref();
    }
}

impl Wake for Tick {
    fn wake(self: Arc<Self>) {
        let waiting = lock(&self.waiting).take();
        for (_, waker) in waiting.into_iter().flatten() {
            waker.wake();
        }
    }
}
