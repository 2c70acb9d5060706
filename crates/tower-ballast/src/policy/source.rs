//! The origins of values, which diagnostics and `explain` point to.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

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
    Variable(String),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Source::BuiltIn => f.write_str("built-in"),
            Source::Derived(how) => f.write_str(how),
            Source::Preset(name) => write!(f, "preset {name}"),
            Source::File { path, line } => write!(f, "{}:{line}", path.display()),
            Source::Variable(name) => write!(f, "environment {name}"),
        }
    }
}
