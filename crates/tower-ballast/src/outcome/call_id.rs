use std::cell::Cell;
use std::hint::cold_path;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::local;

/// Tells one call from another, and so a call's own errors from those of a call nested in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct CallId(u64);

impl CallId {
    /// For an error raised outside any call.
    pub(crate) const NONE: CallId = CallId(0);

    #[inline]
    pub(crate) fn next() -> Self {
        // Threads take ids in blocks, so that starting a call writes to no shared memory.
        const BLOCK: u64 = 1 << 20;
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(BLOCK);
        thread_local!(static NEXT_ID: Cell<u64> = const { Cell::new(0) });
        let mut id = local::get(&NEXT_ID);
        if id.is_multiple_of(BLOCK) {
            cold_path();
            id = NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed);
        }
        local::set(&NEXT_ID, id + 1);
        CallId(id)
    }
}
