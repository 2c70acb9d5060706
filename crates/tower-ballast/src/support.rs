//! Small things that several modules need.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// An argument that no other crate can name. It keeps a public trait's method out of the API.
#[derive(Debug)]
pub struct Internal;

/// Gives back whatever `poll_ready` reserved, for a call that will not be sent now. A clone shares
/// the service's limits but holds no reservation.
pub(crate) fn release_readiness<S: Clone>(service: &mut S) {
    *service = service.clone();
}

/// Takes the very service that was readied, and leaves a clone in its place.
pub(crate) fn take_readied<S: Clone>(service: &mut S) -> S {
    let fresh = service.clone();
    std::mem::replace(service, fresh)
}

/// `a == b`, for names that are often empty. `memcmp` takes a hundred nanoseconds over those on some
/// processors, since they point at no memory.
#[inline]
pub(crate) fn is_same(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && (a.is_empty() || a == b)
}

/// `Debug` for a type whose fields are nobody's business.
macro_rules! opaque_debug {
    ($name:ident $(<$($parameter:ident),+>)?) => {
        impl $(<$($parameter),+>)? std::fmt::Debug for $name $(<$($parameter),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    };
}
pub(crate) use opaque_debug;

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

/// Stands for a name that cannot be shown. The spelling is OpenTelemetry's.
pub(crate) const OTHER: &str = "_OTHER";

/// Cuts a name that comes from outside to 256 bytes.
pub(crate) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(256)]
}
