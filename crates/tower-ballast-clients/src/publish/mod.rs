//! Publish or fail: a set of files becomes visible all at once, or not at all.
//!
//! ```
//! use tower_ballast_clients::publish::{Publisher, Release};
//!
//! # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let temporary = tempfile::tempdir()?;
//! # let folder = temporary.path();
//! let release = Release::new("run-1").bytes("clean/rain.csv", "day,mm\n1,4\n");
//! Publisher::folder(folder)?.publish(&release).await?;
//! assert!(folder.join("current/clean/rain.csv").exists());
//! # Ok(()) }
//! ```
//!
//! | Path | Holds |
//! | --- | --- |
//! | `manifests/ID.json` | each file's size and SHA-256. Written first and never changed, so an id has one content |
//! | `releases/ID/NAME` | the files. One that no pointer names is only staged |
//! | `history/NUMBER.json` | a [`Pointer`]. The highest number is current, and creating it is the commit |
//! | `current` | in a folder only: a symbolic link to the current release |
//!
//! The only condition needed of the store is "create if absent", which local folders, S3, MinIO and
//! GCS all honour. After any error or crash, repeat the call: it finishes the work, once.

#[cfg(unix)]
#[doc(hidden)]
pub mod disk;
mod error;
#[cfg(unix)]
mod folder;
mod format;
mod publisher;
mod release;
mod transfer;

pub use error::{Error, ErrorKind};
pub use format::{Checksum, Manifest, Pointer};
pub use publisher::Publisher;
pub use release::Release;
