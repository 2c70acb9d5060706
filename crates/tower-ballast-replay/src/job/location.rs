//! Where inputs come from and outputs go, and which spellings of them are frozen and safe.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use url::Url;

use crate::blobs::is_sha256;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Source {
    /// Within the job's folder.
    Path(String),
    /// Anywhere, named on purpose by a `file://` URI.
    File(PathBuf),
    S3 {
        bucket: String,
        key: String,
        version: Option<String>,
    },
    Lakefs {
        repository: String,
        commit: String,
        path: String,
    },
    Http(String),
}

impl Source {
    /// Reads a URI that always gives the same bytes. With `checksummed`, a checksum sees to that.
    pub(crate) fn from_uri(uri: &str, checksummed: bool) -> Result<Self, String> {
        let (scheme, rest) = uri
            .split_once("://")
            .ok_or("not a URI; for a local file, use `path`")?;
        match scheme.to_ascii_lowercase().as_str() {
            "file" => file_path(uri).map(Self::File),
            "s3" => s3_object(rest, checksummed),
            "lakefs" => lakefs_object(rest),
            "http" | "https" if !checksummed => {
                Err("a web address is mutable; pin its content with `sha256`".into())
            }
            "http" | "https" => match Url::parse(uri) {
                Ok(url) if url.password().is_some() => Err(
                    "the address holds a password, which would be recorded; leave it out".into(),
                ),
                Ok(url) => Ok(Self::Http(url.into())),
                Err(error) => Err(format!("not a valid address: {error}")),
            },
            other => Err(format!(
                "`{other}://` is not supported; use s3, lakefs, https or file"
            )),
        }
    }

    /// A local source's path, and the folder that it may not leave.
    pub(crate) fn place<'a>(&self, job_folder: &'a Path) -> Option<(PathBuf, &'a Path)> {
        match self {
            Self::Path(path) => Some((job_folder.join(path), job_folder)),
            Self::File(path) => Some((path.clone(), Path::new("/"))),
            _ => None,
        }
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Self::Path(_) | Self::File(_))
    }
}

fn s3_object(rest: &str, checksummed: bool) -> Result<Source, String> {
    let (object, version) = match rest.rsplit_once("?versionId=") {
        Some((object, version)) => (
            object,
            Some(percent_decode_str(version).decode_utf8_lossy().into_owned()),
        ),
        None => (rest, None),
    };
    let (bucket, key) = object
        .split_once('/')
        .filter(|(bucket, key)| !bucket.is_empty() && !key.is_empty())
        .ok_or("expected s3://BUCKET/KEY?versionId=VERSION")?;
    match version.as_deref() {
        None | Some("") if !checksummed => Err("a bare S3 key is mutable; add `?versionId=VERSION`".into()),
        Some("null") if !checksummed => {
            Err("the `null` version is mutable; turn on the bucket's versioning and upload the object again".into())
        }
        _ => Ok(Source::S3 { bucket: bucket.into(), key: key.into(), version: version.filter(|v| !v.is_empty()) }),
    }
}

fn lakefs_object(rest: &str) -> Result<Source, String> {
    let (repository, reference, path) =
        lakefs_parts(rest).ok_or("expected lakefs://REPOSITORY/COMMIT/PATH")?;
    if is_sha256(reference) {
        let commit = reference.to_ascii_lowercase();
        Ok(Source::Lakefs {
            repository: repository.into(),
            commit,
            path: path.into(),
        })
    } else if reference.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        Err(format!(
            "`{reference}` is ambiguous: it may be a branch, a tag or part of a commit id; give all 64 digits"
        ))
    } else {
        Err(format!(
            "`{reference}` is mutable, as every branch and tag is; give the commit's 64-digit id"
        ))
    }
}

fn lakefs_parts(rest: &str) -> Option<(&str, &str, &str)> {
    let mut parts = rest.splitn(3, '/');
    let repository = parts.next().filter(|name| is_name(name))?;
    let reference = parts.next().filter(|reference| !reference.is_empty())?;
    Some((repository, reference, parts.next().unwrap_or_default()))
}

