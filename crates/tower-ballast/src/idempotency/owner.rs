//! A claim's dealings with the store: taking the key, keeping it, and ending it.

use std::pin::pin;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::refusal::Refusal;
use super::{Claim, Claimed, Ending, KeyPlan, State};
use crate::event::EventKind;
use crate::outcome::BoxError;
use crate::outcome::CallId;
use crate::outcome::Error;

/// The longest wait for one answer from a store, or from the reconcile hook.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);
/// How long a result is held for a store that is down.
const SETTLE_LIMIT: Duration = Duration::from_secs(3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

async fn ask<T>(question: impl Future<Output = Result<T, BoxError>>) -> Result<T, BoxError> {
    timeout(ANSWER_LIMIT, question)
        .await
        .unwrap_or_else(|_| Err("the store did not answer in time".into()))
}

impl KeyPlan {
    pub(super) fn report(&self, outcome: &'static str) {
        self.events.emit(EventKind::Key { outcome });
    }

    pub(crate) fn refuse(&self, refusal: Refusal, call: CallId) -> Error {
        if let Refusal::StoreDown(error) = &refusal {
            tracing::error!(service = &*self.service, error, "a keyed call was refused");
        }
        self.report(refusal.outcome());
        refusal.into_error(call)
    }

    /// Takes the key, or else gives the result that is stored for it.
    pub(super) async fn acquire(&self, claim: &Claim) -> Result<Option<Vec<u8>>, Refusal> {
        let mut found = ask(self.store.claim(claim))
            .await
            .map_err(Refusal::StoreDown)?;
        if let Claimed::Taken(record, _) = &found
            && (record.state, record.fingerprint) == (State::Unknown, claim.fingerprint)
            && let Ok(verdict) = timeout(ANSWER_LIMIT, self.tasks.reconcile(record)).await
            && verdict != Ending::Unknown
        {
            // Whether this verdict or another's won, the record now says what holds.
            ask(self.store.resolve(record, claim.fit(verdict)))
                .await
                .map_err(Refusal::StoreDown)?;
            found = ask(self.store.claim(claim))
                .await
                .map_err(Refusal::StoreDown)?;
        }
        match found {
            Claimed::Yours => {
                self.tasks.sweep_if_due(&self.store, claim.ttl);
                Ok(None)
            }
            Claimed::Taken(record, result) => {
                Refusal::unless_done(claim, &record, result).map(Some)
            }
        }
    }

    /// Frees a claim that may have been stored although the store's answer never came.
    pub(super) async fn withdraw(&self, claim: &Claim) {
        let _ = ask(self.store.settle(claim, Ending::Released)).await;
    }

    /// Renews the lease, and returns only if the key has passed to someone else.
    pub(super) async fn hold(&self, claim: &Claim) {
        loop {
            sleep(claim.lease / 3).await;
            match ask(self.store.renew(claim)).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => tracing::warn!(
                    service = &*self.service,
                    error,
                    "a lease could not be renewed"
                ),
            }
        }
    }

    /// Stores the ending, and then calls `answer`.
    ///
    /// If the store stays down for a whole lease, the caller is answered anyway: the work is done,
    /// and keeping its result back would only make a known outcome unknown.
    pub(super) async fn settle(&self, claim: &Claim, ending: Ending, answer: impl FnOnce()) {
        let mut stored = pin!(self.store_ending(claim, ending));
        let in_time = timeout(claim.lease, &mut stored).await;
        answer();
        if in_time.is_err() {
            stored.await;
        }
    }

    async fn store_ending(&self, claim: &Claim, ending: Ending) {
        let (service, started, mut pause) =
            (&*self.service, Instant::now(), Duration::from_millis(50));
        let outcome = loop {
            let error = match ask(self.store.settle(claim, ending.clone())).await {
                Ok(true) => break ending.state().map_or("released", State::as_str),
                Ok(false) => break "lost",
                Err(error) => error,
            };
            tracing::error!(
                service,
                error,
                "the end of a keyed call could not be stored"
            );
            let waited = started.elapsed();
            if waited >= claim.lease && (self.tasks.is_shutting_down() || waited >= SETTLE_LIMIT) {
                break "lost";
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        self.report(outcome);
    }
}
