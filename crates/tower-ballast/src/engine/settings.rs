//! What the settings mean for a call.

use std::time::Duration;

use crate::outcome::{Category, Failure, code_matches};
use crate::policy::{
    BudgetSettings, LimitSettings, RetrySettings, Settings, Spans, WarmupSettings,
};
use crate::protocol::Protocol;
use crate::support::Internal;

/// A server's callers are better served by a quick refusal, after which they can go elsewhere.
const SERVER_WAIT: Duration = Duration::from_millis(250);

impl Settings {
    /// The built-in settings, with the time limits, the other limits and resumed downloads off.
    pub(crate) fn only_retrying() -> Self {
        let mut settings = Self::default();
        settings.timeout.enabled = false;
        settings.limit.enabled = false;
        settings.http.resume = false;
        settings
    }

    /// These settings as they apply to a server, which runs each request once.
    pub(crate) fn for_server(mut self) -> Self {
        self.retry.enabled = false;
        self.retry.upstream_honors_key = false;
        self.warmup = None;
        self.hedge = None;
        self.limit.max_wait.get_or_insert(SERVER_WAIT);
        self
    }

    /// Gives the keys of each section that is off the values that do nothing, so that no rule has
    /// to ask `enabled`.
    pub(crate) fn in_effect(mut self) -> Self {
        if !self.retry.enabled {
            self.retry.max_attempts = 1;
            self.retry.upstream_honors_key = false;
            self.retry.pause_on_throttle = false;
        }
        self.http.resume = self.resumes();
        if !self.retry.budget.enabled {
            self.retry.budget = BudgetSettings::UNLIMITED;
        }
        if !self.limit.enabled {
            // Calls still wait for a breaker, so the keys of the queue stay.
            self.limit = LimitSettings {
                learn: false,
                max_concurrency: None,
                max_rate: None,
                max_tokens: None,
                ..self.limit
            };
        }
        if !self.telemetry.enabled {
            self.telemetry.spans = Spans::Never;
        }
        self
    }

    /// Asking for the rest of a download is a retry.
    #[inline]
    pub(crate) fn resumes(&self) -> bool {
        self.http.resume && self.retry.enabled
    }

    /// Whether some fallback has a model of its own.
    #[inline]
    pub(super) fn changes_model(&self) -> bool {
        self.fallback
            .iter()
            .flatten()
            .any(|group| group.model.is_some())
    }

    /// Whether a request may ever be sent a second time.
    #[inline]
    pub(super) fn may_resend(&self) -> bool {
        self.retry.max_attempts > 1 || self.warmup.is_some()
    }

    /// Saving a stream takes memory, so nothing is saved that could not be sent again.
    #[inline]
    pub(super) fn saves<P: Protocol<Req, Res>, Req, Res>(
        &self,
        protocol: &P,
        request: &Req,
    ) -> bool {
        self.may_resend() || (self.http.resume && protocol.is_download(request, Internal))
    }

    #[inline]
    pub(super) fn refusal_means_starting(&self) -> bool {
        self.warmup.is_some_and(|warmup| warmup.refused)
    }

    /// The warm-up settings, if they take this failure to mean "starting".
    pub(super) fn warmup_for(&self, failure: &Failure) -> Option<WarmupSettings> {
        self.warmup.filter(|warmup| {
            let starting = failure.category() == Category::Warmup
                || (warmup.refused && failure.code() == Failure::CONNECTION_REFUSED);
            // A start that this call may not wait for must not hold other calls back either.
            starting && self.retry.is_transient(failure) && !failure.is_exhausted()
        })
    }
}

impl RetrySettings {
    /// The catalog's verdict, as the policy amends it.
    pub(super) fn is_transient(&self, failure: &Failure) -> bool {
        let listed = |codes: &[String]| codes.iter().any(|code| code_matches(code, failure.code()));
        let catalogued = self
            .only_retry
            .as_deref()
            .map_or(failure.is_transient(), listed);
        (catalogued || listed(&self.also_retry)) && !self.forbids(failure)
    }

    pub(super) fn forbids(&self, failure: &Failure) -> bool {
        self.never_retry
            .iter()
            .any(|code| code_matches(code, failure.code()))
    }
}
