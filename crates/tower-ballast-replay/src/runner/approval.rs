//! What only a person may decide: approvals, and the outcome of an irreversible step.

use super::{Runner, session::Session};
use crate::{
    Report,
    error::{Error, Result},
    record::{Event, Finish, Request, Signature, State},
};

const MAX_TEXT_CHARS: usize = 2000;
const MIN_DIGEST_CHARS: usize = 12;

/// What turned out to have happened in an irreversible step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resolution {
    /// It happened. The step counts as finished, with the outputs in its last attempt's folder.
    Applied,
    /// It did not happen, so the step may run again.
    NotApplied,
}

pub(super) fn check_text(what: &str, text: &str) -> Result<()> {
    if text.trim().is_empty() || text.chars().count() > MAX_TEXT_CHARS {
        return Err(Error::usage(format_args!(
            "give {what}, of at most {MAX_TEXT_CHARS} characters"
        )));
    }
    Ok(())
}

fn signature(name: &str, reason: &str) -> Result<Signature> {
    check_text("a name", name)?;
    check_text("a reason", reason)?;
    Ok(Signature {
        name: name.into(),
        reason: reason.into(),
    })
}

impl Runner {
    /// Approves what `run` waits for, once. It takes effect when the replay or rollback is called again.
    ///
    /// `digest`, or its first 12 digits, says what was reviewed. Without it, the latest request is approved.
    /// The name is recorded, not authenticated: whoever can write to the store can approve.
    pub async fn approve(
        &self,
        run: &str,
        by: &str,
        reason: &str,
        digest: Option<&str>,
    ) -> Result<Report> {
        let by = signature(by, reason)?;
        let id = self.load(run).await?.id;
        let session = Session::open(self, &id).await?;
        let work = async {
            let digest = session.request_to_approve(digest)?;
            session.audit("approve", &digest, Some(&by.name)).await?;
            session.note([Event::Approved { digest, by }]).await
        };
        session.finish(Box::pin(work)).await
    }

    /// Says what happened in the irreversible step at which `run` stopped. Resume the run afterwards.
    ///
    /// `step` must be given if several are unknown.
    pub async fn resolve(
        &self,
        run: &str,
        step: Option<&str>,
        resolution: Resolution,
        by: &str,
        reason: &str,
    ) -> Result<Report> {
        let by = signature(by, reason)?;
        let id = self.load(run).await?.id;
        let session = Session::open(self, &id).await?;
        session
            .finish(Box::pin(session.resolve(
                step,
                resolution == Resolution::Applied,
                by,
            )))
            .await
    }
}

impl Session<'_> {
    /// Moves to `next` by spending an approval of exactly this request, or else asks for one.
    pub(super) fn with_approval(&self, request: Request, next: State) -> Vec<Event> {
        let record = self.record();
        match record
            .approvals
            .iter()
            .find(|approval| approval.request.digest == request.digest && !approval.spent)
        {
            None => vec![Event::ApprovalRequested(request)],
            Some(approval) if approval.by.is_none() => Vec::new(),
            Some(_) => vec![
                Event::ApprovalSpent {
                    digest: request.digest,
                },
                Event::Moved(next),
            ],
        }
    }

    fn request_to_approve(&self, digest: Option<&str>) -> Result<String> {
        let record = self.record();
        let digest = digest.map(|digest| digest.trim().to_ascii_lowercase());
        let reviewed = |request: &&Request| {
            digest.as_ref().is_none_or(|digest| {
                digest.len() >= MIN_DIGEST_CHARS && request.digest.starts_with(digest)
            })
        };
        match record.open_requests().rfind(reviewed) {
            Some(request) => Ok(request.digest.clone()),
            None if digest.is_some() => Err(Error::refused(
                "no open request has that digest; `ballast story` lists them",
            )),
            None => Err(Error::refused(
                "nothing awaits approval; a replay or rollback asks first, and exits with 3 or 4. \
                 To approve a replay, give its own id, not the original's",
            )),
        }
    }

    async fn resolve(&self, step: Option<&str>, applied: bool, by: Signature) -> Result<()> {
        let steps = self.plan.job.order.iter().map(String::as_str);
        let unknown: Vec<_> = steps
            .filter(|name| self.record().is_unknown(name))
            .collect();
        let name = match (step, unknown.as_slice()) {
            (_, []) => {
                return Err(Error::refused(
                    "no step's outcome is unknown; if the runner was lost, resume the run first",
                ));
            }
            (None, [only]) => *only,
            (Some(step), _) if unknown.contains(&step) => step,
            _ => {
                return Err(Error::usage(format_args!(
                    "name one of the unknown steps: {}",
                    unknown.join(", ")
                )));
            }
        };
        let author = by.name.clone();
        let mut events = vec![Event::Resolved {
            step: name.into(),
            applied,
            by,
        }];
        let _held = self.runner.hold_snapshots().await?;
        if applied {
            let (outputs, _) = self
                .collect(&self.last_attempt(name))
                .await
                .map_err(|error| error.about("first put the step's outputs in place"))?;
            events.push(Event::StepFinished {
                step: name.into(),
                outputs,
                how: Finish::Resolved,
                made_by: None,
            });
        }
        if unknown.len() == 1 && self.state() == State::Unknown {
            events.push(Event::Moved(State::Execute));
        }
        self.audit(
            if applied {
                "resolve-applied"
            } else {
                "resolve-not-applied"
            },
            name,
            Some(&author),
        )
        .await?;
        self.note(events).await
    }
}
