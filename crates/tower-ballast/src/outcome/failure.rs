use std::borrow::Cow;
use std::time::Duration;

use super::{Category, Effect, catalog};

/// What classification says about one failed attempt.
///
/// ```
/// use tower_ballast::{Category, Effect, Failure};
///
/// let catalogued = Failure::from_code("HTTP_429");
/// assert!(catalogued.is_transient() && !catalogued.counts_against_backend());
///
/// let own = Failure::transient("QueueFull")
///     .with_category(Category::Throttled)
///     .with_effect(Effect::NotApplied);
/// assert_eq!(own.code(), "QueueFull");
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    code: Cow<'static, str>,
    category: Category,
    transient: bool,
    effect: Effect,
    hint: Option<Duration>,
    exhausted: bool,
    repeatable: bool,
    inconclusive: bool,
    quota: bool,
}

impl Failure {
    pub(crate) const CONNECTION_REFUSED: &str = "ConnectionRefusedError";
    pub(crate) const CONNECTION_RESET: &str = "ConnectionResetError";
    pub(crate) const DEADLINE_EXPIRED: &str = "DeadlineExpired";
    pub(crate) const TIMEOUT: &str = "ReadTimeoutError";
    pub(crate) const TOO_COSTLY: &str = "CostAboveQuota";
    pub(crate) const FALLBACK_UNAUTHORIZED: &str = "fallback_unauthorized";
    pub(crate) const FALLBACK_CANNOT_SERVE: &str = "fallback_cannot_serve";
    /// The code for a process that has run out of something of its own, such as descriptors.
    pub const LOCAL_SHORTAGE: &str = "LocalShortage";

    /// The failure that the built-in catalog lists under `code`. An unlisted code is permanent.
    pub fn from_code(code: impl Into<Cow<'static, str>>) -> Self {
        let code = code.into();
        match catalog::look_up(&code) {
            Some(entry) => Self::of_entry(code, entry),
            None => Self::permanent(code),
        }
    }

    fn of_entry(code: Cow<'static, str>, entry: &catalog::Entry) -> Self {
        Self {
            category: entry.category,
            transient: entry.transient,
            effect: entry.effect,
            repeatable: entry.repeatable,
            inconclusive: entry.inconclusive,
            quota: entry.quota,
            ..Self::permanent(code)
        }
    }

    /// The failure that the catalog lists by this very name, in the catalog's spelling. A code that
    /// a peer chose is safe as a metric label only this way.
    #[cfg(feature = "http-core")]
    pub(crate) fn listed(code: &str) -> Option<Self> {
        catalog::exact(code).map(|entry| Self::of_entry(entry.code.as_str().into(), entry))
    }

    /// Says that the backend will not do this request's work twice.
    #[cfg(feature = "http-core")]
    pub(crate) fn repeatable(self) -> Self {
        Self {
            repeatable: true,
            ..self
        }
    }

    /// A failure that may pass. It starts as [`Category::Server`] with [`Effect::Unknown`].
    pub fn transient(code: impl Into<Cow<'static, str>>) -> Self {
        Self {
            transient: true,
            category: Category::Server,
            ..Self::permanent(code)
        }
    }

    /// A failure that would only happen again. It starts as [`Category::Other`] with
    /// [`Effect::Unknown`], so a breaker counts it. For the request's own fault, use
    /// [`rejected`](Self::rejected).
    pub fn permanent(code: impl Into<Cow<'static, str>>) -> Self {
        Self {
            code: code.into(),
            category: Category::Other,
            transient: false,
            effect: Effect::Unknown,
            hint: None,
            exhausted: false,
            repeatable: false,
            inconclusive: false,
            quota: false,
        }
    }

    /// The backend's answer that the request itself is at fault, such as "not found" or "invalid".
    /// It is not retried, no breaker counts it, and the call's outcome is not unknown.
    ///
    /// It starts as [`Category::Client`] with [`Effect::Unknown`], since the closure or handler may
    /// have done other work first.
    pub fn rejected(code: impl Into<Cow<'static, str>>) -> Self {
        Self::permanent(code).with_category(Category::Client)
    }

