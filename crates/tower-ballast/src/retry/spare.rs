//! A copy of the inner service, kept for retries.
//!
//! A call's future cannot borrow the service that made it. Holding this instead of a clone means
//! that only a call which fails pays for cloning the stack below.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};

use crate::support::lock;

// The lock lets a service that is `Send` but not `Sync` be shared.
pub(super) struct Spare<S>(Arc<OnceLock<Mutex<S>>>);

impl<S: Clone> Spare<S> {
    /// The first call supplies the copy.
    #[inline]
    pub(super) fn fill(&self, service: &S) {
        self.0.get_or_init(|| Mutex::new(service.clone()));
    }

    /// A service of the caller's own, not yet ready.
    pub(super) fn service(&self) -> S {
        lock(self.0.get().expect("filled before any call")).clone()
    }
}

impl<S> Default for Spare<S> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<S> Clone for Spare<S> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S> fmt::Debug for Spare<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Spare")
    }
}
