//! The store through which a fleet shares its limits.

use std::fmt;

use async_trait::async_trait;

use super::{Claim, Grant};
use crate::outcome::BoxError;

/// Keeps the leases of the processes that share a limit. `tower-ballast-store` has one for SQLite and
/// PostgreSQL.
#[async_trait]
pub trait Shares: fmt::Debug + Send + Sync + 'static {
    /// In one step that excludes every other renewal of `quota`: reads the leases of its other
    /// holders that have not run out, lets `claim` [decide](Claim::decide), and stores the lease that
    /// results for `holder`. Leases run out by one clock, the store's.
    async fn renew(&self, quota: &str, holder: &str, claim: &Claim) -> Result<Grant, BoxError>;
}
