//! A job as it is stored with each run.
//!
//! Approvals are bound to a digest of it, so a field added since format 1 is left out while it is unused.

use std::{collections::BTreeMap, fmt, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use tower_ballast::policy::reading::did_you_mean;

use super::{Resources, Source, Target, Values};
use crate::error::{Error, Result};

/// Tier 1 makes at most this many attempts.
pub(crate) const MAX_ATTEMPTS: u32 = 3;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Spec {
    pub(crate) name: String,
    /// Absolute, with links resolved.
    pub(crate) folder: PathBuf,
    pub(crate) file: Option<PathBuf>,
    pub(crate) text: String,
    pub(crate) env: Vec<String>,
    pub(crate) secrets: Vec<String>,
    /// Inputs and models, which share one set of names.
    pub(crate) inputs: BTreeMap<String, Input>,
    pub(crate) steps: BTreeMap<String, Step>,
    /// Every step, each after those that it depends on.
    pub(crate) order: Vec<String>,
    pub(crate) publish: Option<Target>,
    pub(crate) consent: Option<Consent>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) reuse: bool,
    #[serde(default, skip_serializing_if = "Values::is_empty")]
    pub(crate) params: Values,
    /// Files that stand for the environment, such as `uv.lock`. They are digested, and not frozen.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) lock_files: Vec<String>,
    /// Parameters without a value. While there are any, the places that name them are left out.
    #[serde(skip)]
    pub(crate) missing: Vec<String>,
}

impl Spec {
    pub(crate) fn require_params(&self) -> Result<()> {
        self.missing.first().map_or(Ok(()), |name| {
            Err(Error::usage(format_args!(
                "the parameter `{name}` has no default; give --param {name}=VALUE"
            )))
        })
    }

    /// The parameters whose values are not their defaults.
    pub(crate) fn chosen_params(&self) -> Values {
        let mut chosen = self.params.clone();
        if !chosen.is_empty() {
            let defaults = super::params::defaults(&self.text);
            chosen.retain(|name, value| defaults.get(name) != Some(value));
        }
        chosen
    }

    pub(crate) fn require_lock_files(&self) -> Result<()> {
        let is_missing = |name: &&String| !self.folder.join(name).is_file();
        match self.lock_files.iter().find(is_missing) {
            Some(name) => Err(Error::refused(format_args!(
                "lock file `{name}` is missing, or is not a file"
            ))),
            None => Ok(()),
        }
    }

    pub(crate) fn require_step(&self, name: &str) -> Result<()> {
        if self.steps.contains_key(name) {
            return Ok(());
        }
        let hint = did_you_mean(name, self.order.iter().map(String::as_str));
        Err(Error::usage(format_args!(
            "the job has no step `{name}`{}",
            hint.map(|hint| format!("; {hint}")).unwrap_or_default()
        )))
    }

    /// The names of its irreversible steps, in order.
    pub(crate) fn irreversible(&self) -> impl Iterator<Item = &str> {
        self.ordered()
            .filter(|(_, step)| step.effect == StepEffect::Irreversible)
            .map(|(name, _)| name)
    }

    pub(crate) fn ordered(&self) -> impl Iterator<Item = (&str, &Step)> {
        self.order
            .iter()
            .map(|name| (name.as_str(), &self.steps[name]))
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Input {
    pub(crate) source: Source,
    /// The source is a STAC item, whose assets belong to the input.
    pub(crate) stac: bool,
    pub(crate) sha256: Option<String>,
    pub(crate) model: Option<Model>,
}

impl Input {
    /// How messages name it.
    pub(crate) fn label(&self, name: &str) -> String {
        format!(
            "{} `{name}`",
            if self.model.is_some() {
                "model"
            } else {
                "input"
            }
        )
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Model {
    pub(crate) version: String,
    pub(crate) provenance: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Consent {
    pub(crate) subjects: Vec<String>,
    pub(crate) purpose: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Step {
    pub(crate) action: Action,
    pub(crate) code: Vec<String>,
    pub(crate) inputs: Vec<String>,
    pub(crate) after: Vec<String>,
    pub(crate) outputs: Vec<String>,
    pub(crate) effect: StepEffect,
    pub(crate) timeout: Duration,
    pub(crate) retry: Retry,
    pub(crate) compare: Compare,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) resources: Option<Resources>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Action {
    Run(Vec<String>),
    Call(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StepEffect {
    Pure,
    Capture,
    Repeatable,
    Irreversible,
}

impl StepEffect {
    pub(crate) fn changes_the_world(self) -> bool {
        matches!(self, Self::Repeatable | Self::Irreversible)
    }
}

impl fmt::Display for StepEffect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pure => "pure",
            Self::Capture => "capture",
            Self::Repeatable => "repeatable",
            Self::Irreversible => "irreversible",
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Retry {
    pub(crate) max_attempts: u32,
    pub(crate) base_delay: Duration,
    pub(crate) max_delay: Duration,
    pub(crate) exit_codes: Vec<i32>,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: MAX_ATTEMPTS,
            base_delay: Duration::from_millis(500),
            max_delay: Duration::from_secs(30),
            exit_codes: Vec::new(),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Compare {
    Bytes,
    Json { ignore: Vec<String> },
    Command(Vec<String>),
}
