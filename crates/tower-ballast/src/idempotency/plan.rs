use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::tasks::KeyedTasks;
use crate::policy::{IdempotencySettings, Settings};
use crate::telemetry::Events;

/// Whose key it is. Without a scope, one caller who guesses another's key reads their result.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All callers share one set of keys.
    None,
    /// The value of this header, which is stored. Never a token: a retry made with a new token
    /// would be a new key, and the work would run twice. With a well-known credential, such as
    /// `Authorization`, every keyed call is refused as [`Setup`](crate::ErrorKind::Setup).
    Header(String),
    /// Whatever the [`Codec`](super::Codec)'s closure gives.
    Code,
}

/// Everything that a keyed call needs.
#[derive(Clone, Debug)]
pub(crate) struct KeyPlan {
    pub(crate) service: Arc<str>,
    pub(crate) settings: IdempotencySettings,
    /// The rest of the policy, which says what may be repeated and how long work may take.
    pub(crate) policy: Settings,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) tasks: KeyedTasks,
    pub(crate) events: Events,
}

impl KeyPlan {
    /// The limit for the work, which no caller's deadline shortens.
    pub(super) fn total(&self) -> Option<Duration> {
        let timeout = &self.policy.timeout;
        timeout.enabled.then_some(timeout.total)
    }
}
