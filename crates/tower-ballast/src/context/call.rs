//! How the layers of one call tell each other things without touching the request or the response.
//!
//! Each message is left in a thread-local cell and read before the thread does anything else:
//! [`Call`] on the way down, [`Progress`] on the way up, and [`Expiry`] during a drop.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::LocalKey;

use tokio::time::Instant;

use crate::outcome::{Effect, Repeat};

thread_local! {
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    static HANDED_DOWN: Cell<Option<Call>> = const { Cell::new(None) };
    static PROGRESS: Cell<Option<(CallId, Progress)>> = const { Cell::new(None) };
    static EXPIRY: Cell<Option<Expiry>> = const { Cell::new(None) };
}

/// Tells one call from another, and so a call's own errors from those of a call nested in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallId(u64);

impl CallId {
    /// For an error raised outside any call.
    pub(crate) const NONE: CallId = CallId(0);

    #[inline]
    fn next() -> Self {
        // Threads take ids in blocks, so that starting a call writes to no shared memory.
        const BLOCK: u64 = 1 << 20;
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);
        let mut id = NEXT_ID.get();
        if id.is_multiple_of(BLOCK) {
            id = NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed);
        }
        NEXT_ID.set(id + 1);
        CallId(id)
    }
}

/// What a layer hands to the next one through the synchronous `inner.call`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) id: CallId,
    /// The attempt's number, from 1.
    pub(crate) attempt: u32,
    /// A refused connection means "starting" for this attempt, so no breaker counts it.
    pub(crate) may_be_starting: bool,
    /// The deadline is a caller's, shorter than the limit of the timeout above.
    pub(crate) callers_deadline: bool,
    now: Option<Instant>,
}

impl Call {
    /// The call that the layer above handed down, or else a new one.
    #[inline]
    pub(crate) fn join() -> Self {
        HANDED_DOWN.take().unwrap_or_else(Call::new)
    }

    /// A call of its own, whatever is being handed down.
    #[inline]
    pub(crate) fn new() -> Self {
        Call {
            id: CallId::next(),
            attempt: 1,
            may_be_starting: false,
            callers_deadline: false,
            now: None,
        }
    }

    /// The time, read once for all the layers that one `inner.call` passes through.
    #[inline]
    pub(crate) fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(Instant::now)
    }

    /// The same call at a later moment. A layer that has waited hands this down.
    pub(crate) fn resumed(self) -> Self {
        Self { now: None, ..self }
    }

    /// Runs `inner.call`, in which the first of our layers to be reached joins this call.
    #[inline]
    pub(crate) fn hand_down<R>(self, inner_call: impl FnOnce() -> R) -> R {
        set_during(&HANDED_DOWN, self, inner_call)
    }
}

/// How far a retry layer got. It is left when the layer ends in failure or is dropped, because
/// neither a user's response type nor a dropped future can carry it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    pub(crate) attempts: u32,
    pub(crate) effect: Effect,
    pub(crate) repeat: Repeat,
    /// Layers further out must not retry.
    pub(crate) gave_up: bool,
}

impl Progress {
    pub(crate) fn leave(self, call: CallId) {
        PROGRESS.set(Some((call, self)));
    }

    /// What a retry layer below left for `call`. Read it in the poll in which the inner future
    /// failed, or straight after dropping that future.
    pub(crate) fn of(call: CallId) -> Option<Progress> {
        PROGRESS
            .get()
            .filter(|(id, _)| *id == call)
            .map(|(_, progress)| progress)
    }

    /// Forgets what was left, once a layer has taken it into its own account.
    pub(crate) fn clear() {
        PROGRESS.set(None);
    }
}

/// Marks a drop as a timeout's doing, so that the futures being dropped can tell it from a hang-up.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Expiry {
    pub(crate) call: CallId,
    /// When the timeout began, if it ran for its whole limit and no caller's deadline cut it short.
    pub(crate) full_since: Option<Instant>,
}

impl Expiry {
    pub(crate) fn mark(self, drop_inner: impl FnOnce()) {
        set_during(&EXPIRY, self, drop_inner);
    }

    /// The timeout that is dropping the current future, if one is.
    pub(crate) fn current() -> Option<Expiry> {
        EXPIRY.get()
    }
}

#[inline]
fn set_during<T: 'static, R>(
    cell: &'static LocalKey<Cell<Option<T>>>,
    value: T,
    f: impl FnOnce() -> R,
) -> R {
    struct Clear<T: 'static>(&'static LocalKey<Cell<Option<T>>>);
    impl<T> Drop for Clear<T> {
        #[inline]
        fn drop(&mut self) {
            self.0.set(None);
        }
    }
    cell.set(Some(value));
    let _clear = Clear(cell);
    f()
}
