//! What is wrong with a policy, and where.

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use serde::Serialize;

use super::source::Source;

/// Beyond this many, a file is not a policy at all, and more lines would not help.
const MAX_PROBLEMS: usize = 200;

/// Whether a [`Problem`] stops a policy from loading.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Severity {
    /// The policy is refused.
    Error,
    /// The policy loads, but probably does not do what its author meant.
    Warning,
}

/// One finding in a policy file or an environment override.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    severity: Severity,
    #[serde(serialize_with = "lossy")]
    file: Option<PathBuf>,
    line: Option<usize>,
    variable: Option<String>,
    /// For a policy that came from no file.
    #[serde(skip_serializing_if = "Option::is_none")]
    service: Option<String>,
    key: Option<String>,
    message: String,
    allowed: Option<String>,
    suggestion: Option<String>,
}

fn lossy<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref()
        .map(Path::to_string_lossy)
        .serialize(serializer)
}

impl Problem {
    /// An error that says `message`.
    #[doc(hidden)]
    pub fn error(message: impl Into<String>) -> Self {
        Problem {
            severity: Severity::Error,
            file: None,
            line: None,
            variable: None,
            service: None,
            key: None,
            message: message.into(),
            allowed: None,
            suggestion: None,
        }
    }

    /// A warning that says `message`.
    #[doc(hidden)]
    pub fn warning(message: impl Into<String>) -> Self {
        Problem {
            severity: Severity::Warning,
            ..Problem::error(message)
        }
    }

    pub(super) fn unknown_key(known: &[&str]) -> Self {
        Problem::error("unknown key").allowing(known.join(", "))
    }

    /// Places it in a file, and on a line if one is known.
    #[doc(hidden)]
    pub fn in_file(self, file: &Path, line: Option<usize>) -> Self {
        Problem {
            file: Some(file.to_owned()),
            line,
            ..self
        }
    }

    pub(crate) fn at(self, source: &Source) -> Self {
        match source {
            Source::File { path, line } => self.in_file(path, Some(*line)),
            Source::Variable(name) => Problem {
                variable: Some(name.clone()),
                ..self
            },
            Source::Program(service) => Problem {
                service: Some(excerpt(service)).filter(|name| !name.is_empty()),
                ..self
            },
            Source::BuiltIn | Source::Derived(_) | Source::Preset(_) => self,
        }
    }

    #[doc(hidden)]
    pub fn for_key(self, key: &str) -> Self {
        Problem {
            key: Some(excerpt(key)),
            ..self
        }
    }

    #[doc(hidden)]
    pub fn allowing(self, allowed: impl Into<String>) -> Self {
        Problem {
            allowed: Some(allowed.into()),
            ..self
        }
    }

    #[doc(hidden)]
    pub fn suggesting(self, suggestion: Option<impl Into<String>>) -> Self {
        Problem {
            suggestion: suggestion.map(Into::into),
            ..self
        }
    }

    /// Whether it stops the policy from loading.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// The file, unless the problem is in the environment or in a [`Config`](super::Config).
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// The line in that file, counting from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The key as it was written, such as `retry.max_attempts`.
    pub fn key(&self) -> Option<&str> {
        self.key.as_deref()
    }

    /// What is wrong.
    pub fn message(&self) -> &str {
        &self.message
    }

    /// What may stand there.
    pub fn allowed(&self) -> Option<&str> {
        self.allowed.as_deref()
    }

    /// What was probably meant, or the reason for a refusal.
    pub fn suggestion(&self) -> Option<&str> {
        self.suggestion.as_deref()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let f = &mut Printable(f);
        match (&self.file, self.line, &self.variable) {
            (Some(file), Some(line), _) => write!(f, "{}:{line}: ", file.display())?,
            (Some(file), None, _) => write!(f, "{}: ", file.display())?,
            (None, _, Some(variable)) => write!(f, "{variable}: ")?,
            (None, _, None) => {}
        }
        if let Some(service) = &self.service {
            write!(f, "{service}: ")?;
        }
        f.write_str(match self.severity {
            Severity::Error => "error: ",
            Severity::Warning => "warning: ",
        })?;
        if let Some(key) = &self.key {
            write!(f, "{key}: ")?;
        }
        f.write_str(&self.message)?;
        if let Some(suggestion) = &self.suggestion {
            write!(f, "\n    help: {suggestion}")?;
        }
        if let Some(allowed) = &self.allowed {
            write!(f, "\n    allowed: {allowed}")?;
        }
        Ok(())
    }
}

/// Escapes control characters, since any part of a problem may quote a file to a terminal.
struct Printable<W>(W);

impl<W: Write> Write for Printable<W> {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.chars().try_for_each(|c| match c {
            _ if c.is_control() && c != '\n' => write!(self.0, "{}", c.escape_debug()),
            _ => self.0.write_char(c),
        })
    }
}

/// The start of a user's text, safe to print on one line.
pub(crate) fn excerpt(text: &str) -> String {
    let mut shown = String::new();
    for (count, c) in text.chars().enumerate() {
        match c {
            _ if count == 100 => return shown + "...",
            '"' | '\'' | '\\' => shown.push(c),
            _ => shown.extend(c.escape_debug()),
        }
    }
    shown
}

/// The findings of one load, each listed once although several services may share a file.
#[derive(Debug, Default)]
#[doc(hidden)]
pub struct Problems {
    list: Vec<Problem>,
    failed: bool,
}

impl Problems {
    #[doc(hidden)]
    pub fn push(&mut self, problem: Problem) {
        let first_error = problem.severity == Severity::Error && !self.failed;
        self.failed |= first_error;
        if (first_error || !self.is_full()) && !self.list.contains(&problem) {
            self.list.push(problem);
        }
    }

    pub(crate) fn is_full(&self) -> bool {
        self.list.len() >= MAX_PROBLEMS
    }

    /// The warnings, or everything if there was an error.
    #[doc(hidden)]
    pub fn finish(mut self) -> Result<Vec<Problem>, PolicyError> {
        self.list
            .sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
        if self.is_full() {
            self.list.push(Problem::warning(format!(
                "only the first {MAX_PROBLEMS} problems are listed"
            )));
        }
        if self.failed {
            Err(PolicyError {
                problems: self.list,
            })
        } else {
            Ok(self.list)
        }
    }
}

/// Why policies could not be loaded, or a service was not found. It prints every problem.
#[derive(Clone, PartialEq, Eq)]
pub struct PolicyError {
    problems: Vec<Problem>,
}

impl PolicyError {
    /// At least one error, and any warnings, by file and line.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }
}

#[doc(hidden)]
impl From<Problem> for PolicyError {
    fn from(problem: Problem) -> Self {
        PolicyError {
            problems: vec![problem],
        }
    }
}

impl fmt::Display for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lines: Vec<_> = self.problems.iter().map(Problem::to_string).collect();
        f.write_str(&lines.join("\n"))
    }
}

/// The same as `Display`, because this is what `?` in `main` prints.
impl fmt::Debug for PolicyError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for PolicyError {}
