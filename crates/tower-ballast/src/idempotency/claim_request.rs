//! A request to claim a key: it gets the key, gets the stored result, or is refused.

use std::sync::{Arc, Mutex};

use tokio::time::timeout;

use super::lease::Moment;
use super::store::{ANSWER_LIMIT, ask};
use super::terms::{Comparison, Terms};
use super::{Claim, Claimed, Ending, Field, KeyPlan, Lease, Owner, Record, Refusal, State};
use crate::governance::Grant;

pub(super) struct ClaimRequest {
    pub(super) plan: Arc<KeyPlan>,
    pub(super) claim: Claim,
    pub(super) fields: Vec<Field>,
    pub(super) compares_credentials: bool,
    /// The key to send in place of the caller's.
    pub(super) upstream_key: Option<String>,
    /// Where the work will go, unless that is chosen among endpoints.
    pub(super) node: Option<String>,
    pub(super) path: Option<String>,
    pub(super) run_id: Option<String>,
    /// Work whose outcome is unknown may run again at another node. Otherwise `claim.rerun` holds
    /// only where it was sent.
    pub(super) may_move: bool,
    /// The lease of the keyed work that makes this claim.
    pub(super) outer: Option<Lease>,
}

#[expect(
    clippy::large_enum_variant,
    reason = "it is returned once, and never stored"
)]
pub(super) enum Acquired {
    Key(Owner),
    Result(Vec<u8>, Vec<Grant>),
}

impl ClaimRequest {
    pub(super) async fn acquire(&mut self) -> Result<Acquired, Refusal> {
        let mut terms = Terms::new(&self.fields);
        terms.upstream_key = self.upstream_key.take();
        terms.sent_to.clone_from(&self.node);
        terms.path = self.path.take();
        terms.run_id.clone_from(&self.run_id);
        let mut has_asked_hook = false;
        // At most three claims: the first, one after the hook's verdict, and one that takes over.
        loop {
            self.claim.terms = Some(terms.to_stored());
            let asked = Moment::now();
            let found = ask(self.plan.store.claim(&self.claim)).await;
            let (record, result) = match found.map_err(Refusal::StoreDown)? {
                Claimed::Yours => return Ok(Acquired::Key(self.owner(terms, asked))),
                Claimed::Taken(record, result) => (record, result),
            };
            let first = self.admit(&record)?;
            match (record.state, result) {
                (State::Done, Some(_)) if first.is_some() && self.hides_its_caller() => {
                    return Err(Refusal::UnseenCaller);
                }
                // An operator or the hook gave this result, which no owner would have kept.
                (State::Done, _) if first.as_ref().is_some_and(Terms::has_too_many_grants) => {
                    return Err(Refusal::Gone(State::TooLarge));
                }
                (State::Done, Some(result)) => {
                    let grants = first.map(|first| first.grants).unwrap_or_default();
                    return Ok(Acquired::Result(result, grants));
                }
                (State::Running, _) => return Err(Refusal::InFlight),
                // Another repeat took the key over first.
                (State::Unknown, _) if self.claim.replaces.is_some() => {
                    return Err(Refusal::InFlight);
                }
                (State::Unknown, _) if self.may_rerun(first.as_ref()) => {
                    self.claim.replaces = Some(record.token);
                    match first {
                        Some(first) => terms = first,
                        // A record with no terms was sent under the caller's own key.
                        None => terms.upstream_key = None,
                    }
                    (terms.run_id, terms.cause) = (self.run_id.clone(), None);
                }
                (State::Unknown, _) if !has_asked_hook && self.reconcile(&record).await? => {
                    has_asked_hook = true;
                }
                (State::Unknown, _) => return Err(Refusal::Unknown),
                (state, _) => return Err(Refusal::Gone(state)),
            }
        }
    }

    /// Refuses unless this is the same request from the same caller. Gives the record's terms, which
    /// releases up to 0.2.0 did not write.
    fn admit(&self, record: &Record) -> Result<Option<Terms>, Refusal> {
        if record.fingerprint != self.claim.fingerprint {
            return Err(Refusal::Reused);
        }
        let terms = record.terms.as_deref().map(Terms::parse).transpose()?;
        if let Some(terms) = &terms {
            let compared = Comparison {
                credentials: self.compares_credentials,
                ignored: &self.plan.settings.ignore_headers,
            };
            terms.admit(&self.fields, compared)?;
        }
        Ok(terms)
    }

    fn hides_its_caller(&self) -> bool {
        self.compares_credentials && self.fields.iter().any(Field::is_unseen)
    }

    fn may_rerun(&self, first: Option<&Terms>) -> bool {
        let went_here = first.is_some_and(|first| first.sent_to == self.node);
        self.claim.rerun && (self.may_move || went_here)
    }

    /// Asks the program's hook what became of unknown work. True if it knew.
    async fn reconcile(&self, record: &Record) -> Result<bool, Refusal> {
        let verdict = timeout(ANSWER_LIMIT, self.plan.tasks.reconcile(record)).await;
        let verdict = match verdict {
            Ok(Ending::Unknown) | Err(_) => return Ok(false),
            Ok(verdict) => self.claim.fit(verdict),
        };
        // Whether this verdict or another's won, the record now says what holds.
        let resolved = ask(self.plan.store.resolve(record, verdict)).await;
        resolved.map(|_| true).map_err(Refusal::StoreDown)
    }

    fn owner(&self, terms: Terms, asked: Moment) -> Owner {
        let Self { plan, claim, .. } = self;
        plan.tasks.sweep_if_due(&plan.store, claim.ttl);
        Owner {
            plan: plan.clone(),
            claim: Arc::new(Claim {
                terms: None,
                ..claim.clone()
            }),
            lease: Lease::new(claim.lease, asked, self.outer.clone()),
            terms: Mutex::new(terms),
            amending: Default::default(),
            may_move: self.may_move,
        }
    }

    /// Ends a claim that may have been stored although the store's answer never came.
    pub(super) async fn withdraw(&self) {
        let ending = self.claim.fit(Ending::Released);
        let _ = ask(self.plan.store.settle(&self.claim, ending)).await;
    }
}
