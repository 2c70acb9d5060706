//! The locks, atomics and hashes of breakers and budgets.
//!
//! `tests/loom` builds this crate with loom's in their place. Loom sees only what is taken from here.

#[cfg(ballast_loom)]
use loom::sync as chosen;
#[cfg(not(ballast_loom))]
use std::sync as chosen;

pub(crate) use chosen::atomic::{AtomicBool, AtomicU64, Ordering};
pub(crate) use chosen::{Mutex, RwLock, RwLockReadGuard};

// Loom replays a model many times, and may never finish one that differs from replay to replay.
#[cfg(ballast_loom)]
pub(crate) use foldhash::quality::FixedState as HashState;
#[cfg(not(ballast_loom))]
pub(crate) use foldhash::quality::RandomState as HashState;

#[cfg(not(ballast_loom))]
pub(crate) use crate::support::lock;

#[cfg(ballast_loom)]
#[track_caller]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> chosen::MutexGuard<'_, T> {
    mutex.lock().expect("loom does not poison locks")
}

#[cfg(not(ballast_loom))]
pub(crate) use std::sync::OnceLock as SetOnce;

/// Loom has no `OnceLock`. The flag shows it the order that the real one gives.
#[cfg(ballast_loom)]
pub(crate) struct SetOnce<T>(std::sync::OnceLock<T>, AtomicBool);

#[cfg(ballast_loom)]
impl<T> SetOnce<T> {
    pub(crate) fn new() -> Self {
        Self(std::sync::OnceLock::new(), AtomicBool::new(false))
    }

    pub(crate) fn get(&self) -> Option<&T> {
        self.1.load(Ordering::Acquire).then(|| self.0.get())?
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> T) -> &T {
        let value = self.0.get_or_init(make);
        self.1.store(true, Ordering::Release);
        value
    }
}
