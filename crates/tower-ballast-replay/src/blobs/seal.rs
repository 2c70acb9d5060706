//! Knowing that nothing has written to a snapshot, without reading it.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::Path,
    time::{Duration, SystemTime},
};

/// Marks a file as whole, by taking the nanoseconds of its modification time from its digest. Any
/// write breaks the seal. Without one a file is only read or copied more often, so failure is ignored.
pub(super) fn seal(path: &Path, sha256: &str) {
    stamp(path, seal_of(sha256));
}

/// Removes the seal of a file that proved to be damaged. A failing disk changes no time.
pub(super) fn unseal(path: &Path) {
    stamp(path, 0);
}

/// Whether nothing has written to a file since it was [sealed](seal) with this content.
pub(super) fn is_sealed(path: &Path, sha256: &str, size: u64) -> bool {
    fs::symlink_metadata(path).is_ok_and(|found| {
        found.is_file() && found.len() == size && found.mtime_nsec() == i64::from(seal_of(sha256))
    })
}

/// Never zero, which is all that a coarse file system can store.
fn seal_of(sha256: &str) -> u32 {
    let digits = sha256.get(..7).unwrap_or_default();
    u32::from_str_radix(digits, 16).unwrap_or_default() + 1
}

fn stamp(path: &Path, nanoseconds: u32) {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let time = SystemTime::UNIX_EPOCH + Duration::new(now.as_secs().saturating_sub(1), nanoseconds);
    let _ = File::open(path).and_then(|file| file.set_modified(time));
}
