//! Consent, and the ledger.

use tower_ballast::governance::{Consents, Entry, Ledger};
use tower_ballast_store::ConsentStore;

use super::{Runner, session::Session};
use crate::{
    error::{Error, Result, chain},
    job::Spec,
};

impl Runner {
    /// Makes a ledger entry durable before what it records is done, so a crash may repeat one.
    pub(super) async fn audit(&self, entry: Entry) -> Result<()> {
        let appended = self.ledger.append(entry).await;
        appended
            .map_err(|error| Error::unavailable(chain(&*error)).about("cannot write to the ledger"))
    }

    /// As of now, whatever held when the job first ran. The error is recorded, so it names no subject.
    pub(super) async fn check_consent(&self, job: &Spec) -> Result<()> {
        let Some(consent) = &job.consent else {
            return Ok(());
        };
        let purpose = consent.purpose.as_deref().unwrap_or(&job.name);
        let consents = ConsentStore::new(&self.database);
        for (number, subject) in (1..).zip(&consent.subjects) {
            let in_force = consents.in_force(subject, purpose).await;
            if !in_force
                .map_err(|error| Error::unavailable(chain(&*error)).about("cannot check consent"))?
            {
                return Err(Error::refused(format_args!(
                    "subject {number} of `consent.subjects` has no consent to `{purpose}` in force today; \
                     `ballast consent grant` records one"
                )));
            }
        }
        Ok(())
    }
}

/// `about` is a digest or a few words.
pub(super) fn entry(event: &str, job: &str, run_id: &str, about: &str) -> Entry {
    let mut entry = Entry::new(event);
    entry.service = Some(job.into());
    entry.run_id = Some(run_id.into());
    entry.payload = about.parse().ok();
    entry.detail = (entry.payload.is_none() && !about.is_empty()).then(|| about.into());
    entry
}

impl Session<'_> {
    pub(super) async fn audit(&self, event: &str, about: &str, actor: Option<&str>) -> Result<()> {
        let mut entry = entry(event, &self.plan.job.name, &self.id, about);
        entry.actor = actor.map(Into::into);
        self.runner.audit(entry).await
    }

    /// Records a `retry` or a `denied` attempt as the layers do, with the step as the operation.
    pub(super) async fn audit_attempt(
        &self,
        event: &str,
        step: &str,
        number: u32,
        code: &str,
    ) -> Result<()> {
        let mut entry = entry(event, &self.plan.job.name, &self.id, "");
        entry.operation = Some(step.into());
        entry.attempt = Some(number);
        entry.code = Some(code.into());
        self.runner.audit(entry).await
    }
}
