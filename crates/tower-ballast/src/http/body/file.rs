//! A file as a request body.

use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use bytes::BytesMut;
use futures_util::stream;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::fs::File;
use tokio::io::AsyncReadExt;

use super::Body;

const PIECE: usize = 128 * 1024;

impl Body {
    /// A file, read afresh for each attempt. An attempt fails if the file has changed meanwhile.
    pub async fn file(path: impl AsRef<Path>) -> io::Result<Self> {
        let path = path.as_ref().to_owned();
        let version = Version::of(&File::open(&path).await?).await?;
        Ok(Self::reopenable(Some(version.length), move || {
            let upload = Upload {
                path: path.clone(),
                version,
                file: None,
                left: version.length,
            };
            Self::new(StreamBody::new(stream::try_unfold(upload, Upload::next)))
        }))
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Version {
    length: u64,
    modified: Option<SystemTime>,
}

impl Version {
    async fn of(file: &File) -> io::Result<Self> {
        let metadata = file.metadata().await?;
        if !metadata.is_file() {
            return Err(io::Error::new(
                io::ErrorKind::InvalidInput,
                "not a regular file",
            ));
        }
        Ok(Self {
            length: metadata.len(),
            modified: metadata.modified().ok(),
        })
    }
}

struct Upload {
    path: PathBuf,
    version: Version,
    file: Option<File>,
    left: u64,
}

impl Upload {
    async fn next(mut self) -> io::Result<Option<(Frame<bytes::Bytes>, Self)>> {
        if self.left == 0 {
            return Ok(None);
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => self.file.insert(File::open(&self.path).await?),
        };
        let mut piece = BytesMut::with_capacity(PIECE);
        let read = (&mut *file).take(self.left).read_buf(&mut piece).await?;
        self.left -= read as u64;
        // Checked before the last piece goes, so that a changed file never arrives whole.
        if read == 0 || (self.left == 0 && Version::of(file).await? != self.version) {
            return Err(io::Error::other(format!(
                "{} changed while it was sent",
                self.path.display()
            )));
        }
        Ok(Some((Frame::data(piece.freeze()), self)))
    }
}
