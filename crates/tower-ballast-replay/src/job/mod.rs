//! Job files: reading them, and refusing a bad one before anything runs.

mod check;
mod fields;
mod graph;
mod location;
mod read;
mod spec;
mod steps;

use std::path::Path;

use tower_ballast::policy::{
    Problem,
    reading::{self, Problems},
};

pub(crate) use self::{
    graph::Frontier,
    location::{Source, Target, relative_path},
    spec::*,
};
use crate::error::{Error, ErrorKind, Result};

/// A valid job: steps without a cycle, and inputs that can be frozen.
#[derive(Debug, Clone)]
pub struct Job(pub(crate) Spec);

impl Job {
    /// Reads a job file. Its paths are relative to the folder that holds it.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidJob`], listing every mistake with its line.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let mut problems = Problems::default();
        Self::unless(read::file(path.as_ref(), &mut problems), problems)
    }

    /// Reads a job from text, as if it were a file in `folder`.
    pub fn parse(text: &str, folder: impl AsRef<Path>) -> Result<Self> {
        let mut problems = Problems::default();
        let spec = read::text(text, &folder.as_ref().join("<job>"), &mut problems);
        Self::unless(spec, problems)
    }

    /// Every mistake in a job file and in the local files that it names. It uses no network.
    pub fn check(path: impl AsRef<Path>) -> Vec<Problem> {
        let mut problems = Problems::default();
        if let Some(spec) = read::file(path.as_ref(), &mut problems) {
            check::local_files(&spec, path.as_ref(), &mut problems);
        }
        problems
            .finish()
            .unwrap_or_else(|error| error.problems().to_vec())
    }

    /// The job's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    fn unless(spec: Option<Spec>, problems: reading::Problems) -> Result<Self> {
        problems
            .finish()
            .map_err(|error| Error::new(ErrorKind::InvalidJob, error))?;
        spec.map(Self)
            .ok_or_else(|| Error::new(ErrorKind::InvalidJob, "the job cannot be read"))
    }
}
