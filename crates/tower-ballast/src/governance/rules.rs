//! Decides whether an attempt may be sent.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;

use super::{Attempt, Digest, DigestFuture, GovernancePlan, Verdict};
use crate::outcome::BoxError;
use crate::policy::Requirement::{Masked, Validated};
use crate::timeout::Timer;

pub(super) const GATE_FAILED: &str = "GateFailed";
pub(super) const LEDGER_FAILED: &str = "LedgerFailed";

/// Stands for wherever a redirect leads. No list of destinations can hold it.
pub(super) const ANYWHERE: &str = "*";
pub(super) const REDIRECTS: &str = "the client may follow a redirect; move a layer that follows them above \
    the stack, wrap a boxed client that follows none in `http::plain`, or build a reqwest client with `redirect::Policy::none()` and send with \
    `Ballast::new(..).without_redirects()`";

/// Why an attempt may not be sent.
pub(crate) struct Denial {
    pub(super) code: &'static str,
    pub(super) reason: String,
    /// A backend's own error. It stays out of the ledger, because it may hold anything.
    pub(super) cause: Option<BoxError>,
}

impl Denial {
    pub(crate) fn new(code: &'static str, reason: impl Into<String>) -> Self {
        Self {
            code,
            reason: reason.into(),
            cause: None,
        }
    }

    /// Makes a denial of a backend's error.
    pub(super) fn for_error(
        code: &'static str,
        reason: &'static str,
    ) -> impl FnOnce(BoxError) -> Self {
        move |cause| Self {
            cause: Some(cause),
            ..Self::new(code, reason)
        }
    }
}

impl GovernancePlan {
    pub(super) fn needs_digest(&self) -> bool {
        self.requires(Masked) || self.requires(Validated)
    }

    /// The rules that need neither the payload nor a backend.
    pub(super) fn check_declared(&self, attempt: &Attempt) -> Result<(), Denial> {
        if self.consents.is_some() && attempt.subject.is_none() {
            return Err(Denial::new("SubjectMissing", "the call names no subject"));
        } else if self.requires(Masked) && attempt.masked.is_none() {
            return Err(Denial::new(
                "NotMasked",
                "the request declares no masked payload",
            ));
        } else if self.requires(Validated) && attempt.validated.is_none() {
            return Err(Denial::new(
                "NotValidated",
                "the request declares no validated artifact",
            ));
        }
        // The policy's dataset counts too, so that naming another does not lift its restriction.
        for dataset in [&attempt.dataset, &self.settings.dataset]
            .into_iter()
            .flatten()
        {
            if !self.may_go(dataset.trim(), &attempt.destination) {
                let reason = format!(
                    "the dataset {dataset:?} may not go to {:?}",
                    attempt.destination
                );
                return Err(Denial::new("DestinationNotListed", reason));
            }
            if attempt.may_be_redirected && !self.may_go(dataset.trim(), ANYWHERE) {
                let reason = format!("the dataset {dataset:?} is restricted, and {REDIRECTS}");
                return Err(Denial::new("DestinationNotListed", reason));
            }
        }
        Ok(())
    }

    fn may_go(&self, dataset: &str, destination: &str) -> bool {
        let routes = self.settings.restricted.iter();
        let mut routes = routes
            .filter(|restriction| restriction.dataset.eq_ignore_ascii_case(dataset))
            .peekable();
        routes.peek().is_none()
            || routes
                .filter_map(|restriction| restriction.destination.as_deref())
                .any(|to| to.eq_ignore_ascii_case(destination))
    }

    /// Compares the payload with what was declared, and gives its digest.
    pub(super) async fn check_payload(
        &self,
        attempt: &Attempt,
        digest: Option<DigestFuture>,
    ) -> Result<Digest, Denial> {
        let unread = Denial::for_error(
            "PayloadUnreadable",
            "the payload's digest could not be taken",
        );
        let digest = match digest {
            Some(digest) => digest.await.map_err(unread)?,
            None => return Err(unread("the protocol gives no digest".into())),
        };
        if self.requires(Masked) && attempt.masked != Some(digest) {
            Err(Denial::new(
                "NotMasked",
                format!("the payload {digest} is not the one that was masked"),
            ))
        } else if self.requires(Validated) && attempt.validated != Some(digest) {
            Err(Denial::new(
                "NotValidated",
                format!("the payload {digest} is not the one that was validated"),
            ))
        } else {
            Ok(digest)
        }
    }

    /// Asks each gate, and last of all about consent, so that that answer is the freshest.
    pub(super) async fn ask_backends(&self, attempt: &Attempt) -> Result<(), Denial> {
        for gate in &self.gates {
            let verdict = self.guard(async { gate.check(attempt).await }).await;
            if let Verdict::Deny(reason) =
                verdict.map_err(Denial::for_error(GATE_FAILED, "a gate failed"))?
            {
                return Err(Denial::new("RuleDenied", reason));
            }
        }
        match attempt.erasure {
            true => Ok(()),
            false => (self.check_consent(attempt.subject.as_deref(), &attempt.purpose)).await,
        }
    }

    /// Whether a call that is under way still has all the consent that it needs.
    #[cfg(feature = "http-core")]
    pub(crate) async fn has_consent(
        &self,
        subject: Option<&str>,
        declared: &super::Declaration,
    ) -> bool {
        let purpose = (declared.purpose.as_deref()).unwrap_or(self.default_purpose());
        declared.erasure
            || self.settings.erasure
            || self.check_consent(subject, purpose).await.is_ok()
    }

    async fn check_consent(&self, subject: Option<&str>, purpose: &str) -> Result<(), Denial> {
        let Some(consents) = &self.consents else {
            return Ok(());
        };
        let subject = subject.unwrap_or_default();
        let in_force = self
            .guard(async { consents.in_force(subject, purpose).await })
            .await;
        if in_force.map_err(Denial::for_error(
            GATE_FAILED,
            "consent could not be looked up",
        ))? {
            Ok(())
        } else {
            let reason = format!("no consent to {purpose:?} is in force");
            Err(Denial::new("NoConsent", reason))
        }
    }

    /// Makes an error of a backend's hang or panic.
    pub(super) async fn guard<T>(
        &self,
        answer: impl Future<Output = Result<T, BoxError>>,
    ) -> Result<T, BoxError> {
        let mut answer = pin!(answer);
        let caught = poll_fn(|cx| {
            catch_unwind(AssertUnwindSafe(|| answer.as_mut().poll(cx)))
                .unwrap_or_else(|_| Poll::Ready(Err("it panicked".into())))
        });
        let limit = self.settings.timeout;
        let answer = Timer::after(limit, caught).await;
        answer.unwrap_or_else(|| Err(format!("no answer within {limit:?}").into()))
    }
}
