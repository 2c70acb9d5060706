//! Whether work that may have happened can be done again, and where.

/// Whether a request may be sent again when it may already have been applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Repeat {
    /// Doing the work twice is as good as doing it once.
    Safe,
    /// The work must not happen twice. It is retried only when it is known not to have happened.
    Never,
}

impl Repeat {
    /// Joins what the caller said of a request with what the policy says. Either one can forbid.
    pub(crate) fn stated(caller: Option<Repeat>, policy: Option<Repeat>) -> Option<Repeat> {
        if policy == Some(Repeat::Never) {
            policy
        } else {
            caller.or(policy)
        }
    }
}

/// Where a request that may have been applied can be sent again. The most cautious comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RepeatScope {
    Nowhere,
    /// An idempotency key protects the work, but only the endpoint that got it knows the key.
    SameEndpoint,
    Anywhere,
}

/// What a request itself says about being repeated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RepeatFacts {
    /// What the caller said of this very request.
    pub(crate) marked: Option<Repeat>,
    /// What its protocol says of requests like it.
    pub(crate) by_nature: Repeat,
    pub(crate) has_key: bool,
}

impl RepeatFacts {
    /// Whether the request may be repeated anywhere, whatever key it has.
    #[inline]
    pub(crate) fn is_safe(self, policy: Option<Repeat>) -> bool {
        self.scope(policy, false) == RepeatScope::Anywhere
    }

    /// The one rule for what may be repeated. `policy` is the policy's `repeat`, and `honors_key`
    /// says that the backend does the work for one key only once.
    #[inline]
    pub(crate) fn scope(self, policy: Option<Repeat>, honors_key: bool) -> RepeatScope {
        match (Repeat::stated(self.marked, policy), self.by_nature) {
            (Some(Repeat::Never), _) => RepeatScope::Nowhere,
            (Some(Repeat::Safe), _) | (None, Repeat::Safe) => RepeatScope::Anywhere,
            (None, Repeat::Never) if self.has_key && honors_key => RepeatScope::SameEndpoint,
            (None, Repeat::Never) => RepeatScope::Nowhere,
        }
    }
}

impl RepeatScope {
    /// The scope for a new call, which chooses its endpoint afresh if it `is_routed`.
    #[inline]
    pub(crate) fn for_new_call(self, is_routed: bool) -> Repeat {
        match self {
            Self::Anywhere => Repeat::Safe,
            Self::SameEndpoint if !is_routed => Repeat::Safe,
            Self::SameEndpoint | Self::Nowhere => Repeat::Never,
        }
    }
}
