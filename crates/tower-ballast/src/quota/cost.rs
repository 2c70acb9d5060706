/// What one call is expected to spend of a quota in tokens, such as `limit.max_tokens`.
///
/// A token is whatever the backend counts: a model's tokens, rows, or points. Over HTTP this is a
/// request extension, which replaces the estimate that a model's request gets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub(crate) input: u64,
    pub(crate) output: u64,
}

impl Cost {
    /// A cost of this many tokens.
    pub const fn tokens(tokens: u64) -> Self {
        Self {
            input: tokens,
            output: 0,
        }
    }

    /// All the tokens, of the request and of its reply.
    pub const fn total(self) -> u64 {
        self.input.saturating_add(self.output)
    }
}