fn file_path(uri: &str) -> Result<PathBuf, String> {
    Url::parse(uri)
        .ok()
        .and_then(|url| url.to_file_path().ok())
        .filter(|path| path.to_str().is_some())
        .ok_or_else(|| "expected file:///ABSOLUTE/PATH".into())
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Path(path) => f.write_str(path),
            Self::File(path) => write!(f, "file://{}", path.display()),
            Self::S3 {
                bucket,
                key,
                version: None,
            } => write!(f, "s3://{bucket}/{key}"),
            Self::S3 {
                bucket,
                key,
                version: Some(id),
            } => write!(f, "s3://{bucket}/{key}?versionId={id}"),
            Self::Lakefs {
                repository,
                commit,
                path,
            } => write!(f, "lakefs://{repository}/{commit}/{path}"),
            // A query may hold a signature.
            Self::Http(url) => f.write_str(url.split('?').next().unwrap_or(url)),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Target {
    Folder(PathBuf),
    S3 {
        bucket: String,
        prefix: String,
    },
    Lakefs {
        repository: String,
        branch: String,
        prefix: String,
    },
}

impl Target {
    pub(crate) fn parse(to: &str, job_folder: &Path) -> Result<Self, String> {
        let Some((scheme, rest)) = to.split_once("://") else {
            return match to.strip_prefix('/') {
                Some(absolute) => {
                    relative_path(absolute).map(|path| Self::Folder(format!("/{path}").into()))
                }
                None => relative_path(to).map(|path| Self::Folder(job_folder.join(path))),
            };
        };
        match scheme.to_ascii_lowercase().as_str() {
            "file" => file_path(to).map(|path| Self::Folder(path.components().collect())),
            "s3" => {
                let (bucket, prefix) = rest
                    .split_once('/')
                    .filter(|(bucket, _)| !bucket.is_empty())
                    .ok_or("expected s3://BUCKET/PREFIX")?;
                Ok(Self::S3 {
                    bucket: bucket.into(),
                    prefix: relative_path(prefix)?,
                })
            }
            "lakefs" => {
                let (repository, branch, prefix) = lakefs_parts(rest)
                    .filter(|(_, branch, prefix)| {
                        is_name(branch) && !is_sha256(branch) && !prefix.is_empty()
                    })
                    .ok_or("expected lakefs://REPOSITORY/BRANCH/PREFIX")?;
                Ok(Self::Lakefs {
                    repository: repository.into(),
                    branch: branch.into(),
                    prefix: relative_path(prefix)?,
                })
            }
            other => Err(format!(
                "`{other}://` is not supported; use a folder, s3 or lakefs"
            )),
        }
    }

    /// The parallel place where a replay's outputs go.
    pub(crate) fn for_replay(&self, replay_id: &str) -> Self {
        let beside = |place: &dyn fmt::Display| format!("{place}.replays/{replay_id}");
        match self {
            Self::Folder(folder) => Self::Folder(beside(&folder.display()).into()),
            Self::S3 { bucket, prefix } => Self::S3 {
                bucket: bucket.clone(),
                prefix: beside(prefix),
            },
            Self::Lakefs {
                repository, prefix, ..
            } => Self::Lakefs {
                repository: repository.clone(),
                branch: format!("replay-{replay_id}"),
                prefix: prefix.clone(),
            },
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
            Self::Lakefs {
                repository,
                branch,
                prefix,
            } => write!(f, "lakefs://{repository}/{branch}/{prefix}"),
        }
    }
}

/// Whether `name` can be a file name on any system and in any URI.
pub(crate) fn is_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && !name.starts_with(['.', '-'])
        && name
            .chars()
            .all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '.'))
}

/// The plain form of a path that stays inside the folder that it is relative to.
pub(crate) fn relative_path(path: &str) -> Result<String, String> {
    if path.contains('\\') {
        return Err(format!(
            "`{path}` has a backslash; separate folders with `/`"
        ));
    }
    if path.chars().any(char::is_control) {
        return Err(format!("{path:?} has a control character"));
    }
    let escapes = || format!("`{path}` escapes its folder");
    if path.starts_with('/') {
        return Err(escapes());
    }
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop().ok_or_else(escapes)?),
            name => parts.push(name),
        }
    }
    if parts.is_empty() {
        return Err(format!(
            "`{path}` is the whole folder; name a file or folder inside it"
        ));
    }
    Ok(parts.join("/"))
}
