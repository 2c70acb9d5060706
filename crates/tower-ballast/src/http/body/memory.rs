//! The memory that all the replay buffers of a process share.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const UNLIMITED: usize = usize::MAX;

static LIMIT: AtomicUsize = AtomicUsize::new(UNLIMITED);
static IN_USE: AtomicUsize = AtomicUsize::new(0);

/// Limits the sum of all replay buffers. Until then nothing is counted.
pub fn limit_replay_memory(bytes: usize) {
    LIMIT.store(bytes, Relaxed);
}

/// How much of that limit is taken.
pub fn replay_memory_in_use() -> usize {
    IN_USE.load(Relaxed)
}

/// A body had to be read before it was sent, and there was no room for it.
#[derive(Debug)]
#[non_exhaustive]
pub struct ShortOfMemory;

impl fmt::Display for ShortOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the memory for copies of request bodies is full")
    }
}

impl std::error::Error for ShortOfMemory {}

/// One buffer's part of the memory, which is given back when the last clone is dropped.
#[derive(Clone, Default)]
pub(super) struct Share(Option<Arc<Taken>>);

#[derive(Default)]
struct Taken(AtomicUsize);

impl Share {
    pub(super) fn grow(&mut self, bytes: usize) -> Result<(), ShortOfMemory> {
        let limit = LIMIT.load(Relaxed);
        if limit != UNLIMITED {
            let grown = |used: usize| used.checked_add(bytes).filter(|sum| *sum <= limit);
            let taken = IN_USE.fetch_update(Relaxed, Relaxed, grown);
            taken.map_err(|_| ShortOfMemory)?;
            self.0.get_or_insert_default().0.fetch_add(bytes, Relaxed);
        }
        Ok(())
    }
}

impl Drop for Taken {
    fn drop(&mut self) {
        IN_USE.fetch_sub(*self.0.get_mut(), Relaxed);
    }
}
