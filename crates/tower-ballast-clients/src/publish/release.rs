//! What is to be published.

use std::collections::HashSet;
use std::path::PathBuf;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use object_store::path::Path;
use tokio_util::io::ReaderStream;
use tower_ballast::governance::Digest;

use super::format::{self, Files};
use super::{Checksum, Error};

const MAX_FILES: usize = 100_000;
const MAX_ID_BYTES: usize = 128;
/// S3 allows 1,024 for the whole key.
const MAX_NAME_BYTES: usize = 800;

/// A set of named files, and the id that it is published under.
#[derive(Clone, Debug)]
pub struct Release {
    pub(super) id: String,
    pub(super) files: Vec<(String, Source)>,
    #[cfg(unix)]
    pub(super) empty_folders: Vec<String>,
}

impl Release {
    /// Starts an empty release. The id makes publishing idempotent, so derive it from the work, such
    /// as a run id: up to 128 ASCII letters, digits, `-`, `_` and `.`, not starting with a dot.
    pub fn new(id: impl Into<String>) -> Self {
        Self {
            id: id.into(),
            files: Vec::new(),
            #[cfg(unix)]
            empty_folders: Vec::new(),
        }
    }

    /// Adds a local file, which is streamed. A name is a relative path with `/` between its parts.
    #[must_use]
    pub fn file(self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.with(name, Source::File(path.into()))
    }

    /// Adds a local file whose SHA-256 and size are known already, so that it is read only once.
    ///
    /// If it proves to differ, nothing is published, but the id stays bound to this checksum. With
    /// `unchanged` you vouch for it, and a folder need not read a large one at all: it makes a clone
    /// where the file system can. Only a folder keeps the `attributes`.
    #[cfg(unix)]
    #[must_use]
    #[doc(hidden)]
    pub fn hashed_file(
        self,
        name: impl Into<String>,
        path: impl Into<PathBuf>,
        sha256: &str,
        size: u64,
        unchanged: bool,
        attributes: super::disk::Attributes,
    ) -> Self {
        let (path, sha256) = (path.into(), sha256.to_ascii_lowercase());
        self.with(
            name,
            Source::Hashed {
                path,
                known: Checksum { size, sha256 },
                unchanged,
                attributes,
            },
        )
    }

    /// Adds a folder with nothing in it. It is in no manifest, and only a local folder has it.
    #[cfg(unix)]
    #[must_use]
    #[doc(hidden)]
    pub fn empty_folder(mut self, name: impl Into<String>) -> Self {
        self.empty_folders.push(name.into());
        self
    }

    /// Adds a file from memory.
    #[must_use]
    pub fn bytes(self, name: impl Into<String>, content: impl Into<Bytes>) -> Self {
        self.with(name, Source::Bytes(content.into()))
    }

    /// Reads every file, and gives one digest of all their names and contents: the SHA-256 of a
    /// `sha256sum` listing in order of name.
    pub async fn digest(&self) -> Result<Digest, Error> {
        Ok(format::digest(&self.checksums().await?))
    }

    fn with(mut self, name: impl Into<String>, source: Source) -> Self {
        self.files.push((name.into(), source));
        self
    }

    /// Checks the id and the names, then reads every file whose checksum is not known.
    pub(super) async fn checksums(&self) -> Result<Files, Error> {
        check_id(&self.id)?;
        self.check_names()?;
        let mut checksums = Files::new();
        for (name, source) in &self.files {
            let checksum = match source {
                Source::Hashed { known, .. } => known.clone(),
                _ => Checksum::of(source.open().await?).await?,
            };
            checksums.insert(name.clone(), checksum);
        }
        Ok(checksums)
    }

    fn check_names(&self) -> Result<(), Error> {
        let invalid = |problem| Err(Error::invalid(format!("release {:?} {problem}", self.id)));
        if !(1..=MAX_FILES).contains(&self.files.len()) {
            return invalid(format!(
                "has {} files; it needs 1 to {MAX_FILES}",
                self.files.len()
            ));
        }
        let mut names = HashSet::new();
        for (name, _) in &self.files {
            let plain = Path::parse(name).is_ok_and(|path| path.as_ref() == name);
            if !plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
                return invalid(format!(
                    "has a file named {name:?}; a name is a relative path of at most \
                     {MAX_NAME_BYTES} bytes, with no empty, `.` or `..` part and no control character"
                ));
            }
            if !names.insert(name.as_str()) {
                return invalid(format!("has two files named {name:?}"));
            }
        }
        let mut folders = names
            .iter()
            .flat_map(|name| name.match_indices('/').map(|(end, _)| &name[..end]));
        match folders.find(|folder| names.contains(folder)) {
            Some(name) => invalid(format!("has both a file and a folder named {name:?}")),
            None => Ok(()),
        }
    }
}

pub(super) fn check_id(id: &str) -> Result<(), Error> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    if (1..=MAX_ID_BYTES).contains(&id.len()) && !id.starts_with('.') && id.bytes().all(allowed) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "{id:?} is not a release id: use 1 to {MAX_ID_BYTES} ASCII letters, digits, `-`, `_` and `.`, \
         not starting with a dot"
    )))
}

#[derive(Clone)]
pub(super) enum Source {
    File(PathBuf),
    #[cfg_attr(not(unix), allow(dead_code))]
    Hashed {
        path: PathBuf,
        known: Checksum,
        unchanged: bool,
        #[cfg(unix)]
        attributes: super::disk::Attributes,
    },
    Bytes(Bytes),
}

impl Source {
    /// A small file is always read, which costs little and finds damage by the disk.
    #[cfg(unix)]
    pub(super) fn may_be_cloned_unread(&self) -> bool {
        matches!(self, Self::Hashed { unchanged: true, known, .. } if known.size >= super::disk::LARGE_BYTES)
    }

    pub(super) async fn open(&self) -> Result<BoxStream<'_, Result<Bytes, Error>>, Error> {
        Ok(match self {
            Self::Bytes(bytes) => stream::iter(chunks(bytes).map(Ok)).boxed(),
            Self::File(path) | Self::Hashed { path, .. } => {
                let file = tokio::fs::File::open(path).await.map_err(Error::io(path))?;
                let chunks = ReaderStream::with_capacity(file, CHUNK_BYTES);
                chunks.map_err(move |error| Error::io(path)(error)).boxed()
            }
        })
    }
}

const CHUNK_BYTES: usize = 256 << 10;

fn chunks(bytes: &Bytes) -> impl Iterator<Item = Bytes> {
    bytes
        .chunks(CHUNK_BYTES)
        .map(|chunk| bytes.slice_ref(chunk))
}

// By hand, so that content stays out of logs.
impl std::fmt::Debug for Source {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::File(path) | Self::Hashed { path, .. } => path.fmt(f),
            Self::Bytes(bytes) => write!(f, "{} bytes", bytes.len()),
        }
    }
}
