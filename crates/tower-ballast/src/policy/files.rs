//! Finds policy files and reads their text.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8};

use super::problem::{Problem, Problems};

pub(crate) const MAX_FILE_BYTES: usize = 1 << 20;
/// The name of the policy that every service inherits from.
pub(super) const DEFAULTS: &str = "defaults";
/// Files that share a folder and an extension with policies.
const OTHER_FILES: [&str; 3] = [".job.toml", ".scenario.toml", ".schema.json"];

pub(crate) fn has_suffix(path: &Path, suffix: &str) -> bool {
    path.to_string_lossy()
        .to_ascii_lowercase()
        .ends_with(suffix)
}

pub(crate) fn service_name(path: &Path) -> String {
    path.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

pub(crate) fn is_defaults(path: &Path) -> bool {
    service_name(path).eq_ignore_ascii_case(DEFAULTS)
}

/// Hidden files are editors' locks, and the inner workings of a Kubernetes volume.
fn is_policy(path: &Path) -> bool {
    (has_suffix(path, ".toml") || has_suffix(path, ".json"))
        && !OTHER_FILES.iter().any(|suffix| has_suffix(path, suffix))
        && !service_name(path).starts_with('.')
        && !path.is_dir()
}

/// The policy files in `folder`, by name. An empty path is the current folder.
pub(crate) fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(Path::new(".").join(folder))? {
        paths.push(folder.join(entry?.file_name()));
    }
    paths.retain(|path| is_policy(path));
    paths.sort();
    Ok(paths)
}

/// `file` after the defaults beside it, so that it means the same alone as it does in its folder.
pub(super) fn with_defaults(file: &Path) -> Vec<PathBuf> {
    // A pipe has no folder to list.
    let siblings = file.parent().and_then(|folder| list(folder).ok());
    let mut paths = siblings.unwrap_or_default();
    paths.retain(|path| is_defaults(path) && !is_defaults(file));
    paths.push(file.to_owned());
    paths
}

pub(crate) fn unreadable(path: &Path, error: &io::Error) -> Problem {
    Problem::error(format!("cannot be read: {error}")).in_file(path, None)
}

pub(crate) fn too_large(path: &Path) -> Problem {
    Problem::error("is larger than 1 MiB, the limit for a policy").in_file(path, None)
}

#[doc(hidden)]
pub fn read(path: &Path, problems: &mut Problems) -> Option<String> {
    let mut bytes = Vec::new();
    let read = File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let problem = match read {
        Err(error) => unreadable(path, &error),
        Ok(length) if length > MAX_FILE_BYTES => too_large(path),
        Ok(_) => match decode(&bytes) {
            Ok(text) => return Some(text),
            Err(line) => Problem::error("is not UTF-8 text")
                .suggesting(Some("save it with the encoding UTF-8"))
                .in_file(path, line),
        },
    };
    problems.push(problem);
    None
}

/// UTF-8, or the UTF-16 that Windows PowerShell writes. The error is the first bad line.
///
/// A byte order mark stays, so that the digest of a job's text is that of its file.
fn decode(bytes: &[u8]) -> Result<String, Option<usize>> {
    let encoding = Encoding::for_bom(bytes).map_or(UTF_8, |(encoding, _)| encoding);
    match encoding.decode_without_bom_handling(bytes) {
        (text, false) => Ok(text.into_owned()),
        (text, true) => {
            let bad = (text.lines()).position(|line| line.contains(char::REPLACEMENT_CHARACTER));
            Err(bad.map(|index| index + 1))
        }
    }
}
