//! Finding the files under a local path without leaving the folder that holds it.

use std::{
    fs, io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::{
    blobs::{Blob, Contents},
    error::{At, Error, Result},
};

/// The most files in one input or output.
pub(crate) const MAX_FILES: usize = 100_000;

/// The name of the attestation in a release, which no step can have.
pub(crate) const ATTESTATION: &str = ".provenance.intoto.json";

/// `base/name`, where an empty side adds nothing. A lone file has the empty name.
pub(crate) fn join(base: &str, name: &str) -> String {
    if base.is_empty() || name.is_empty() {
        format!("{base}{name}")
    } else {
        format!("{base}/{name}")
    }
}

/// Removes a folder and all in it, if it is there.
pub(crate) fn remove_folder(folder: &Path) -> Result<()> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result.at(folder),
    }
}

/// Makes a folder if need be, and keeps other users out of it.
pub(crate) fn private_folder(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).at(folder)?;
    match fs::metadata(folder).at(folder)?.permissions().mode() & 0o077 {
        0 => Ok(()),
        _ => fs::set_permissions(folder, fs::Permissions::from_mode(0o700)).at(folder),
    }
}

/// What tools leave beside code as they read it. It is no part of the code.
pub(crate) const CLUTTER: &[&str] = &[
    "__pycache__",
    ".DS_Store",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
];

/// What is at a path, by name below it.
#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) files: Vec<(String, PathBuf)>,
    /// In order.
    pub(crate) empty_folders: Vec<String>,
}

impl Listing {
    /// `hash` gives the blob of each path, in order.
    pub(crate) fn hashed(
        self,
        hash: impl FnOnce(&[PathBuf]) -> Result<Vec<Blob>>,
    ) -> Result<Contents> {
        let (names, paths): (Vec<_>, Vec<_>) = self.files.into_iter().unzip();
        Ok(Contents {
            files: names.into_iter().zip(hash(&paths)?).collect(),
            empty_folders: self.empty_folders,
        })
    }
}

/// All that is at `top`, but for the names to `skip`. Links are followed while they stay in `within`.
pub(crate) fn list(top: &Path, within: &Path, skip: &[&str]) -> Result<Listing> {
    let (mut found, mut empty_folders) = (Vec::new(), Vec::new());
    let mut open = vec![(String::new(), top.to_owned(), Vec::new())];
    while let Some((name, path, mut above)) = open.pop() {
        let refuse = |why: &str| Error::refused(format_args!("{} {why}", path.display()));
        let real = match fs::canonicalize(&path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                return Err(refuse("is missing"));
            }
            other => other.at(&path)?,
        };
        if !real.starts_with(within) {
            return Err(refuse("is a link that escapes its folder"));
        }
        let metadata = fs::metadata(&real).at(&path)?;
        if metadata.is_file() {
            found.push((name, real));
        } else if !metadata.is_dir() {
            return Err(refuse("is neither a file nor a folder"));
        } else if above.contains(&real) {
            return Err(refuse("is a link to a folder that holds it"));
        } else {
            above.push(real.clone());
            let before = found.len() + open.len();
            for entry in fs::read_dir(&real).at(&path)? {
                let entry = entry.at(&path)?;
                let child = entry.file_name();
                let child = child
                    .to_str()
                    .ok_or_else(|| refuse("holds a name that is not UTF-8; rename it"))?;
                match entry.file_type().at(&path)?.is_file() {
                    _ if skip.contains(&child) => {}
                    true => found.push((join(&name, child), entry.path())),
                    false => open.push((join(&name, child), path.join(child), above.clone())),
                }
            }
            if found.len() + open.len() == before {
                empty_folders.push(name);
            }
        }
        if found.len() + empty_folders.len() + open.len() > MAX_FILES {
            return Err(Error::refused(format_args!(
                "{} has over {MAX_FILES} files; archive them",
                top.display()
            )));
        }
    }
    empty_folders.sort();
    Ok(Listing {
        files: found,
        empty_folders,
    })
}
