//! Showing what a step wrote, and never its secrets.
//!
//! A log is masked on disk when its attempt ends, since whoever reads it later may not know the
//! secrets. Until then it is shown only by a runner that does know them.

use std::{
    fmt,
    io::{self, Write},
    path::{Path, PathBuf},
};

use serde::{Serialize, ser::SerializeStruct};

use super::{Runner, session::Session};
use crate::{
    Attempt,
    blobs::blocking,
    error::{At, Error, Result},
    exec::{Log, STDERR, STDOUT},
    record::Record,
    secrets::Mask,
    text::printable,
};

/// A file beside logs that have been masked.
const MASKED: &str = "masked";
/// How much of the end of each log the JSON has.
const MAX_JSON_BYTES: usize = 1 << 20;

/// The logs of one attempt, with secrets masked. `Serialize` gives the last MiB of each.
#[derive(Clone)]
pub struct Logs {
    run_id: String,
    step: String,
    attempt: u32,
    folder: PathBuf,
    mask: Mask,
}

impl Logs {
    /// Writes the standard output and then the standard error, each under a heading, with control
    /// characters escaped. It blocks.
    pub fn write_to(&self, mut out: impl Write) -> io::Result<()> {
        let (run, step, number) = (&self.run_id, &self.step, self.attempt);
        for (file, stream) in [(STDOUT, "output"), (STDERR, "error")] {
            writeln!(
                out,
                "==> {step}, attempt {number} in run {run}: standard {stream} <=="
            )?;
            let mut is_whole = true;
            self.log(file).each(|lines| {
                is_whole = lines.ends_with(b"\n");
                out.write_all(printable(&String::from_utf8_lossy(lines)).as_bytes())
            })?;
            if !is_whole {
                writeln!(out)?;
            }
        }
        Ok(())
    }

    fn log(&self, file: &str) -> Log<'_> {
        Log::new(self.folder.join(file), &self.mask)
    }
}

impl Serialize for Logs {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut logs = serializer.serialize_struct("Logs", 6)?;
        logs.serialize_field("run_id", &self.run_id)?;
        logs.serialize_field("step", &self.step)?;
        logs.serialize_field("attempt", &self.attempt)?;
        logs.serialize_field("folder", &self.folder)?;
        logs.serialize_field("stdout", &self.log(STDOUT).last(MAX_JSON_BYTES))?;
        logs.serialize_field("stderr", &self.log(STDERR).last(MAX_JSON_BYTES))?;
        logs.end()
    }
}

impl fmt::Debug for Logs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Logs")
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}

impl Runner {
    /// The logs of a step's last attempt, or of the one with this number. For a step that was reused,
    /// they are those of the run that made its outputs.
    pub async fn logs(&self, run: &str, step: &str, attempt: Option<u32>) -> Result<Logs> {
        let mut record = self.load(run).await?;
        record.plan.job.require_step(step)?;
        if let (0, Some(maker)) = (
            record.step(step).attempts,
            record.step(step).made_by.clone(),
        ) {
            let reused = format!("step `{step}` reused the output of run {maker}");
            record = self
                .read(&maker)
                .await
                .map_err(|error| error.about(&reused))?;
            (record.plan.job.require_step(step)).map_err(|error| error.about(&reused))?;
        }
        record.require_files()?;
        let (id, attempts) = (&record.id, record.step(step).attempts);
        let attempt = match attempt.unwrap_or(attempts) {
            _ if attempts == 0 => {
                return Err(Error::refused(format_args!(
                    "step `{step}` has not started in run {id}"
                )));
            }
            number if (1..=attempts).contains(&number) => number,
            _ => {
                return Err(Error::usage(format_args!(
                    "step `{step}` has attempts 1 to {attempts}"
                )));
            }
        };
        let folder = self.step_folder(id, step).join(attempt.to_string());
        // A jobs folder that is another's, or the wrong one, must not pass for a step that said nothing.
        let steps = self.run_folder(id).join("steps");
        steps.read_dir().at(&steps)?;
        Ok(Logs {
            mask: self.mask_for(&record, &folder)?,
            run_id: record.id.clone(),
            step: step.into(),
            attempt,
            folder,
        })
    }

    /// The end of a log, or else why it is not shown.
    pub(crate) fn log_tail(&self, record: &Record, log: &Path) -> String {
        match self.mask_for(record, log.parent().unwrap_or(log)) {
            Ok(mask) => Log::new(log.into(), &mask).tail(),
            Err(_) if log.metadata().map_or(0, |found| found.len()) == 0 => String::new(),
            Err(why) => format!("({why})"),
        }
    }

    fn mask_for(&self, record: &Record, logs: &Path) -> Result<Mask> {
        let job = &record.plan.job;
        match job.unset_secret(&self.env) {
            Some(name) if !logs.join(MASKED).exists() => Err(Error::refused(format_args!(
                "the log is not masked yet; set {name}, so that its value can be hidden"
            ))),
            _ => Ok(job.mask(&self.env)),
        }
    }
}

impl Session<'_> {
    pub(super) async fn scrub_logs(&self, attempt: &Attempt) {
        let (job, marker) = (&self.plan.job, attempt.logs.join(MASKED));
        let knows_all = job.unset_secret(&self.runner.env).is_none();
        let logs = [attempt.stdout(), attempt.stderr()];
        let has_gap = |log: &PathBuf| Log::new(log.clone(), &self.mask).gap().is_some();
        let is_needed = !job.secrets.is_empty() || logs.iter().any(has_gap);
        if !is_needed || !knows_all || marker.exists() || !attempt.logs.exists() {
            return;
        }
        let mask = self.mask.clone();
        let scrubbed = blocking(move || {
            for path in &logs {
                Log::new(path.clone(), &mask).scrub().at(path)?;
            }
            std::fs::write(&marker, "").at(&marker)
        });
        if let Err(error) = scrubbed.await {
            tracing::warn!(%error, step = attempt.step(), "cannot mask the step's logs");
        }
    }
}
