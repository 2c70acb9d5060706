/// What one call is expected to spend of a quota in tokens, such as `limit.max_tokens`.
///
/// A token is whatever the backend counts: a model's tokens, rows, or points. Over HTTP this is a
/// request extension, which replaces the estimate that a model's request gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub(crate) input: u64,
    pub(crate) output: u64,
    /// The part of the total that the request gave no sign of. No call is refused for it.
    pub(crate) guessed: u64,
}

impl Cost {
    /// A cost of this many tokens.
    pub const fn tokens(tokens: u64) -> Self {
        Self {
            input: tokens,
            output: 0,
            guessed: 0,
        }
    }

    /// All the tokens, of the request and of its reply.
    pub const fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}

/// What each attempt of a call asks of a backend's quotas.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub(crate) cost: Option<Cost>,
    /// A digest of the credential, the route and the model. Calls with the same one share a quota.
    pub(crate) account: Option<u64>,
}

impl Demand {
    /// A fallback has another key or model, even on the same node.
    pub(crate) fn at_group(self, group: usize) -> Self {
        let account = self.account.map(|it| it.wrapping_add(group as u64));
        Self { account, ..self }
    }
}
