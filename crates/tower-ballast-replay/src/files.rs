//! Finding the files under a local path without leaving the folder that holds it.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use crate::error::{At, Error, Result};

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

/// The files at `top`, each with its name below `top`. Links are followed while they stay in `within`.
pub(crate) fn files(top: &Path, within: &Path) -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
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
            for entry in fs::read_dir(&real).at(&path)? {
                let entry = entry.at(&path)?;
                let child = entry.file_name();
                let child = child
                    .to_str()
                    .ok_or_else(|| refuse("holds a name that is not UTF-8; rename it"))?;
                match entry.file_type().at(&path)?.is_file() {
                    true => found.push((join(&name, child), entry.path())),
                    false => open.push((join(&name, child), path.join(child), above.clone())),
                }
            }
        }
        if found.len() + open.len() > MAX_FILES {
            return Err(Error::refused(format_args!(
                "{} has over {MAX_FILES} files; archive them",
                top.display()
            )));
        }
    }
    Ok(found)
}
