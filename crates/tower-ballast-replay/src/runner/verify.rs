//! VERIFY: comparing a replay's outputs with the original's.

use std::collections::BTreeSet;

use super::session::Session;
use crate::{
    Exit,
    blobs::{Blob, blocking, digest_of},
    diff,
    error::{Error, Result},
    exec::{Log, limit_logs},
    files::join,
    job::Compare,
    record::{
        Category, Cause, Difference, Event, Finish, Permission, Record, Request, State, Verdict,
    },
};

/// How the name of a comparison's folder starts.
const COMPARISON: &str = "compare-";
/// Beyond this many in a step, differing files are listed without their diffs.
const MAX_DIFFS: usize = 20;

impl Session<'_> {
    pub(super) async fn verify(&self, original: &Record) -> Result<Vec<Event>> {
        let mut verdict = Verdict::default();
        for name in &self.plan.job.order {
            if matches!(self.record().step(name).finished, Some((_, Finish::Reused))) {
                continue;
            }
            match self.compare(name, original).await? {
                None => verdict.not_compared.push(name.clone()),
                Some(differences) if differences.is_empty() => verdict.matched += 1,
                Some(differences) => verdict.differences.extend(differences),
            }
        }
        let ending = match verdict.differences.first() {
            None => self.complete().await?,
            Some(first) => {
                self.runner.withdraw_from_reuse(original).await?;
                self.export_outputs().await?;
                let request = Request {
                    kind: Permission::Exception,
                    digest: digest_of(&(&self.id, &verdict.differences)),
                    summary: format!(
                        "accept these differences as an exception (files: {})",
                        verdict.differences.len()
                    ),
                };
                let cause = Cause::new(
                    Category::Diverged,
                    Some(&first.step),
                    format_args!("{} differs from the original's", first.file),
                );
                [self.fail(cause), vec![Event::ApprovalRequested(request)]].concat()
            }
        };
        Ok([vec![Event::Verified(verdict)], ending].concat())
    }

    /// Completes a diverged replay whose differences were approved. Nothing runs again.
    pub(super) async fn use_exception(&self) -> Result<Vec<Event>> {
        let Some(request) = self
            .record()
            .approval(Permission::Exception)
            .map(|approval| approval.request.clone())
        else {
            return Ok(Vec::new());
        };
        self.runner.check_consent(&self.plan.job).await?;
        let published = Box::pin(self.publish()).await?;
        self.audit("replay-complete", &request.digest, None).await?;
        Ok([published, self.with_approval(request, State::Complete)].concat())
    }

    /// The files of a step that differ, or `None` unless both runs finished it.
    pub(super) async fn compare(
        &self,
        step: &str,
        original: &Record,
    ) -> Result<Option<Vec<Difference>>> {
        let replayed = self.record().outputs(step).cloned();
        let (Some(old), Some(new)) = (original.outputs(step), &replayed) else {
            return Ok(None);
        };
        let mut differences = Vec::new();
        for file in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
            let (old, new) = (old.get(file), new.get(file));
            let diff = match (old, new) {
                (Some(old), Some(new)) if old.sha256 == new.sha256 => None,
                (Some(old), Some(new)) => self.compare_file(step, file, [old, new]).await?,
                (Some(_), None) => Some("only in the original".into()),
                (None, _) => Some("only in the replay".into()),
            };
            let sha256 = |blob: Option<&Blob>| blob.map(|blob| blob.sha256.clone());
            let shown = differences.len() < MAX_DIFFS;
            differences.extend(diff.map(|diff| Difference {
                step: step.into(),
                file: file.clone(),
                original_sha256: sha256(old),
                replay_sha256: sha256(new),
                diff: if shown { diff } else { "differs".into() },
            }));
        }
        Ok(Some(differences))
    }

    async fn compare_file(
        &self,
        step: &str,
        file: &str,
        [old, new]: [&Blob; 2],
    ) -> Result<Option<String>> {
        let (blobs, old, new) = (self.runner.blobs.clone(), old.clone(), new.clone());
        // A difference is stored in the journal, and may quote an output or what a command said.
        let mask = self.mask.clone();
        match self.plan.job.steps[step].compare.clone() {
            Compare::Bytes => {
                blocking(move || diff::bytes(&blobs, &old, &new, &mask).map(Some)).await
            }
            Compare::Json { ignore } => {
                blocking(move || diff::json(&blobs, &old, &new, &ignore, &mask)).await
            }
            Compare::Command(command) => {
                self.compare_by_command(step, file, [old, new], command)
                    .await
            }
        }
    }

    /// Ends and removes the comparisons that a stopped runner left. They are made anew.
    pub(super) async fn clear_comparisons(&self, step: &str) -> Result<()> {
        let entries = std::fs::read_dir(self.runner.step_folder(&self.id, step));
        let names = entries.into_iter().flatten().flatten();
        let names = names.filter_map(|entry| entry.file_name().into_string().ok());
        for name in names.filter(|name| name.starts_with(COMPARISON)) {
            let attempt = self.named_attempt(step, &name);
            self.cancel(&attempt).await?;
            let _ = tokio::fs::remove_dir_all(&attempt.logs).await;
        }
        Ok(())
    }

    /// Only exit 0 means "the same": a command that fails or hangs lets no difference through.
    async fn compare_by_command(
        &self,
        step: &str,
        file: &str,
        blobs: [Blob; 2],
        mut command: Vec<String>,
    ) -> Result<Option<String>> {
        let _slot = self.slot().await;
        let attempt = self.named_attempt(step, &format!("{COMPARISON}{}", uuid::Uuid::new_v4()));
        let paths = ["in/.original", "in/.replay"].map(|side| join(side, file));
        let mut tree = self.plan.code_of(step);
        tree.files.extend(paths.clone().into_iter().zip(blobs));
        self.stage(&attempt, tree).await?;
        command.extend(paths);
        let ended = match limit_logs(&attempt, self.execute_command(&command, &attempt)).await {
            Exit::Code(0) => None,
            Exit::Code(code) => Some(format!("exited with {code}")),
            Exit::Signal(signal) => Some(format!("was killed by signal {signal}")),
            Exit::Lost(why) | Exit::NotStarted(why) => Some(format!("did not run: {why}")),
            // That says nothing of the outputs, so the replay is left to be resumed.
            Exit::Unavailable(why) => return Err(Error::unavailable(why).about("cannot compare")),
            Exit::TimedOut => Some(format!("timed out after {:?}", attempt.timeout())),
        };
        let said = [attempt.stdout(), attempt.stderr()]
            .map(|log| Log::new(log, &self.mask).tail())
            .join("\n");
        let _ = tokio::fs::remove_dir_all(&attempt.logs).await;
        Ok(ended.map(|ended| {
            format!("`{}` {ended}\n{}", command[0], said.trim())
                .trim_end()
                .into()
        }))
    }
}
