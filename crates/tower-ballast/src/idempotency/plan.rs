use std::sync::Arc;
use std::time::Duration;

use super::tasks::KeyedTasks;
use super::{Refusal, Store};
use crate::event::EventKind;
use crate::outcome::{CallId, Error};
use crate::policy::{IdempotencySettings, Settings};
use crate::telemetry::Events;

/// Whose key it is. Equal keys in different scopes are unrelated.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scope {
    /// All callers share one set of keys.
    None,
    /// The value of this header, which is stored. If it may be a credential, as `Authorization` is,
    /// the call is refused as [`Setup`](crate::ErrorKind::Setup).
    Header(String),
    /// Whatever the [`Codec`](super::Codec)'s closure gives. The program has then said who the caller
    /// is, so credentials are not compared.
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

    pub(super) fn report(&self, outcome: &'static str) {
        self.events.emit(EventKind::Key { outcome });
    }

    pub(crate) fn refuse(&self, refusal: Refusal, call: CallId) -> Error {
        if let Refusal::StoreDown(error) = &refusal {
            self.events
                .note_store_error(error, "a keyed call was refused");
        }
        self.report(refusal.outcome());
        refusal.into_error(call)
    }
}
