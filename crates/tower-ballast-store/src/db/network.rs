//! SQLite's log needs memory that all its processes share, so two machines corrupt one file.

use std::path::Path;

use crate::error::{Error, ErrorKind, Result};

/// As Linux names them.
const SHARED_FILE_SYSTEMS: &[&str] = &[
    "afs",
    "beegfs",
    "ceph",
    "cifs",
    "dvs",
    "fuse.ceph-fuse",
    "fuse.gcsfuse",
    "fuse.glusterfs",
    "fuse.juicefs",
    "fuse.rclone",
    "fuse.s3fs",
    "fuse.sshfs",
    "gfs2",
    "gpfs",
    "lustre",
    "nfs",
    "nfs4",
    "ocfs2",
    "panfs",
    "smb3",
    "wekafs",
];

/// Refuses to create a store on a network file system. One that is there already still opens.
pub(super) fn check(path: &Path) -> Result<()> {
    let mounts = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    check_among(path, &String::from_utf8_lossy(&mounts))
}

fn check_among(path: &Path, mounts: &str) -> Result<()> {
    let Some(kind) = file_system(path, mounts).filter(|kind| SHARED_FILE_SYSTEMS.contains(kind))
    else {
        return Ok(());
    };
    let why = format!("SQLite is not safe on a network file system ({kind})");
    if path.exists() {
        tracing::warn!(store = %path.display(), "{why}; use it from one machine only, and move it to a local disk");
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::Location,
        format_args!("{why}; give a path on a local disk, or a postgres:// URL"),
    ))
}

/// The type of the mount that `path` is on, or would be created on.
fn file_system<'a>(path: &Path, mounts: &'a str) -> Option<&'a str> {
    let real = path.ancestors().find_map(|path| path.canonicalize().ok())?;
    let holders = mounts.lines().filter_map(|line| {
        let (mount, source) = line.split_once(" - ")?;
        let point = mount.split(' ').nth(4)?.replace("\\040", " ");
        real.starts_with(&point)
            .then_some((point.len(), source.split(' ').next()?))
    });
    // Of two mounts at one place, such as autofs and what it mounted, the later is in use.
    holders
        .max_by_key(|(length, _)| *length)
        .map(|(_, kind)| kind)
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_store_on_a_network_mount_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let top = folder.path().canonicalize().unwrap();
        std::fs::create_dir_all(top.join("my home/scratch")).unwrap();
        std::os::unix::fs::symlink(top.join("my home"), top.join("link")).unwrap();
        std::fs::write(top.join("my home/old.db"), "").unwrap();
        let home = format!("{}/my\\040home", top.display());
        let mounts = format!(
            "1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
             2 1 0:40 / {home} rw shared:2 - autofs systemd-1 rw\n\
             3 2 0:41 / {home} rw shared:3 - nfs4 files:/home rw\n\
             4 3 8:2 / {home}/scratch rw - xfs /dev/sda2 rw\n"
        );
        for (path, is_refused) in [
            ("my home/.ballast/state.db", true),
            ("link/state.db", true),
            ("my home/old.db", false),
            ("my home/scratch/state.db", false),
            ("my homework/state.db", false),
        ] {
            assert_eq!(
                check_among(&top.join(path), &mounts).is_err(),
                is_refused,
                "{path}"
            );
        }
    }
}
