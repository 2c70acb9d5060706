use super::Digest;

/// What a caller says about the data in one request, for governance to check.
///
/// Over HTTP it is a request extension. Unlike the subject, which is in the
/// [`Context`](crate::Context), it is not inherited by nested calls.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Declaration {
    pub(crate) purpose: Option<String>,
    pub(crate) dataset: Option<String>,
    pub(crate) masked: Option<Digest>,
    pub(crate) validated: Option<Digest>,
    pub(crate) erasure: bool,
    /// The protocol says this, and not the caller.
    pub(crate) may_be_redirected: bool,
}

impl Declaration {
    /// A declaration that says nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// What the data is used for, in place of the policy's `purpose`.
    #[must_use]
    pub fn purpose(mut self, purpose: impl Into<String>) -> Self {
        self.purpose = Some(purpose.into());
        self
    }

    /// The dataset that the data is from.
    #[must_use]
    pub fn dataset(mut self, dataset: impl Into<String>) -> Self {
        self.dataset = Some(dataset.into());
        self
    }

    /// The digest of what the masking step put out.
    #[must_use]
    pub fn masked(mut self, digest: Digest) -> Self {
        self.masked = Some(digest);
        self
    }

    /// The digest of the artifact that passed validation.
    #[must_use]
    pub fn validated(mut self, digest: Digest) -> Self {
        self.validated = Some(digest);
        self
    }

    /// The request erases the subject's data, and so needs no consent.
    #[must_use]
    pub fn erasure(mut self) -> Self {
        self.erasure = true;
        self
    }
}
