//! Where a layer gets its settings.

use std::fmt;
use std::sync::Arc;

/// A layer's settings: fixed when built by hand, or looked up in a policy that may be reloaded.
#[derive(Clone)]
pub(crate) enum Tuning<T> {
    Fixed(T),
    /// Gives the current settings for an operation.
    Live(Arc<dyn Fn(&str) -> T + Send + Sync>),
}

impl<T: Clone> Tuning<T> {
    #[inline]
    pub(crate) fn get<'a>(&self, operation: impl FnOnce() -> &'a str) -> T {
        match self {
            Tuning::Fixed(settings) => settings.clone(),
            Tuning::Live(look_up) => look_up(operation()),
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Tuning<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Tuning::Fixed(settings) => settings.fmt(f),
            Tuning::Live(_) => f.write_str("from a policy"),
        }
    }
}
