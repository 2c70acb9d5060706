//! Small things that several modules need.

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

/// Whether this request header is well known to hold a secret.
pub(crate) fn is_credential(header: &str) -> bool {
    const NAMES: [&str; 8] = [
        "authorization",
        "proxy-authorization",
        "cookie",
        "api-key",
        "x-api-key",
        "x-goog-api-key",
        "x-auth-token",
        "x-amz-security-token",
    ];
    NAMES.iter().any(|name| name.eq_ignore_ascii_case(header))
}
