//! Two small things that every layer needs.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Gives back whatever `poll_ready` reserved, for a call that will not be sent now. A clone shares
/// the service's limits but holds no reservation.
pub(crate) fn release_readiness<S: Clone>(service: &mut S) {
    *service = service.clone();
}

/// Locks state that no panic can leave half-changed, and that is also reached from `Drop`.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
