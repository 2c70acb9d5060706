use std::sync::Arc;
use std::time::Duration;

use super::Store;
use super::tasks::KeyedTasks;
use crate::outcome::Repeat;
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

/// The limits and choices of one service or operation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeySettings {
    pub(crate) required: bool,
    pub(crate) ttl: Duration,
    pub(crate) lease: Duration,
    pub(crate) max_result: usize,
    pub(crate) rerun_unknown: bool,
    /// The limit for the work, which no caller's deadline shortens.
    pub(crate) total: Option<Duration>,
    /// What the policy says of all its calls.
    pub(crate) repeat: Option<Repeat>,
    pub(crate) upstream_honors_key: bool,
}

impl Default for KeySettings {
    fn default() -> Self {
        Self {
            required: false,
            ttl: Duration::from_secs(24 * 3600),
            lease: Duration::from_secs(30),
            max_result: 1 << 20,
            rerun_unknown: false,
            total: Some(Duration::from_secs(120)),
            repeat: None,
            upstream_honors_key: false,
        }
    }
}

/// Everything that a keyed call needs.
#[derive(Clone, Debug)]
pub(crate) struct KeyPlan {
    pub(crate) service: Arc<str>,
    pub(crate) scope: Scope,
    pub(crate) settings: KeySettings,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) tasks: KeyedTasks,
    pub(crate) events: Events,
}
