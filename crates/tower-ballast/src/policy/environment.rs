//! Overrides from environment variables.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt;

use super::document::Raw;
use super::problem::{Problem, Problems};
use super::source::Source;
use super::suggest::did_you_mean;
use super::table::{self, assign};
use super::template::in_seconds;
use super::values::Values;

const PREFIX: &str = "BALLAST_";
const SHARED_PREFIX: &str = "BALLAST_CIRCUIT_";
const SHARED: [(&str, &str); 3] = [
    (
        "BALLAST_CIRCUIT_FAILURE_THRESHOLD",
        "breaker.failure_threshold",
    ),
    (
        "BALLAST_CIRCUIT_RECOVERY_TIMEOUT",
        "breaker.recovery_timeout",
    ),
    (
        "BALLAST_CIRCUIT_HALF_OPEN_CALLS",
        "breaker.half_open_max_calls",
    ),
];

/// The variables that override policy files, such as `BALLAST_WEATHER_API__RETRY__MAX_ATTEMPTS`.
///
/// The default is empty. Collect one from pairs of name and value to test overrides without
/// changing the process's environment.
#[derive(Clone, Default)]
pub struct Environment(BTreeMap<String, String>);

impl Environment {
    /// This process's variables, as they are now.
    pub fn process() -> Self {
        let lossy = |text: OsString| text.to_string_lossy().into_owned();
        std::env::vars_os()
            .map(|(name, value)| (lossy(name), lossy(value)))
            .collect()
    }

    /// Adds the variable that sets `key`, such as `"retry.max_attempts"`, for `service`.
    #[must_use]
    pub fn with_override(mut self, service: &str, key: &str, value: &str) -> Self {
        let key = key.to_ascii_uppercase().replace('.', "__");
        let name = format!("{}__{key}", variable_stem(service));
        self.0.insert(name, value.to_owned());
        self
    }

    /// The overrides for every service.
    pub(super) fn shared(&self, problems: &mut Problems) -> Values {
        let mut values = Values::default();
        for (name, text) in self.0.iter().filter(|(name, _)| !name.contains("__")) {
            let source = Source::Variable(name.clone());
            if let Some((_, path)) = SHARED.iter().find(|(known, _)| known == name) {
                let mut raw = Raw::text(text);
                if name.ends_with("TIMEOUT") {
                    raw = in_seconds(&raw);
                }
                assign(&mut values, path, path, &raw, source, problems);
            } else {
                let meant =
                    with_double_underscores(name).filter(|_| !name.starts_with(SHARED_PREFIX));
                let suggestion = match meant {
                    Some(meant) => Some(format!("did you mean `{meant}`?")),
                    None => did_you_mean(name, SHARED.map(|(known, _)| known)),
                };
                let problem = Problem::warning("overrides nothing").suggesting(suggestion);
                problems.push(problem.at(&source));
            }
        }
        values
    }

    pub(super) fn for_service(&self, service: &str, problems: &mut Problems) -> Values {
        let prefix = format!("{}__", variable_stem(service));
        let mut values = Values::default();
        for (name, text) in &self.0 {
            if let Some(rest) = name.strip_prefix(&prefix) {
                let path = rest.to_ascii_lowercase().replace("__", ".");
                let (raw, source) = (Raw::text(text), Source::Variable(name.clone()));
                assign(&mut values, &path, &path, &raw, source, problems);
            }
        }
        values
    }

    /// Warns of each variable for a service that is not among `services`.
    pub(super) fn check_services<'a>(
        &self,
        services: impl Iterator<Item = &'a str>,
        problems: &mut Problems,
    ) {
        let stems: Vec<_> = services.map(variable_stem).collect();
        for name in self.0.keys() {
            if let Some((stem, _)) = name.split_once("__")
                && !stems
                    .iter()
                    .any(|known| name.starts_with(&format!("{known}__")))
            {
                let problem =
                    Problem::warning("overrides nothing: no policy has this service's name")
                        .suggesting(did_you_mean(stem, stems.iter().map(String::as_str)));
                problems.push(problem.at(&Source::Variable(name.clone())));
            }
        }
    }
}

fn variable_stem(service: &str) -> String {
    let name = service
        .to_ascii_uppercase()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    format!("{PREFIX}{name}")
}

/// The override that `name` would be, if its parts were not joined by single underscores.
fn with_double_underscores(name: &str) -> Option<String> {
    let paths = table::all()
        .into_iter()
        .map(|(path, _)| path.to_ascii_uppercase());
    paths.filter(|path| path.contains('.')).find_map(|path| {
        let stem = name.strip_suffix(&format!("_{}", path.replace('.', "_")))?;
        stem.starts_with(PREFIX)
            .then(|| format!("{stem}__{}", path.replace('.', "__")))
    })
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Environment {
    /// Keeps only what is meant as an override. An empty value counts as unset, which is how templates leave one out.
    fn from_iter<I: IntoIterator<Item = (K, V)>>(variables: I) -> Self {
        let variables = variables
            .into_iter()
            .map(|(name, value)| (name.into().to_ascii_uppercase(), value.into()));
        let overrides = variables.filter(|(name, value): &(String, String)| {
            let ours = name.starts_with(SHARED_PREFIX)
                || (name.starts_with(PREFIX)
                    && (name.contains("__") || with_double_underscores(name).is_some()));
            ours && !value.trim().is_empty()
        });
        Environment(overrides.collect())
    }
}

impl fmt::Debug for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
