//! Job files: reading them, and refusing a bad one before anything runs.

mod fields;
mod graph;
mod location;
mod params;
mod read;
mod resources;
mod spec;
mod steps;

use std::path::Path;

use tower_ballast::policy::reading::{self, Problems, did_you_mean};

pub use self::resources::Resources;
pub(crate) use self::{
    graph::Frontier,
    location::{Source, Target, relative_path},
    params::Values,
    read::file as read_file,
    spec::*,
};
use crate::error::{Error, ErrorKind, Result};

/// How messages name a job that was given as text.
const NO_FILE: &str = "<job>";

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
        let spec = read::text(
            text,
            &folder.as_ref().join(NO_FILE),
            &Values::new(),
            &mut problems,
        );
        Self::unless(spec, problems)
    }

    /// The same job with these values for its `[params]`. The others keep theirs.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Usage`], if a name is not declared, or a value does not fit where it stands.
    pub fn with_params(
        &self,
        values: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Result<Self> {
        let Spec {
            text,
            file,
            folder,
            params,
            missing,
            ..
        } = &self.0;
        let mut given = params.clone();
        for (name, value) in values {
            let (name, value) = (name.into(), value.into());
            let declared = || params.keys().chain(missing).map(String::as_str);
            if !declared().any(|known| known == name) {
                let hint = did_you_mean(&name, declared()).map(|hint| format!("; {hint}"));
                return Err(Error::usage(format_args!(
                    "the job has no parameter `{name}`{}",
                    hint.unwrap_or_default()
                )));
            }
            params::check_value(&name, &value).map_err(Error::usage)?;
            given.insert(name, value);
        }
        if given == *params {
            return Ok(self.clone());
        }
        let mut problems = Problems::default();
        let path = file.clone().unwrap_or_else(|| folder.join(NO_FILE));
        let spec = read::text(text, &path, &given, &mut problems);
        let spec = spec.map(|spec| Spec {
            file: file.clone(),
            ..spec
        });
        Self::unless(spec, problems).map_err(Error::usage)
    }

    /// The job's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The folder that its paths are relative to: absolute, with links resolved.
    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    /// Whether any step's `effect` is `irreversible`.
    pub fn has_irreversible_step(&self) -> bool {
        self.0.irreversible().next().is_some()
    }

    fn unless(spec: Option<Spec>, problems: reading::Problems) -> Result<Self> {
        problems
            .finish()
            .map_err(|error| Error::new(ErrorKind::InvalidJob, error))?;
        spec.map(Self)
            .ok_or_else(|| Error::new(ErrorKind::InvalidJob, "the job cannot be read"))
    }
}
