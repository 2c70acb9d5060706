//! Consent, and the ledger.

use tower_ballast::governance::{Consents, Entry, Ledger};
use tower_ballast_store::ConsentStore;

use super::{Runner, session::Session};
use crate::{
    error::{Error, Result, chain},
    job::Spec,
};

impl Runner {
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

impl Session<'_> {
    /// Makes a ledger entry durable before what it records is done, so a crash may repeat one.
    /// `about` is a digest or a few words.
    pub(super) async fn audit(&self, event: &str, about: &str, actor: Option<&str>) -> Result<()> {
        let mut entry = Entry::new(event);
        entry.service = Some(self.plan.job.name.clone());
        entry.run_id = Some(self.id.clone());
        entry.payload = about.parse().ok();
        entry.detail = (entry.payload.is_none() && !about.is_empty()).then(|| about.into());
        entry.actor = actor.map(Into::into);
        self.runner
            .ledger
            .append(entry)
            .await
            .map_err(|error| Error::unavailable(chain(&*error)).about("cannot write to the ledger"))
    }
}
