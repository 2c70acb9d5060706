//! Small things that several modules need.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Gives back whatever `poll_ready` reserved, for a call that will not be sent now. A clone shares
/// the service's limits but holds no reservation.
pub(crate) fn release_readiness<S: Clone>(service: &mut S) {
    *service = service.clone();
}

/// The accessors of tower's services, for one that wraps its `S` in a field `inner`.
macro_rules! inner_accessors {
    () => {
        /// The inner service.
        pub fn get_ref(&self) -> &S {
            &self.inner
        }

        /// The inner service, without this layer.
        pub fn into_inner(self) -> S {
            self.inner
        }
    };
    (with get_mut) => {
        $crate::support::inner_accessors!();

        /// The inner service, to change. Calls that have begun are not affected.
        pub fn get_mut(&mut self) -> &mut S {
            &mut self.inner
        }
    };
}
pub(crate) use inner_accessors;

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
