//! Where a layer gets its settings.
//!
//! Reading them writes to no shared memory: a service keeps the version that it last saw, and a
//! version that has been replaced says where the current one is.

use std::fmt;
use std::hint::cold_path;
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;

/// A layer's settings: fixed when built by hand, or a [`Dial`]'s latest.
pub(crate) struct Tuning<T>(Arc<Version<T>>);

/// The settings of a policy that may be reloaded.
pub(crate) struct Dial<T>(Arc<ArcSwap<Version<T>>>);

pub(crate) struct Version<T> {
    base: T,
    operations: Vec<(Arc<str>, T)>,
    /// Only an outdated version points at its dial, so the two never keep each other alive.
    replaced: OnceLock<Dial<T>>,
}

impl<T> Version<T> {
    pub(crate) fn new(base: T, operations: Vec<(Arc<str>, T)>) -> Self {
        Self {
            base,
            operations,
            replaced: OnceLock::new(),
        }
    }
}

impl<T> Tuning<T> {
    pub(crate) fn fixed(settings: T) -> Self {
        Self(Arc::new(Version::new(settings, Vec::new())))
    }

    /// The current settings for an operation.
    #[inline(always)]
    pub(crate) fn get<'a>(&mut self, operation: impl FnOnce() -> &'a str) -> &T {
        if self.0.replaced.get().is_some() {
            self.catch_up();
        }
        let Version {
            base, operations, ..
        } = &*self.0;
        if operations.is_empty() {
            return base;
        }
        cold_path();
        let operation = operation();
        let own = operations.iter().find(|(name, _)| **name == *operation);
        own.map_or(base, |(_, settings)| settings)
    }

    #[cold]
    fn catch_up(&mut self) {
        if let Some(dial) = self.0.replaced.get() {
            *self = dial.tuning();
        }
    }
}

impl<T> Dial<T> {
    pub(crate) fn new(version: Version<T>) -> Self {
        Self(Arc::new(ArcSwap::from_pointee(version)))
    }

    pub(crate) fn tuning(&self) -> Tuning<T> {
        Tuning(self.0.load_full())
    }

    /// Puts `version` in force for calls that start from now on.
    pub(crate) fn set(&self, version: Version<T>) {
        let outdated = self.0.swap(Arc::new(version));
        outdated.replaced.get_or_init(|| Self(self.0.clone()));
    }
}

impl<T> Clone for Tuning<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: fmt::Debug> fmt::Debug for Tuning<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.base.fmt(f)
    }
}