    /// Sets the category, which decides whether a breaker counts the failure.
    #[must_use]
    pub fn with_category(self, category: Category) -> Self {
        Self { category, ..self }
    }

    /// Sets the effect. Say [`Effect::NotApplied`] only when you are sure: it lets irreversible
    /// work be sent again.
    #[must_use]
    pub fn with_effect(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }

    /// Sets whether the failure may pass.
    #[must_use]
    pub fn with_transient(self, transient: bool) -> Self {
        Self { transient, ..self }
    }

    /// Sets the least time that the backend asked the caller to wait.
    #[must_use]
    pub fn with_hint(self, hint: Duration) -> Self {
        Self {
            hint: Some(hint),
            ..self
        }
    }

    /// Says that something nearer the fault has already retried, or has forbidden it. No layer
    /// retries such a failure, whatever its policy.
    #[must_use]
    pub fn exhausted(self) -> Self {
        Self {
            exhausted: true,
            ..self
        }
    }

    /// The name that policies use for this failure, such as `HTTP_429`.
    pub fn code(&self) -> &str {
        &self.code
    }

    /// The broad cause.
    pub fn category(&self) -> Category {
        self.category
    }

    /// Whether a later attempt may succeed.
    pub fn is_transient(&self) -> bool {
        self.transient
    }

    /// Whether this attempt may have done the work.
    pub fn effect(&self) -> Effect {
        self.effect
    }

    /// The least time to wait before another attempt, if the backend named one.
    pub fn hint(&self) -> Option<Duration> {
        self.hint
    }

    /// Whether retrying has already been done, or forbidden, nearer the fault.
    pub fn is_exhausted(&self) -> bool {
        self.exhausted
    }

    /// Whether a circuit breaker takes this as a sign that the backend is unwell.
    pub fn counts_against_backend(&self) -> bool {
        use Category::{Connection, Other, Server, Timeout};
        matches!(self.category, Connection | Timeout | Server | Other)
    }

    /// Whether the backend asked for less load, for now.
    pub(crate) fn is_throttle(&self) -> bool {
        self.category == Category::Throttled && self.transient
    }

    /// Whether the account's quota or credit is spent.
    pub(crate) fn is_about_quota(&self) -> bool {
        self.quota
    }

    /// Whether a different backend might not fail this way, even where this one always would.
    pub(crate) fn is_backends_own(&self) -> bool {
        self.transient
            || self.quota
            || self.counts_against_backend()
            || self.category == Category::Throttled
    }

    /// Whether the backend does not know the key, or its account has no credit.
    pub(crate) fn is_about_key(&self) -> bool {
        match self.code() {
            "HTTP_401" | "GRPC_UNAUTHENTICATED" => true,
            "HTTP_402" | "model_request_too_large" => false,
            _ => self.quota && !self.blames_fallback(),
        }
    }

    /// Whether a fallback failed for how it is set up, which says nothing about the request.
    pub(crate) fn blames_fallback(&self) -> bool {
        matches!(
            self.code(),
            Self::FALLBACK_UNAUTHORIZED | Self::FALLBACK_CANNOT_SERVE
        )
    }

    /// This failure as the code around its call sees it, which may have done anything beforehand.
    pub(crate) fn nested(self) -> Self {
        Self {
            effect: Effect::Unknown,
            inconclusive: true,
            repeatable: false,
            ..self
        }
    }

    /// Whether a layer in this process turned the attempt away, so that it was never sent.
    pub(crate) fn is_refusal(&self) -> bool {
        self.category == Category::Refused
    }

    /// Whether this is the backend's plain rejection of the very request that was made.
    pub(crate) fn is_rejection(&self) -> bool {
        self.category == Category::Client && !self.inconclusive
    }

    /// Whether the backend has just shown that it will not do this request's work twice.
    pub(crate) fn proves_repeatable(&self) -> bool {
        self.repeatable
    }
}
