//! How the layers of one call tell each other things without touching the request or the response.
//!
//! Each message is left in a thread-local cell and read before the thread does anything else:
//! [`Call`] on the way down, [`Progress`] on the way up, and [`Expiry`] during a drop.

use std::cell::Cell;
use std::hint::cold_path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::LocalKey;

use tokio::time::Instant;

use super::local;
use crate::outcome::{Effect, Repeat};

thread_local! {
    static NEXT_ID: Cell<u64> = const { Cell::new(0) };
    // A `Call` in parts, so that a layer reads only what it needs. The id says whether there is one.
    static HANDED_ID: Cell<CallId> = const { Cell::new(CallId::NONE) };
    static HANDED_MARKS: Cell<Marks> = const { Cell::new(Marks::FIRST) };
    static HANDED_NOW: Cell<Option<Instant>> = const { Cell::new(None) };
    static PROGRESS: Cell<Option<(CallId, Progress)>> = const { Cell::new(None) };
    static EXPIRY: Cell<Option<Expiry>> = const { Cell::new(None) };
}

/// Tells one call from another, and so a call's own errors from those of a call nested in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallId(u64);

impl CallId {
    /// For an error raised outside any call.
    pub(crate) const NONE: CallId = CallId(0);

    #[inline]
    fn next() -> Self {
        // Threads take ids in blocks, so that starting a call writes to no shared memory.
        const BLOCK: u64 = 1 << 20;
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);
        let mut id = local::get(&NEXT_ID);
        if id.is_multiple_of(BLOCK) {
            cold_path();
            id = NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed);
        }
        local::set(&NEXT_ID, id + 1);
        CallId(id)
    }
}

/// What a layer hands to the next one through the synchronous `inner.call`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) id: CallId,
    marks: Marks,
    now: Option<Instant>,
}

/// The attempt's number, above two flags. As one word, it passes through the layers in a register.
#[derive(Clone, Copy, Debug, Default)]
struct Marks(u64);

impl Marks {
    const MAY_BE_STARTING: u64 = 0b01;
    const CALLERS_DEADLINE: u64 = 0b10;
    const FLAG_BITS: u32 = 2;
    const FIRST: Self = Self(1 << Self::FLAG_BITS);
}

impl Call {
    /// The call that the layer above handed down, or else a new one.
    #[inline(always)]
    pub(crate) fn join() -> Self {
        let id = local::get(&HANDED_ID);
        if id == CallId::NONE {
            return Call::new();
        }
        local::set(&HANDED_ID, CallId::NONE);
        Call {
            id,
            marks: local::get(&HANDED_MARKS),
            now: local::get(&HANDED_NOW),
        }
    }

    /// A call of its own, whatever is being handed down.
    #[inline]
    pub(crate) fn new() -> Self {
        Call {
            id: CallId::next(),
            marks: Marks::FIRST,
            now: None,
        }
    }

    /// The attempt's number, from 1.
    #[inline]
    pub(crate) fn attempt(&self) -> u32 {
        (self.marks.0 >> Marks::FLAG_BITS) as u32
    }

    /// A refused connection means "starting" for this attempt, so no breaker counts it.
    #[inline]
    pub(crate) fn may_be_starting(&self) -> bool {
        self.marks.0 & Marks::MAY_BE_STARTING != 0
    }

    #[inline]
    pub(crate) fn set_attempt(&mut self, number: u32, may_be_starting: bool) {
        self.marks.0 = u64::from(number) << Marks::FLAG_BITS
            | self.marks.0 & Marks::CALLERS_DEADLINE
            | if may_be_starting {
                Marks::MAY_BE_STARTING
            } else {
                0
            };
    }

    /// The deadline is a caller's, shorter than the limit of the timeout above.
    pub(crate) fn has_callers_deadline(&self) -> bool {
        self.marks.0 & Marks::CALLERS_DEADLINE != 0
    }

    #[inline]
    pub(crate) fn set_callers_deadline(&mut self, is_callers: bool) {
        self.marks.0 &= !Marks::CALLERS_DEADLINE;
        if is_callers {
            self.marks.0 |= Marks::CALLERS_DEADLINE;
        }
    }

    /// The time, read once for all the layers that one `inner.call` passes through.
    #[inline]
    pub(crate) fn now(&mut self) -> Instant {
        *self.now.get_or_insert_with(Instant::now)
    }

    /// The same call at a later moment. A layer that has waited hands this down.
    #[inline]
    pub(crate) fn resumed(self) -> Self {
        Self { now: None, ..self }
    }

    /// Runs `inner.call`, in which the first of our layers to be reached joins this call.
    #[inline(always)]
    pub(crate) fn hand_down<R>(self, inner_call: impl FnOnce() -> R) -> R {
        self.leave();
        let _clear = Clear(&HANDED_ID);
        inner_call()
    }

    /// As `join` and then `hand_down`, for a layer that has nothing to do for this call.
    #[inline(always)]
    pub(crate) fn pass_on<R>(inner_call: impl FnOnce() -> R) -> (R, CallId) {
        if local::get(&HANDED_ID) == CallId::NONE {
            cold_path();
            Call::new().leave();
        }
        let id = local::get(&HANDED_ID);
        let _clear = Clear(&HANDED_ID);
        (inner_call(), id)
    }

    #[inline(always)]
    fn leave(self) {
        local::set(&HANDED_ID, self.id);
        local::set(&HANDED_MARKS, self.marks);
        local::set(&HANDED_NOW, self.now);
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
        EXPIRY.set(Some(self));
        let _clear = Clear(&EXPIRY);
        drop_inner();
    }

    /// The timeout that is dropping the current future, if one is.
    pub(crate) fn current() -> Option<Expiry> {
        EXPIRY.get()
    }
}

/// Withdraws a message that nobody has read.
struct Clear<T: Copy + Default + 'static>(&'static LocalKey<Cell<T>>);

impl<T: Copy + Default> Drop for Clear<T> {
    #[inline(always)]
    fn drop(&mut self) {
        local::set(self.0, T::default());
    }
}
