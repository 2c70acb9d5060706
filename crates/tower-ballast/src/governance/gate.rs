//! The questions that are put before a request is sent, and who answers them.

use std::fmt;
use std::sync::Arc;

use async_trait::async_trait;

use super::Digest;
use crate::outcome::BoxError;

/// A rule of your own. Implement it with `#[async_trait]`.
///
/// A gate that fails, panics or does not answer in time denies.
#[async_trait]
pub trait Gate: Send + Sync + 'static {
    /// Decides whether `attempt` may go ahead.
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError>;

    /// What a stored result calls this gate, so that another process can ask its own gate of that name
    /// before a replay. By default it is the type's name.
    fn name(&self) -> &str {
        std::any::type_name::<Self>()
    }
}

/// Knows who has consented to what. Implement it with `#[async_trait]`.
#[async_trait]
pub trait Consents: Send + Sync + 'static {
    /// Whether `subject`'s consent to `purpose` is in force now. An error denies.
    async fn in_force(&self, subject: &str, purpose: &str) -> Result<bool, BoxError>;
}

/// A [`Gate`]'s answer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
#[non_exhaustive]
pub enum Verdict {
    /// This gate has no objection.
    Allow,
    /// The request must not be sent. The text names the rule and goes into the ledger, so keep
    /// personal data out of it.
    Deny(String),
}

/// What is about to be sent, as a [`Gate`] sees it. An empty name is no name.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attempt {
    /// The attempt's number from 1, or 0 when the call is being admitted.
    pub number: u32,
    /// The name of the policy.
    pub service: String,
    /// The kind of work.
    pub operation: String,
    /// The node, or else the service.
    pub destination: String,
    /// Whether the client may follow a redirect from there, to a destination that no gate is told of.
    pub may_be_redirected: bool,
    /// The pipeline run.
    pub run_id: Option<String>,
    /// The person or community whose data is sent.
    pub subject: Option<String>,
    /// What the data is used for.
    pub purpose: String,
    /// The dataset that the data is from.
    pub dataset: Option<String>,
    /// The digest of what the masking step put out.
    pub masked: Option<Digest>,
    /// The digest of the artifact that passed validation.
    pub validated: Option<Digest>,
    /// Whether the request erases the subject's data.
    pub erasure: bool,
}

impl fmt::Debug for Attempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The subject names a person, so it stays out of logs.
        f.debug_struct("Attempt")
            .field("number", &self.number)
            .field("service", &self.service)
            .field("operation", &self.operation)
            .field("destination", &self.destination)
            .finish_non_exhaustive()
    }
}

#[async_trait]
impl<G: Gate + ?Sized> Gate for Arc<G> {
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError> {
        G::check(self, attempt).await
    }

    fn name(&self) -> &str {
        G::name(self)
    }
}

#[async_trait]
impl<C: Consents + ?Sized> Consents for Arc<C> {
    async fn in_force(&self, subject: &str, purpose: &str) -> Result<bool, BoxError> {
        C::in_force(self, subject, purpose).await
    }
}
