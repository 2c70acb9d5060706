//! The owner of a claim: it keeps the lease, notes where the work goes, and ends the claim.

use std::future::pending;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::lease::Moment;
use super::store::ask;
use super::terms::Terms;
use super::{Claim, Ending, KeyPlan, Lease, State, Trail};
use crate::governance::Grant;
use crate::outcome::BoxError;
use crate::support::{clip, lock};
use crate::timeout::Timer;

/// How long a result is held for a store that is down.
const SETTLE_LIMIT: Duration = Duration::from_secs(3600);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

tokio::task_local! {
    static OWNER: Arc<Owner>;
}

impl Claim {
    /// The claim whose work is running: `Some` in a handler or closure that was called with a key.
    ///
    /// Its [`key`](Claim::key) can [`derive`](super::Key::derive) keys for outgoing calls. It does
    /// not follow `tokio::spawn` or a `Buffer`: read it first, and move it.
    pub fn current() -> Option<Arc<Claim>> {
        Owner::current().map(|owner| owner.claim.clone())
    }
}

pub(crate) struct Owner {
    pub(super) plan: Arc<KeyPlan>,
    /// Without its terms, so that a renewal cannot undo a newer note of where the work went.
    pub(super) claim: Arc<Claim>,
    pub(super) lease: Lease,
    pub(super) terms: Mutex<Terms>,
    /// Held while a change to them is stored, so that none undoes another.
    pub(super) amending: tokio::sync::Mutex<()>,
    /// The work may run again at any node, so where it goes is not noted.
    pub(super) may_move: bool,
}

impl Owner {
    /// The owner of the innermost keyed work that is running.
    pub(crate) fn current() -> Option<Arc<Self>> {
        OWNER.try_with(Arc::clone).ok()
    }

    /// The trail of that work, unless it may run again at any node.
    pub(crate) fn trail() -> Option<Arc<dyn Trail>> {
        Some(Self::current().filter(|owner| !owner.may_move)?)
    }

    pub(super) fn scope<F: Future>(self: Arc<Self>, work: F) -> impl Future<Output = F::Output> {
        OWNER.scope(self, work)
    }

    pub(super) fn upstream_key(&self) -> Option<String> {
        lock(&self.terms).upstream_key.clone()
    }

    /// Notes why the work failed. That is stored only if its outcome is unknown.
    pub(super) fn note_cause(&self, code: &str) {
        lock(&self.terms).cause = Some(clip(code).to_owned());
    }

    /// Notes what the work relies on, and returns once that is durable.
    pub(crate) async fn note_grants(&self, mut grants: Vec<Grant>) -> Result<(), BoxError> {
        self.amend_terms(|terms| {
            grants.retain(|grant| !terms.has_too_many_grants() && !terms.grants.contains(grant));
            let is_new = !grants.is_empty();
            terms.grants.extend(grants);
            is_new
        })
        .await
    }

    /// Stores the terms if `change` says that it has changed them.
    async fn amend_terms(&self, change: impl FnOnce(&mut Terms) -> bool) -> Result<(), BoxError> {
        let _turn = self.amending.lock().await;
        let mut terms = lock(&self.terms).clone();
        if change(&mut terms) {
            if !self.store_terms(terms.to_stored()).await? {
                return Err("the idempotency key has passed to another call".into());
            }
            *lock(&self.terms) = terms;
        }
        Ok(())
    }

    async fn store_terms(&self, terms: Arc<str>) -> Result<bool, BoxError> {
        let noted = Claim {
            terms: Some(terms),
            ..Claim::clone(&self.claim)
        };
        self.renew(&noted).await
    }

    /// Renews the lease, and returns only if the key has passed to someone else.
    pub(super) async fn hold(&self) {
        loop {
            Timer::after(self.claim.lease / 3, pending::<()>()).await;
            match self.renew(&self.claim).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => {
                    (self.plan.events).note_store_error(&error, "a lease could not be renewed")
                }
            }
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<bool, BoxError> {
        let asked = Moment::now();
        let is_ours = ask(self.plan.store.renew(claim)).await?;
        if is_ours {
            self.lease.renew(asked);
        }
        Ok(is_ours)
    }

    /// Stores the ending, and then calls `answer`.
    ///
    /// If the store stays down for a whole lease, the caller is answered anyway: the work is done,
    /// and keeping its result back would only make a known outcome unknown.
    pub(super) async fn settle(&self, ending: Ending, answer: impl FnOnce()) {
        let ending = match ending {
            Ending::Done(_) if lock(&self.terms).has_too_many_grants() => Ending::TooLarge,
            ending => self.claim.fit(ending),
        };
        let mut stored = pin!(self.store_ending(ending));
        let in_time = Timer::after(self.claim.lease, &mut stored).await;
        answer();
        if in_time.is_none() {
            stored.await;
        }
    }

    async fn store_ending(&self, ending: Ending) {
        let Self { plan, claim, .. } = self;
        let (started, mut pause) = (Instant::now(), Duration::from_millis(50));
        if ending == Ending::Unknown {
            // The cause is only advice, so one try will do.
            let terms = lock(&self.terms).to_stored();
            let _ = self.store_terms(terms).await;
        }
        let outcome = loop {
            let error = match ask(plan.store.settle(claim, ending.clone())).await {
                Ok(true) => break ending.state().map_or("released", State::as_str),
                Ok(false) => break "lost",
                Err(error) => error,
            };
            (plan.events).note_store_error(&error, "the end of a keyed call could not be stored");
            let waited = started.elapsed();
            if waited >= claim.lease && (plan.tasks.is_shutting_down() || waited >= SETTLE_LIMIT) {
                break "lost";
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
        };
        plan.report(outcome);
    }
}

#[async_trait]
impl Trail for Owner {
    fn sent_to(&self) -> Option<String> {
        let is_pinned = self.claim.replaces.is_some();
        lock(&self.terms).sent_to.clone().filter(|_| is_pinned)
    }

    async fn sending_to(&self, node: &str) -> Result<(), BoxError> {
        if lock(&self.terms).sent_to.as_deref() == Some(node) {
            return Ok(());
        }
        self.amend_terms(|terms| terms.sent_to.replace(node.to_owned()).as_deref() != Some(node))
            .await
    }
}
