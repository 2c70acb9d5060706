//! A whole database transaction as the unit of retry.
//!
//! Each attempt begins a transaction, runs your closure and commits. Whatever fails before the
//! commit is sent has changed nothing, so it is retried if it is transient: a deadlock, a restart,
//! an attempt's timeout. A commit that gets no answer is *unknown*, and is retried only when the
//! call is marked [`Repeat::Safe`](tower_ballast::Repeat::Safe).
//!
//! The closure is the unit of retry. It is not run again once it has made a call, through any stack,
//! that is not safe to repeat. An error of your own from it rolls back, is not retried, and is not counted by the breaker. The call's
//! [`classifier`](Call::classifier) is replaced; change what is retried in the policy.

#[cfg(feature = "neo4rs")]
mod neo4j;
#[cfg(feature = "sqlx")]
mod sql;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

#[cfg(feature = "neo4rs")]
pub use neo4j::neo4j;
#[cfg(feature = "sqlx")]
pub use sql::sql;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{Instant, timeout_at};
use tower_ballast::stack::Call;
use tower_ballast::{Category, Context, Effect, Error, Failure};

/// Work before the commit ends this long before its attempt does.
const MARGIN: Duration = Duration::from_millis(10);

/// The open transaction that a closure is given. It dereferences to the driver's own type, and
/// must not outlive the closure's future.
// Owned rather than borrowed: a future that awaits an `AsyncFn(&mut _)` is often not `Send`.
pub struct Open<Tx>(OwnedMutexGuard<Tx>);

impl<Tx> std::fmt::Debug for Open<Tx> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Open").finish_non_exhaustive()
    }
}

/// A transaction that is lent out as an [`Open`], and taken back to be ended.
struct Loan<Tx>(Arc<Mutex<Tx>>);

impl<Tx> Loan<Tx> {
    fn new(transaction: Tx) -> Self {
        Self(Arc::new(Mutex::new(transaction)))
    }

    async fn lend(&self) -> Open<Tx> {
        Open(self.0.clone().lock_owned().await)
    }

    fn take_back(self) -> io::Result<Tx> {
        let kept = || {
            io::Error::new(
                io::ErrorKind::InvalidInput,
                "the closure kept its transaction",
            )
        };
        Arc::into_inner(self.0)
            .map(Mutex::into_inner)
            .ok_or_else(kept)
    }
}

/// How far one call's attempt has come.
struct Progress {
    committing: Arc<AtomicBool>,
    /// The closure has made a call that no rollback undoes.
    has_outside_effect: Arc<AtomicBool>,
    callers_deadline: Option<Instant>,
}

impl Progress {
    /// Sets the classifier of `call`. `driver` classifies the driver's errors, and no others.
    fn track<T>(call: Call<T>, driver: fn(&Error) -> Option<Failure>) -> (Call<T>, Self) {
        let [committing, has_outside_effect] = <[Arc<AtomicBool>; 2]>::default();
        let progress = Self {
            committing: committing.clone(),
            has_outside_effect: has_outside_effect.clone(),
            callers_deadline: Context::current().deadline(),
        };
        let classify = move |result: Result<&T, &Error>| {
            let error = result.err()?;
            let failure = if error.downcast_ref::<Error>().is_some() {
                // The closure made a call of its own, which no rollback undoes.
                None
            } else if committing.load(Ordering::Relaxed) {
                driver(error)
            } else {
                let failure = driver(error).unwrap_or_else(|| rejected("TransactionAborted"));
                Some(failure.with_effect(Effect::NotApplied))
            };
            match has_outside_effect.load(Ordering::Relaxed) {
                true => Some(failure?.with_effect(Effect::Unknown)),
                false => failure,
            }
        };
        (call.classifier(classify), progress)
    }

    /// Runs all that comes before the commit.
    ///
    /// The timeout layer cannot see that nothing is committed yet, and would call the outcome
    /// unknown, so this times out just before it. A deadline that the caller shortened is left to
    /// that layer, which keeps an impatient caller from opening the breaker.
    async fn before_commit<R>(&self, work: impl Future<Output = R>) -> io::Result<R> {
        self.committing.store(false, Ordering::Relaxed);
        let context = Context::current().noting_unsafe_work(self.has_outside_effect.clone());
        let deadline = context
            .deadline()
            .filter(|&own| Some(own) != self.callers_deadline);
        let work = context.scope(work);
        match deadline.and_then(|deadline| deadline.checked_sub(MARGIN)) {
            Some(deadline) => timeout_at(deadline, work).await.map_err(|_| {
                io::Error::new(
                    io::ErrorKind::TimedOut,
                    "the transaction timed out before its commit",
                )
            }),
            None => Ok(work.await),
        }
    }

    fn start_commit(&self) {
        self.committing.store(true, Ordering::Relaxed);
    }
}

/// The caller's fault, found before anything was changed.
fn rejected(code: &'static str) -> Failure {
    Failure::rejected(code).with_effect(Effect::NotApplied)
}

/// A driver's I/O error. It has no effect of its own to report: only the phase tells.
fn broken(error: &io::Error) -> Failure {
    match error.kind() {
        // How TLS libraries report a certificate or a handshake that they reject.
        io::ErrorKind::InvalidData => {
            Failure::permanent("TlsError").with_category(Category::Connection)
        }
        io::ErrorKind::InvalidInput => rejected("InvalidRequest"),
        io::ErrorKind::ConnectionRefused => Failure::from_code("ConnectionRefusedError"),
        io::ErrorKind::TimedOut => Failure::from_code("ReadTimeoutError"),
        _ => Failure::from_code("ConnectionResetError"),
    }
    .with_effect(Effect::Unknown)
}
