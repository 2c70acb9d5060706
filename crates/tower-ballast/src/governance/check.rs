//! One pass through the layer: its check, and the entries that it leaves.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use super::rules::{Denial, GATE_FAILED, LEDGER_FAILED};
use super::{Attempt, Declaration, Digest, DigestFuture, Entry, GovernancePlan, Reliance};
use crate::context::{Context, Offer, has_expired};
use crate::event::EventKind;
use crate::outcome::{CallId, Category, Error, ErrorKind, Failure};
use crate::protocol::{Names, Protocol};
use crate::support::lock;
use crate::timeout::Timer;

/// Longer names and reasons are cut short in an entry.
const MAX_TEXT_CHARS: usize = 255;
const COME_BACK: Duration = Duration::from_secs(1);

/// Where in a stack the layer stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Position {
    /// Above idempotency and retry: sees the whole call.
    Admission,
    /// Below retry: sees one attempt.
    Attempt,
    /// The same, for a stack's first attempt where nothing has waited since the admission.
    AttemptOnAdmission,
}

/// What admission and the attempts of one call share. It travels in the [`Context`].
struct CallAudit {
    call: CallId,
    plan: Arc<GovernancePlan>,
    /// What its entries are joined by.
    id: u64,
    /// As declared at admission. An attempt cannot vouch for itself with a new digest.
    masked: Option<Digest>,
    validated: Option<Digest>,
    sent: Mutex<Sent>,
}

#[derive(Clone, Default)]
struct Sent {
    attempts: u32,
    last_code: Option<String>,
}

#[derive(Clone)]
pub(super) struct Check {
    plan: Arc<GovernancePlan>,
    position: Position,
    call: CallId,
    deadline: Option<Instant>,
    pub(super) attempt: Attempt,
    /// `None` for an attempt that met no admission layer.
    audit: Option<Arc<CallAudit>>,
    /// Set within keyed work.
    reliance: Option<Arc<Reliance>>,
}

impl Check {
    /// At admission, this starts the call's audit in `context`.
    pub(super) fn open(
        plan: Arc<GovernancePlan>,
        position: Position,
        offer: Offer,
        names: Names<'_>,
        declared: Declaration,
        context: &mut Context,
    ) -> Self {
        let Declaration {
            purpose,
            dataset,
            masked,
            validated,
            erasure,
            may_be_redirected,
        } = declared;
        let (audit, number) = match position {
            Position::Admission => {
                let audit = Arc::new(CallAudit {
                    call: offer.call,
                    plan: plan.clone(),
                    id: rand::random(),
                    masked,
                    validated,
                    // Below a retry layer, each attempt is admitted afresh.
                    sent: Mutex::new(Sent {
                        attempts: offer.attempt.saturating_sub(1),
                        last_code: None,
                    }),
                });
                context.set_audit(audit.clone());
                (Some(audit), 0)
            }
            Position::Attempt | Position::AttemptOnAdmission => match context
                .audit::<CallAudit>()
                .filter(|audit| audit.call == offer.call)
            {
                Some(audit) => {
                    let number = lock(&audit.sent).attempts.saturating_add(1);
                    (Some(audit), number)
                }
                None => (None, offer.attempt),
            },
        };
        let service = plan.events.service();
        let attempt = Attempt {
            number,
            service: service.to_owned(),
            operation: names.operation.to_owned(),
            destination: if names.node.is_empty() {
                service
            } else {
                names.node
            }
            .to_owned(),
            may_be_redirected,
            run_id: context.run_id().map(str::to_owned),
            subject: context
                .subject()
                .filter(|name| !name.trim().is_empty())
                .map(str::to_owned),
            purpose: purpose.unwrap_or_else(|| plan.default_purpose().to_owned()),
            dataset: dataset.or_else(|| plan.settings.dataset.clone()),
            masked: audit.as_ref().map_or(masked, |audit| audit.masked),
            validated: audit.as_ref().map_or(validated, |audit| audit.validated),
            erasure: erasure || plan.settings.erasure,
        };
        Self {
            plan,
            position,
            call: offer.call,
            deadline: context.deadline(),
            attempt,
            audit,
            reliance: context.reliance(),
        }
    }

    /// The admission of a call that will send nothing, such as a repeat that is to get a stored result.
    pub(super) fn of_unsent(
        plan: Arc<GovernancePlan>,
        call: CallId,
        names: Names<'_>,
        declared: Declaration,
    ) -> Self {
        let (mut offer, position) = (Offer::new(), Position::Admission);
        offer.call = call;
        let mut context = Context::current();
        Self::open(plan, position, offer, names, declared, &mut context)
    }

    /// The same, with what `request` says about itself.
    pub(super) fn of_unsent_request<Req, Res>(
        plan: Arc<GovernancePlan>,
        call: CallId,
        protocol: &impl Protocol<Req, Res>,
        request: &Req,
    ) -> Self {
        let declared = protocol.declaration(request).cloned().unwrap_or_default();
        Self::of_unsent(plan, call, protocol.names(request), declared)
    }

