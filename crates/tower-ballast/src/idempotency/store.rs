use std::{fmt, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{Claim, Ending, Filter, Record};
use crate::outcome::BoxError;
use crate::quota::Shares;
use crate::timeout::Timer;

/// The longest wait for one answer from a store, or from the reconcile hook.
pub(super) const ANSWER_LIMIT: Duration = Duration::from_secs(30);

pub(super) async fn ask<T>(
    question: impl Future<Output = Result<T, BoxError>>,
) -> Result<T, BoxError> {
    Timer::after(ANSWER_LIMIT, question)
        .await
        .unwrap_or_else(|| Err("the store did not answer in time".into()))
}

/// A store's answer to a claim.
#[derive(Debug)]
#[non_exhaustive]
pub enum Claimed {
    /// The claimant owns the key, and must do the work.
    Yours,
    /// The key is taken. The bytes are the result, when its state is `Done`.
    Taken(Record, Option<Vec<u8>>),
}

/// Keeps idempotency records. Implement it with `#[async_trait]`, and check it with
/// `conformance::check` (feature `conformance`).
///
/// Each method is one atomic step across every process that shares the store, and is durable when
/// it returns. Leases and expiry follow one clock, the store's. After an error from
/// [`claim`](Self::claim), the work does not run.
///
/// A settled record expires `ttl` after it was settled, and is then as good as absent. A running or
/// unknown record never expires, unless it was claimed with `rerun`: then it expires `ttl` after
/// its lease or its work ended.
#[async_trait]
pub trait Store: fmt::Debug + Send + Sync + 'static {
    /// Takes the key if it has no record, or if its record is unknown and has the token that the claim
    /// [`replaces`](Claim::replaces). Otherwise changes nothing.
    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError>;

    /// Starts a running claim's lease afresh, even one that has run out. If the claim has `terms`, they
    /// replace the record's. False, and no change, if the record no longer has this claim's token.
    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError>;

    /// Ends a running or unknown claim. A record that has already ended otherwise is left as it is.
    /// False, and no change, if the record no longer has this claim's token.
    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError>;

    /// Ends an unknown record on behalf of its owner, whose token stops working. False, and no
    /// change, unless it is still unknown and still has `record`'s token.
    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError>;

    /// The matching records, oldest claim first.
    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError>;

    /// Removes a subject's results, and gives their number. The keys stay blocked, as `Purged`.
    /// Work that is running or unknown now will not keep its result either. A result is the subject's by
    /// its claim's `subject`, or if its record [`relied_on`](Record::relied_on) them.
    async fn purge(&self, subject: &str) -> Result<u64, BoxError>;

    /// Deletes expired records, and gives their number.
    async fn sweep(&self) -> Result<u64, BoxError>;

    /// Where the processes on this store lease their shares, for `limit.shared`.
    fn shares(&self) -> Option<Arc<dyn Shares>> {
        None
    }
}

#[async_trait]
impl<S: Store + ?Sized> Store for Arc<S> {
    async fn claim(&self, claim: &Claim) -> Result<Claimed, BoxError> {
        S::claim(self, claim).await
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        S::renew(self, claim).await
    }

    async fn settle(&self, claim: &Claim, ending: Ending) -> Result<bool, BoxError> {
        S::settle(self, claim, ending).await
    }

    async fn resolve(&self, record: &Record, ending: Ending) -> Result<bool, BoxError> {
        S::resolve(self, record, ending).await
    }

    async fn list(&self, filter: &Filter) -> Result<Vec<Record>, BoxError> {
        S::list(self, filter).await
    }

    async fn purge(&self, subject: &str) -> Result<u64, BoxError> {
        S::purge(self, subject).await
    }

    async fn sweep(&self) -> Result<u64, BoxError> {
        S::sweep(self).await
    }

    fn shares(&self) -> Option<Arc<dyn Shares>> {
        S::shares(self)
    }
}
