use std::time::Duration;

use crate::endpoint::{Budget, Warmup};
use crate::outcome::{Category, Failure, Repeat, code_matches};
use crate::protocol::Protocol;
use crate::support::Internal;

#[derive(Clone, Debug)]
pub(crate) struct RetrySettings {
    pub(crate) max_attempts: u32,
    pub(crate) base_delay: Duration,
    pub(crate) max_delay: Duration,
    pub(crate) max_hint: Duration,
    pub(crate) only_retry: Option<Vec<String>>,
    pub(crate) also_retry: Vec<String>,
    pub(crate) never_retry: Vec<String>,
    /// Overrides what the protocol says.
    pub(crate) repeat: Option<Repeat>,
    pub(crate) upstream_honors_key: bool,
    pub(crate) pause_on_throttle: bool,
    /// A download that is cut is asked for again.
    pub(crate) resumes: bool,
    pub(crate) budget: Budget,
    pub(crate) warmup: Option<Warmup>,
}

impl Default for RetrySettings {
    fn default() -> Self {
        Self {
            max_attempts: 5,
            base_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(30),
            max_hint: Duration::from_secs(120),
            only_retry: None,
            also_retry: Vec::new(),
            never_retry: Vec::new(),
            repeat: None,
            upstream_honors_key: false,
            pause_on_throttle: false,
            resumes: false,
            budget: Budget {
                ratio: 0.2,
                per_second: 1.0,
                burst: 100,
            },
            warmup: None,
        }
    }
}

impl RetrySettings {
    /// Whether a request may ever be sent a second time.
    #[inline]
    pub(super) fn may_resend(&self) -> bool {
        self.max_attempts > 1 || self.warmup.is_some()
    }

    /// Saving a stream takes memory, so nothing is saved that could not be sent again.
    #[inline]
    pub(super) fn saves<P: Protocol<Req, Res>, Req, Res>(
        &self,
        protocol: &P,
        request: &Req,
    ) -> bool {
        self.may_resend() || (self.resumes && protocol.is_download(request, Internal))
    }

    #[inline]
    pub(super) fn refusal_means_starting(&self) -> bool {
        self.warmup.is_some_and(|warmup| warmup.refused)
    }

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

    /// The warm-up settings, if they take this failure to mean "starting".
    pub(super) fn warmup_for(&self, failure: &Failure) -> Option<Warmup> {
        self.warmup.filter(|warmup| {
            let starting = failure.category() == Category::Warmup
                || (warmup.refused && failure.code() == Failure::CONNECTION_REFUSED);
            // A start that this call may not wait for must not hold other calls back either.
            starting && self.is_transient(failure) && !failure.is_exhausted()
        })
    }
}
