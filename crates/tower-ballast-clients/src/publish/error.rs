use std::error::Error as StdError;
use std::io;
use std::path::PathBuf;

/// Why publishing, reading or rolling back failed.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(Cause);

/// What kind of [`Error`] it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The release has a bad id, a bad file name, or too few or too many files. Nothing was written.
    Invalid,
    /// The id already stands for other content.
    IdTaken,
    /// No release with this id has been published.
    NotPublished,
    /// Governance denied the release, or could not be asked. The pointer has not moved.
    Refused,
    /// Another writer moved the pointer.
    Conflict,
    /// A file is missing or differs from its checksum, or a record cannot be read.
    Corrupt,
    /// A record was written by a later version of this crate.
    NewerFormat,
    /// A local file or folder could not be used.
    Io,
    /// The store failed. The pointer may have moved: repeat the call to find out.
    Store,
    /// The current release is one that the caller would not replace. The pointer has not moved.
    Superseded,
}

#[derive(Debug, thiserror::Error)]
enum Cause {
    #[error("{1}")]
    Described(ErrorKind, String),
    #[error(transparent)]
    Refused(tower_ballast::Error),
    #[error("cannot use {}: {source}", path.display())]
    Io { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Store(object_store::Error),
}

impl Error {
    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        match self.0 {
            Cause::Described(kind, _) => kind,
            Cause::Refused(_) => ErrorKind::Refused,
            Cause::Io { .. } => ErrorKind::Io,
            Cause::Store(_) => ErrorKind::Store,
        }
    }

    /// The original error, if it is a `T`: a [`tower_ballast::Error`] for a refusal, an
    /// [`io::Error`] or an [`object_store::Error`].
    pub fn downcast_ref<T: StdError + 'static>(&self) -> Option<&T> {
        let original: &dyn StdError = match &self.0 {
            Cause::Described(..) => return None,
            Cause::Refused(error) => error,
            Cause::Io { source, .. } => source,
            Cause::Store(error) => error,
        };
        original.downcast_ref()
    }

    pub(super) fn invalid(problem: String) -> Self {
        Self(Cause::Described(ErrorKind::Invalid, problem))
    }

    pub(super) fn id_taken(release: &str) -> Self {
        let problem =
            format!("release {release:?} already exists with other content; use a new id");
        Self(Cause::Described(ErrorKind::IdTaken, problem))
    }

    pub(super) fn not_published(release: &str) -> Self {
        let problem = format!("release {release:?} has never been published here");
        Self(Cause::Described(ErrorKind::NotPublished, problem))
    }

    pub(super) fn refused(refusal: tower_ballast::Error) -> Self {
        Self(Cause::Refused(refusal))
    }

    pub(super) fn conflict(problem: String) -> Self {
        Self(Cause::Described(ErrorKind::Conflict, problem))
    }

    pub(super) fn superseded(current: &str) -> Self {
        let problem = format!("release {current} is current, and is newer");
        Self(Cause::Described(ErrorKind::Superseded, problem))
    }

    pub(super) fn corrupt(path: impl ToString, problem: impl Into<String>) -> Self {
        let problem = format!("{} {}", path.to_string(), problem.into());
        Self(Cause::Described(ErrorKind::Corrupt, problem))
    }

    pub(super) fn changed_at_source(path: impl ToString) -> Self {
        Self::corrupt(path, "was changed at its source while it was being staged")
    }

    pub(super) fn newer_format(path: impl std::fmt::Display, format: u32) -> Self {
        let problem = format!(
            "{path} is in format {format}, which is newer than this program reads; upgrade it"
        );
        Self(Cause::Described(ErrorKind::NewerFormat, problem))
    }

    pub(super) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |source| {
            let path = path.into();
            Self(Cause::Io { path, source })
        }
    }
}

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        Self(Cause::Store(error))
    }
}
