//! A shared value that most programs never replace.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::{ArcSwap, Guard};

/// An `ArcSwap` that keeps its first value for good, so that reading that one writes to no memory.
/// The value must therefore do nothing on drop.
#[derive(Debug)]
pub(crate) struct SeldomReplaced<T> {
    first: Arc<T>,
    is_replaced: AtomicBool,
    latest: ArcSwap<T>,
}

/// The value that was in force when it was read. Not to be held across an `await`.
pub(crate) enum Current<'a, T> {
    First(&'a Arc<T>),
    Later(Guard<Arc<T>>),
}

impl<T> SeldomReplaced<T> {
    pub(crate) fn new(value: T) -> Self {
        let first = Arc::new(value);
        Self {
            latest: ArcSwap::new(first.clone()),
            is_replaced: AtomicBool::new(false),
            first,
        }
    }

    #[inline]
    pub(crate) fn load(&self) -> Current<'_, T> {
        match self.is_replaced.load(Ordering::Acquire) {
            false => Current::First(&self.first),
            true => Current::Later(self.latest.load()),
        }
    }

    pub(crate) fn store(&self, value: Arc<T>) {
        self.latest.store(value);
        self.is_replaced.store(true, Ordering::Release);
    }
}

impl<T> Deref for Current<'_, T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        match self {
            Self::First(value) => value,
            Self::Later(guard) => guard,
        }
    }
}
