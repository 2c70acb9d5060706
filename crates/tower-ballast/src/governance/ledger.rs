//! What is recorded, and where.

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Digest;
use crate::outcome::BoxError;

/// An append-only record. Implement it with `#[async_trait]`.
#[async_trait]
pub trait Ledger: Send + Sync + 'static {
    /// Adds `entry`, and returns only once it is durable.
    async fn append(&self, entry: Entry) -> Result<(), BoxError>;

    /// Where the entries can be found, for a run summary's `governance_ref`. Leave credentials out.
    fn location(&self) -> String {
        std::any::type_name::<Self>().to_owned()
    }
}

#[async_trait]
impl<L: Ledger + ?Sized> Ledger for Arc<L> {
    async fn append(&self, entry: Entry) -> Result<(), BoxError> {
        L::append(self, entry).await
    }

    fn location(&self) -> String {
        L::location(self)
    }
}

/// One thing that happened, in names and digests. The ledger adds its time and position.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Entry {
    /// From the layer: `attempt`, `retry`, `denied`, `gave-up`, `succeeded` or `replayed`.
    pub event: String,
    /// The same in all the entries of one call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<String>,
    /// The name of the policy or job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The kind of work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operation: Option<String>,
    /// The node, or else the service.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub destination: Option<String>,
    /// The pipeline run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_id: Option<String>,
    /// The digest of the subject's name, since the name could never be erased from a ledger.
    /// `LedgerStore` digests it once more under a secret, so that it cannot be found by guessing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub subject: Option<Digest>,
    /// What the data is used for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub purpose: Option<String>,
    /// The dataset that the data is from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dataset: Option<String>,
    /// The digest of the payload or artifact.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<Digest>,
    /// The attempt's number, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub attempt: Option<u32>,
    /// The code of the denial, or of the failure that led to a retry or a give-up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    /// A few words more, such as the rule that denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// Who did it, for something that a person did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub actor: Option<String>,
}

impl Entry {
    /// An entry that has only its event.
    pub fn new(event: impl Into<String>) -> Self {
        Self {
            event: event.into(),
            ..Self::default()
        }
    }
}
