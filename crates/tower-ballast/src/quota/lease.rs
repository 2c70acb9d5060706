//! The store through which a fleet shares its limits.

use std::collections::HashMap;
use std::fmt;
use std::sync::Mutex;

use async_trait::async_trait;
use tokio::time::Instant;

use super::{Claim, Grant, Lease};
use crate::outcome::BoxError;
use crate::support::lock;

/// Keeps the leases of the processes that share a limit. `tower-ballast-store` has one for SQLite and
/// PostgreSQL.
#[async_trait]
pub trait Shares: fmt::Debug + Send + Sync + 'static {
    /// In one step that excludes every other renewal of `quota`: reads the leases of its other
    /// holders that have not run out, lets `claim` [decide](Claim::decide), and stores the lease that
    /// results for `holder`. Leases run out by one clock, the store's.
    async fn renew(&self, quota: &str, holder: &str, claim: &Claim) -> Result<Grant, BoxError>;
}

/// The leases of a `MemoryStore`, by quota and holder, with when each runs out.
#[derive(Debug, Default)]
pub(crate) struct MemoryShares(Mutex<HashMap<[String; 2], (Lease, Instant)>>);

#[async_trait]
impl Shares for MemoryShares {
    async fn renew(&self, quota: &str, holder: &str, claim: &Claim) -> Result<Grant, BoxError> {
        let (mut leases, now) = (lock(&self.0), Instant::now());
        leases.retain(|_, (_, until)| *until > now);
        let others = leases
            .iter()
            .filter(|([of, by], _)| of == quota && by != holder)
            .map(|(_, (lease, _))| *lease);
        let grant = claim.decide(&Vec::from_iter(others));
        let key = [quota, holder].map(str::to_owned);
        leases.insert(key, (grant.lease(), now + grant.lasts()));
        Ok(grant)
    }
}
