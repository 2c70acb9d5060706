//! One timer that the calls of a thread share.
//!
//! tokio keeps all of a runtime's timers under one lock, and nearly every call ends long before its
//! limit. So a waiting call only joins its thread's list. Whoever is still there at the next tick is
//! woken, and arms a timer of its own.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, MutexGuard};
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

/// The lists of ticks that have come. A list is reused and never freed, so a call needs no counted
/// reference to it. There are about as many as threads have waited at once.
static SPARE_LISTS: Mutex<Vec<&'static List>> = Mutex::new(Vec::new());

enum ThreadTick {
    NotStarted,
    Started {
        tick: Tick,
        due: Instant,
        /// The runtime that drives it, where the thread might go on to run another. A worker never does.
        runtime: Option<runtime::Id>,
    },
    /// This thread's clock is paused, and would jump to a tick that outlives its calls.
    Never,
}

thread_local! {
    static TICK: RefCell<ThreadTick> = const { RefCell::new(ThreadTick::NotStarted) };
}

/// Aligned, so that two threads' lists share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct List(Mutex<Waiting>);

#[derive(Default)]
struct Waiting {
    /// How many ticks of this list have come.
    round: u64,
    wakers: Slab<Waker>,
}

/// One round of a list.
#[derive(Clone, Copy)]
struct Tick {
    list: &'static List,
    round: u64,
}

/// A call's place in a tick's list, which it leaves on drop.
pub(super) struct Place {
    tick: Tick,
    index: usize,
}

impl Place {
    /// A place that wakes `waker` before `at`, if this thread has such a tick.
    #[inline]
    pub(super) fn take(at: Instant, waker: &Waker) -> Option<Self> {
        let place = TICK.try_with(|current| {
            let current = &mut *current.borrow_mut();
            loop {
                match *current {
                    ThreadTick::Never => return None,
                    ThreadTick::NotStarted => {}
                    ThreadTick::Started { runtime, .. } if is_another(runtime) => {}
                    ThreadTick::Started { tick, due, .. } => match tick.waiting() {
                        None => {}
                        Some(_) if at <= due => return None,
                        Some(mut waiting) => {
                            let index = waiting.wakers.insert(waker.clone());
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
        let renew =
            |mut waiting: MutexGuard<'_, Waiting>| waiting.wakers[self.index].clone_from(waker);
        self.tick.waiting().map(renew).is_some()
    }
}

impl Drop for Place {
    #[inline]
    fn drop(&mut self) {
        // Dropping a waker can drop its task, and with it other places, so the lock goes first.
        let waker = (self.tick.waiting()).map(|mut waiting| waiting.wakers.remove(self.index));
        drop(waker);
    }
}

#[inline]
fn is_another(runtime: Option<runtime::Id>) -> bool {
    let current = || Handle::try_current().ok().map(|runtime| runtime.id());
    runtime.is_some() && runtime != current()
}

impl Tick {
    fn new() -> Self {
        let spare = lock(&SPARE_LISTS).pop();
        let list = spare.unwrap_or_else(|| Box::leak(Box::default()));
        let round = lock(&list.0).round;
        Self { list, round }
    }

    /// `None` once the tick has come.
    #[inline]
    fn waiting(self) -> Option<MutexGuard<'static, Waiting>> {
        Some(lock(&self.list.0)).filter(|waiting| waiting.round == self.round)
    }

    fn come(self) {
        let Some(mut waiting) = self.waiting() else {
            return;
        };
        waiting.round += 1;
        let wakers = std::mem::take(&mut waiting.wakers);
        drop(waiting);
        lock(&SPARE_LISTS).push(self.list);
        for (_, waker) in wakers {
            waker.wake();
        }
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
        let (tick, due) = (Tick::new(), now + PERIOD);
        let alarm = WakeAllOnDrop(tick);
        // Armed here, because the task cannot start while this thread is blocked.
        let mut sleep = Box::pin(unconstrained(sleep_until(due)));
        let waker = Waker::from(Arc::new(tick));
        sleep
            .poll_unpin(&mut task::Context::from_waker(&waker))
            .is_pending()
            .then_some(())?;
        runtime.spawn(async move {
            sleep.await;
            drop(alarm);
        });
        let runtime = (!is_worker).then(|| runtime.id());
        tick.waiting().map(|_| Self::Started { tick, due, runtime })
    }
}

/// On drop, so that nobody is left waiting when a runtime shuts down.
struct WakeAllOnDrop(Tick);

impl Drop for WakeAllOnDrop {
    fn drop(&mut self) {
        self.0.come();
    }
}

impl Wake for Tick {
    fn wake(self: Arc<Self>) {
        self.come();
    }
}