    /// Whether a layer further out has admitted `call` under these rules.
    pub(super) fn has_admitted(plan: &GovernancePlan, call: CallId) -> bool {
        let audit = Context::current().audit::<CallAudit>();
        audit.is_some_and(|audit| audit.call == call && audit.plan.has_rules_of(plan))
    }

    pub(super) fn is_of(&self, call: CallId) -> bool {
        self.call == call
    }

    pub(super) fn is_of_an_attempt(&self) -> bool {
        self.position != Position::Admission
    }

    /// The same check, for an attempt that a layer further in is about to make.
    pub(super) fn again(&self, offer: Offer, deadline: Option<Instant>) -> Self {
        let mut check = self.clone();
        (check.call, check.deadline) = (offer.call, deadline);
        check.attempt.number = check.attempt.number.max(offer.attempt);
        check
    }

    pub(super) fn send_to(&mut self, node: &str) {
        if !node.is_empty() {
            node.clone_into(&mut self.attempt.destination);
        }
    }

    pub(super) fn needs_digest(&self) -> bool {
        self.is_of_an_attempt() && self.plan.needs_digest()
    }

    /// Gives `Ok` once the request may be sent, and its entry is durable.
    pub(super) async fn run(self: Arc<Self>, digest: Option<DigestFuture>) -> Result<(), Error> {
        // Pinned here, or each function that it is handed to would keep a copy.
        let decision = pin!(self.decide(self.needs_digest().then_some(digest), true));
        self.conclude(decision).await
    }

    /// The same for work that has passed once. Only a retry gets another entry.
    pub(super) async fn run_again(
        self: Arc<Self>,
        digest: Option<DigestFuture>,
        is_retry: bool,
    ) -> Result<(), Error> {
        self.conclude(pin!(self.decide(digest.map(Some), is_retry)))
            .await?;
        if is_retry {
            self.note_sent();
        }
        Ok(())
    }

    async fn conclude(
        &self,
        decision: impl Future<Output = Result<(), Denial>>,
    ) -> Result<(), Error> {
        // A timeout above would have to assume that the request had been sent.
        match self.in_time(decision).await {
            Some(Ok(())) if !has_expired(self.deadline) => Ok(()),
            Some(Err(denial)) => Err(Box::pin(self.deny(denial)).await),
            Some(Ok(())) | None => Err(Error::expired(self.call)),
        }
    }

    /// `digest` is set where the payload is checked, and holds `None` if it cannot be read.
    async fn decide(
        &self,
        digest: Option<Option<DigestFuture>>,
        is_recorded: bool,
    ) -> Result<(), Denial> {
        let (plan, attempt) = (&self.plan, &self.attempt);
        plan.check_declared(attempt)?;
        let mut payload = None;
        if let Some(digest) = digest {
            payload = Some(plan.check_payload(attempt, digest).await?);
        }
        if payload.is_some() || !self.has_fresh_consent() {
            plan.ask_backends(attempt).await?;
        }
        if let Some(reliance) = &self.reliance {
            let noted = Box::pin(reliance.note(plan, self.call, attempt)).await;
            let reason = "what allowed the call could not be stored with the idempotency key";
            noted.map_err(Denial::for_error(GATE_FAILED, reason))?;
        }

        let entry = match attempt.number {
            _ if !is_recorded => return Ok(()),
            1 if plan.audits_all() => self.entry("attempt"),
            0 | 1 => return Ok(()),
            _ => Entry {
                code: self.sent().last_code,
                ..self.entry("retry")
            },
        };
        let written = Box::pin(append(plan, Entry { payload, ..entry })).await;
        written.map_err(Denial::for_error(
            LEDGER_FAILED,
            "the attempt could not be recorded",
        ))
    }

    /// Whether the admission has only now looked up all that these rules ask about.
    fn has_fresh_consent(&self) -> bool {
        let has_same_rules = |audit: &Arc<CallAudit>| Arc::ptr_eq(&audit.plan, &self.plan);
        self.position == Position::AttemptOnAdmission
            && self.plan.gates.is_empty()
            && self.audit.as_ref().is_some_and(has_same_rules)
    }

    async fn deny(&self, denial: Denial) -> Error {
        let Denial {
            code,
            reason,
            cause,
        } = denial;
        self.plan.events.emit(EventKind::Denied { code });
        let entry = Entry {
            code: Some(code.to_owned()),
            detail: text(&reason),
            ..self.entry("denied")
        };
        let write = self.record(entry);
        if let Some(write) = write.filter(|_| code != LEDGER_FAILED) {
            self.in_time(write).await;
        }
        let mut error = Error::refusal(
            ErrorKind::Denied,
            self.call,
            code,
            format!("denied: {reason}"),
        );
        // No rule has said no, so the caller must not take this for the last word.
        if matches!(code, GATE_FAILED | LEDGER_FAILED) {
            error = error.with_retry_after(COME_BACK);
        }
        cause.into_iter().fold(error, Error::with_source)
    }

