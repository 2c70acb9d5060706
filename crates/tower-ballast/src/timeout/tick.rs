//! One timer that the calls of a thread share.
//!
//! tokio keeps all of a runtime's timers under one lock, and nearly every call ends long before its
//! limit. So a waiting call only joins its thread's list. Whoever is still there at the next tick is
//! woken, and arms a timer of its own. A task that makes one call after another keeps its entry.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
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

/// How many entries of calls that have ended a thread keeps, until the tick, for their tasks' next calls.
const SPARE_ENTRIES: usize = 128;

/// The lists of ticks that have come. A list is reused and never freed, so a call needs no counted
/// reference to it. There are about as many as threads have waited at once.
static SPARE_LISTS: Mutex<Vec<&'static List>> = Mutex::new(Vec::new());

#[derive(Clone, Copy)]
enum ThreadTick {
    NotStarted,
    Started {
        tick: Tick,
        /// The runtime that drives it, where the thread might go on to run another. A worker never does.
        runtime: Option<runtime::Id>,
    },
    /// This thread's clock is paused, and would jump to a tick that outlives its calls.
    Never,
}

thread_local! {
    static TICK: Cell<ThreadTick> = const { Cell::new(ThreadTick::NotStarted) };
    /// Each is at its waker's [slot](WakerId::slot). Boxed, since one is moved twice for each call.
    static SPARE: [Cell<Option<Box<Entry>>>; SPARE_ENTRIES] = const { [const { Cell::new(None) }; _] };
}

/// Aligned, so that two threads' lists share no cache line.
#[derive(Default)]
#[repr(align(128))]
struct List {
    /// How many ticks of this list have come. It changes only under the lock.
    round: AtomicU64,
    wakers: Mutex<Slab<Waker>>,
}

/// One round of a list.
#[derive(Clone, Copy)]
struct Tick {
    list: &'static List,
    round: u64,
    due: Instant,
}

/// What [`Waker::will_wake`] compares.
#[derive(Clone, Copy, PartialEq, Eq)]
struct WakerId {
    data: usize,
    vtable: usize,
}

impl WakerId {
    #[inline]
    fn of(waker: &Waker) -> Self {
        Self {
            data: waker.data().addr(),
            vtable: std::ptr::from_ref(waker.vtable()).addr(),
        }
    }

    /// Fibonacci hashing, because the low bits of tasks' addresses are all alike.
    #[inline]
    fn slot(self) -> usize {
        let hash = (self.data as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (hash >> (u64::BITS - SPARE_ENTRIES.ilog2())) as usize
    }
}

/// A waker in a tick's list, which it leaves on drop.
struct Entry {
    tick: Tick,
    index: usize,
    waker: WakerId,
    /// The same task is still in the tick's runtime, which is slow to ask.
    task: Option<tokio::task::Id>,
}

impl Entry {
    /// `None` once the tick has come.
    fn add(tick: Tick, waker: &Waker) -> Option<Box<Self>> {
        let kept = waker.clone();
        Some(Box::new(Self {
            waker: WakerId::of(&kept),
            index: tick.wakers()?.insert(kept),
            tick,
            task: tokio::task::try_id(),
        }))
    }

    /// The entry that this task's last call has left, if it is still good.
    #[inline]
    fn spare(waker: WakerId) -> Option<Box<Self>> {
        let is_own = |entry: &mut Box<Self>| {
            entry.waker == waker && entry.tick.is_to_come() && entry.task == tokio::task::try_id()
        };
        let own = SPARE.try_with(|spare| {
            let slot = &spare[waker.slot()];
            let mut found = slot.take();
            let own = found.take_if(is_own);
            slot.set(found);
            own
        });
        own.ok()?
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Dropping a waker can drop its task, and with it other entries, so the lock goes first.
        let waker = (self.tick.wakers()).map(|mut wakers| wakers.remove(self.index));
        drop(waker);
    }
}

/// A call's place in a tick's list. On drop it becomes a spare entry, in place of an older one.
pub(super) struct Place(Option<Box<Entry>>);

impl Place {
    /// A place that wakes `waker` before `at`, if this thread has such a tick.
    #[inline]
    pub(super) fn take(at: Instant, waker: &Waker) -> Option<Self> {
        let entry = match Entry::spare(WakerId::of(waker)) {
            Some(entry) if at > entry.tick.due => entry,
            _ => Entry::add(ThreadTick::current().filter(|tick| at > tick.due)?, waker)?,
        };
        Some(Self(Some(entry)))
    }

    /// Whether the tick is still to come, and will wake `waker`.
    pub(super) fn is_waiting(&mut self, waker: &Waker) -> bool {
        if let Some(old) = self.0.take_if(|entry| entry.waker != WakerId::of(waker)) {
            self.0 = Entry::add(old.tick, waker);
            // The call may have moved to another runtime than the tick's.
            self.0.iter_mut().for_each(|entry| entry.task = None);
        }
        self.0.as_ref().is_some_and(|entry| entry.tick.is_to_come())
    }
}

impl Drop for Place {
    #[inline]
    fn drop(&mut self) {
        if let Some(entry) = self.0.take().filter(|entry| entry.task.is_some()) {
            let _ = SPARE.try_with(|spare| spare[entry.waker.slot()].replace(Some(entry)));
        }
    }
}

#[inline]
fn is_another(runtime: Option<runtime::Id>) -> bool {
    let current = || Handle::try_current().ok().map(|runtime| runtime.id());
    runtime.is_some() && runtime != current()
}

impl Tick {
    fn new(due: Instant) -> Self {
        let spare = lock(&SPARE_LISTS).pop();
        let list = spare.unwrap_or_else(|| Box::leak(Box::default()));
        let round = list.round.load(Ordering::Acquire);
        Self { list, round, due }
    }

    #[inline]
    fn is_to_come(self) -> bool {
        self.list.round.load(Ordering::Acquire) == self.round
    }

    /// `None` once the tick has come.
    fn wakers(self) -> Option<MutexGuard<'static, Slab<Waker>>> {
        Some(lock(&self.list.wakers)).filter(|_| self.is_to_come())
    }

    fn come(self) {
        let Some(mut waiting) = self.wakers() else {
            return;
        };
        self.list.round.store(self.round + 1, Ordering::Release);
        let wakers = std::mem::take(&mut *waiting);
        drop(waiting);
        lock(&SPARE_LISTS).push(self.list);
        for (_, waker) in wakers {
            waker.wake();
        }
    }
}

impl ThreadTick {
    /// This thread's next tick, which is started if need be.
    fn current() -> Option<Tick> {
        let tick = TICK.try_with(|current| {
            loop {
                match current.get() {
                    Self::Never => return None,
                    Self::Started { tick, runtime }
                        if tick.is_to_come() && !is_another(runtime) =>
                    {
                        return Some(tick);
                    }
                    _ => current.set(Self::start()?),
                }
            }
        });
        tick.ok()?
    }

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
        let tick = Tick::new(now + PERIOD);
        let alarm = WakeAllOnDrop(tick);
        // Armed here, because the task cannot start while this thread is blocked.
        let mut sleep = Box::pin(unconstrained(sleep_until(tick.due)));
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
        (tick.is_to_come()).then_some(Self::Started { tick, runtime })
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
