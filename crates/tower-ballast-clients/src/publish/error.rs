use std::io;
use std::path::PathBuf;

/// Why publishing, reading or rolling back failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PublishError {
    /// The release has a bad id, a bad file name, or too few or too many files. Nothing was written.
    #[error("{0}")]
    Invalid(String),
    /// The id already stands for other content.
    #[error("release {0:?} already exists with other content; use a new id")]
    IdTaken(String),
    /// No release with this id has been published.
    #[error("release {0:?} has never been published here")]
    NotPublished(String),
    /// Governance denied the release, or could not be asked. The pointer has not moved.
    #[error(transparent)]
    Refused(tower_ballast::Error),
    /// Another writer moved the pointer.
    #[error("{0}")]
    Conflict(String),
    /// A file is missing or differs from its checksum, or a record cannot be read.
    #[error("{path} {problem}")]
    #[non_exhaustive]
    Corrupt {
        /// The file or object.
        path: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A record was written by a later version of this crate.
    #[error("{path} is in format {format}, which is newer than this program reads; upgrade it")]
    #[non_exhaustive]
    NewerFormat {
        /// The record.
        path: String,
        /// Its format.
        format: u32,
    },
    /// A local file or folder could not be used.
    #[error("cannot use {}: {source}", path.display())]
    #[non_exhaustive]
    Io {
        /// The file or folder.
        path: PathBuf,
        /// The cause.
        source: io::Error,
    },
    /// The store failed. The pointer may have moved: repeat the call to find out.
    #[error(transparent)]
    Store(#[from] object_store::Error),
}

impl PublishError {
    pub(super) fn corrupt(path: impl ToString, problem: impl Into<String>) -> Self {
        Self::Corrupt {
            path: path.to_string(),
            problem: problem.into(),
        }
    }

    pub(super) fn io(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |source| Self::Io {
            path: path.into(),
            source,
        }
    }
}
