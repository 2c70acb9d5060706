use std::{fmt, io, path::Path};

use crate::text::printable;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a job could not be read, or a run could not be started or taken further.
///
/// A run that ends badly is not an `Error`: it is a [`Report`](crate::Report).
#[derive(Debug, Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The kinds of [`Error`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The job file has mistakes.
    InvalidJob,
    /// The call lacks something, or names a run or step that does not exist.
    Usage,
    /// A rule forbids it: an input is not frozen, consent is missing, a bundle is damaged.
    Refused,
    /// Another runner owns the run.
    Busy,
    /// The disk, the store or a remote service failed. A run that had started can be resumed.
    Unavailable,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self {
            kind,
            message: message.to_string(),
        }
    }

    pub(crate) fn usage(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Usage, message)
    }

    pub(crate) fn refused(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Refused, message)
    }

    pub(crate) fn unavailable(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// The error that a closure returned through the retry stack, or else the stack's own.
    pub(crate) fn from_stack(error: tower_ballast::Error) -> Self {
        error
            .downcast_ref::<Self>()
            .cloned()
            .unwrap_or_else(|| Self::unavailable(error))
    }

    /// Says what the error is about, ahead of its message.
    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{subject}: {}", self.message))
    }

    /// What kind of error this is.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // It may quote a job file or a STAC item.
        f.write_str(&printable(&self.message))
    }
}

impl std::error::Error for Error {}

/// An error and its causes on one line.
pub(crate) fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |cause| cause.source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// Names the file in an I/O error.
pub(crate) trait At<T> {
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|error| Error::unavailable(error).about(path.display()))
    }
}

impl From<tower_ballast_store::Error> for Error {
    fn from(error: tower_ballast_store::Error) -> Self {
        Self::unavailable(chain(&error))
    }
}
