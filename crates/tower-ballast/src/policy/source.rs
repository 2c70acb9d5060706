//! The origins of values, which diagnostics and `explain` point to.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use super::files;

/// Where a value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    BuiltIn,
    /// Worked out from another key, as the text says.
    Derived(&'static str),
    Preset(&'static str),
    File {
        path: Arc<Path>,
        line: usize,
    },
    /// The [`Config`](super::Config) of this service.
    Program(Arc<str>),
    Variable(String),
}

impl Source {
    /// Whether a user wrote it, so that a problem can point there.
    pub(super) fn is_written(&self) -> bool {
        matches!(
            self,
            Source::File { .. } | Source::Program(_) | Source::Variable(_)
        )
    }

    /// Whether it is `defaults.toml`, or the `Config` that stands for it.
    pub(super) fn is_defaults(&self) -> bool {
        match self {
            Source::File { path, .. } => files::is_defaults(path),
            Source::Program(service) => service.eq_ignore_ascii_case(files::DEFAULTS),
            _ => false,
        }
    }

    /// Whether it is a service's own file or `Config`.
    pub(super) fn is_services_own(&self) -> bool {
        matches!(self, Source::File { .. } | Source::Program(_)) && !self.is_defaults()
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::BuiltIn => f.write_str("built-in"),
            Source::Derived(how) => f.write_str(how),
            Source::Preset(name) => write!(f, "preset {name}"),
            Source::File { path, line } => write!(f, "{}:{line}", path.display()),
            Source::Program(_) if self.is_defaults() => f.write_str("the program's defaults"),
            Source::Program(_) => f.write_str("the program"),
            Source::Variable(name) => write!(f, "environment {name}"),
        }
    }
}