    pub(super) fn note_sent(&self) {
        if let Some(audit) = self.audit.as_ref().filter(|_| self.is_of_an_attempt()) {
            lock(&audit.sent).attempts = self.attempt.number;
        }
    }

    /// Takes the result into account. At admission, this may start writing the call's last entry.
    pub(super) fn close(
        &self,
        failure: Option<&Failure>,
        error: Option<&Error>,
    ) -> Option<JoinHandle<()>> {
        let code = failure.and_then(|failure| text(failure.code()));
        if self.is_of_an_attempt() {
            lock(&self.audit.as_ref()?.sent).last_code = code;
            return None;
        }
        // What another layer refused passed this one, but was not sent.
        let attempts = error.map_or_else(|| self.sent().attempts, Error::attempts);
        let event = match failure {
            _ if error.is_some_and(|error| error.kind() == ErrorKind::Denied) => return None,
            _ if error.is_none() && attempts == 0 => {
                self.plan.audits_all().then_some("replayed")?
            }
            None => self.plan.audits_all().then_some("succeeded")?,
            Some(failure) => {
                // A backend's plain "no" to a first attempt is an answer, and nothing was given up.
                let answered = !failure.is_transient() && failure.category() == Category::Client;
                let gave_up = self.sent().attempts > 1 || (attempts > 0 && !answered);
                (gave_up || self.plan.audits_all()).then_some("gave-up")?
            }
        };
        let detail = error
            .and_then(Error::stop)
            .and_then(|stop| text(stop.as_str()));
        let attempt = Some(attempts).filter(|attempts| *attempts > 0);
        self.record(Entry {
            code,
            detail,
            attempt,
            ..self.entry(event)
        })
    }

    /// Ends a call that was dropped after it had been admitted.
    pub(super) fn abandon(&self) {
        let Sent {
            attempts,
            last_code,
        } = self.sent();
        let expired = has_expired(self.deadline);
        if self.position == Position::Admission
            && attempts > 0
            && (expired || attempts > 1 || self.plan.audits_all())
        {
            let detail = text(if expired { "deadline" } else { "cancelled" });
            self.record(Entry {
                code: last_code,
                detail,
                attempt: Some(attempts),
                ..self.entry("gave-up")
            });
        }
    }

    /// Waits for `future`, but not beyond the call's deadline.
    pub(super) async fn in_time<F: Future>(&self, future: F) -> Option<F::Output> {
        match self.deadline {
            Some(deadline) => Timer::limit(deadline, future).await,
            None => Some(future.await),
        }
    }

    /// Records what has already been decided, in a task that outlives the caller's wait.
    fn record(&self, entry: Entry) -> Option<JoinHandle<()>> {
        self.plan.ledger.as_ref()?;
        let plan = self.plan.clone();
        let write = async move {
            let event = entry.event.clone();
            if let Err(error) = append(&plan, entry).await
                && plan.events.may_log("ledger")
            {
                let service = plan.events.service();
                tracing::error!(service, event, %error, "a ledger entry may be missing");
            }
        };
        // The run id lets a tally count the entry for its run.
        let context = self
            .attempt
            .run_id
            .as_deref()
            .into_iter()
            .fold(Context::default(), Context::with_run_id);
        Some(Handle::try_current().ok()?.spawn(context.scope(write)))
    }

    fn sent(&self) -> Sent {
        self.audit
            .as_ref()
            .map(|audit| lock(&audit.sent).clone())
            .unwrap_or_default()
    }

    fn entry(&self, event: &str) -> Entry {
        let attempt = &self.attempt;
        Entry {
            call: self
                .audit
                .as_ref()
                .map(|audit| format!("{:016x}", audit.id)),
            service: text(&attempt.service),
            operation: text(&attempt.operation),
            destination: text(&attempt.destination),
            run_id: attempt.run_id.as_deref().and_then(text),
            subject: attempt.subject.as_ref().map(Digest::of),
            purpose: text(&attempt.purpose),
            dataset: attempt.dataset.as_deref().and_then(text),
            attempt: Some(attempt.number).filter(|number| *number > 0),
            detail: attempt.erasure.then(|| "erasure".to_owned()),
            ..Entry::new(event)
        }
    }
}

impl Denial {
    /// Denies `call` whatever its rules would say, and records that as they would.
    pub(crate) fn of_call<P: Protocol<Req, Res>, Req, Res>(
        self,
        plan: Arc<GovernancePlan>,
        call: CallId,
        protocol: &P,
        request: &Req,
    ) -> impl Future<Output = Error> + use<P, Req, Res> {
        let check = Check::of_unsent_request(plan, call, protocol, request);
        async move { check.deny(self).await }
    }
}

async fn append(plan: &GovernancePlan, entry: Entry) -> Result<(), crate::BoxError> {
    if let Some(ledger) = &plan.ledger {
        plan.guard(async { ledger.append(entry).await }).await?;
        plan.events.emit(EventKind::Recorded {
            ledger: ledger.location(),
        });
    }
    Ok(())
}

fn text(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.chars().take(MAX_TEXT_CHARS).collect())
}
