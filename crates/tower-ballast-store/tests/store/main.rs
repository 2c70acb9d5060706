//! The store on SQLite files.

#[cfg(unix)]
mod files;
mod keys;
mod opening;
mod outbox;

/// A path in a folder that lasts as long as the first value.
fn scratch_path() -> (tempfile::TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("state.db").to_str().unwrap().to_owned();
    (folder, path)
}
