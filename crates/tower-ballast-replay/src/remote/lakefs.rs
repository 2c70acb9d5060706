//! The part of the lakeFS REST API that jobs use. Every request here is safe to repeat.

use std::{path::Path, sync::OnceLock};

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, StatusCode};
use http_body_util::{BodyStream, StreamBody};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tower_ballast::http::{Body, ReplayBody};
use url::Url;

use super::{
    http::{Fault, Http},
    settings::{Env, once, required},
    transfer::Transfer,
};
use crate::{
    error::{Error, Result},
    files::MAX_FILES,
    job::{Source, relative_path},
};

const PAGE: &str = "1000";
/// The most that S3 takes in one request.
const MAX_SINGLE_PUT: u64 = 5_000_000_000;

pub(super) struct Lakefs<'a> {
    http: &'a Http,
    base: Url,
    pub(super) repository: &'a str,
}

#[derive(Deserialize)]
struct Commit {
    id: String,
}

#[derive(Deserialize)]
struct Listing {
    results: Vec<Object>,
    pagination: Pagination,
}

#[derive(Deserialize)]
struct Object {
    path: String,
    size_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Pagination {
    has_more: bool,
    next_offset: String,
}

impl<'a> Lakefs<'a> {
    /// Configured by the variables that `lakectl` reads.
    pub(super) fn new(
        client: &'a OnceLock<Result<Http>>,
        env: &Env,
        repository: &'a str,
    ) -> Result<Self> {
        let setting = |name| required(env, name, "lakeFS");
        let endpoint = setting("LAKECTL_SERVER_ENDPOINT_URL")?
            .trim_end_matches('/')
            .trim_end_matches("/api/v1");
        let base = Url::parse(&format!("{endpoint}/api/v1/repositories/{repository}")).ok();
        let base = base.filter(|url| matches!(url.scheme(), "http" | "https"));
        let login = format!(
            "{}:{}",
            setting("LAKECTL_CREDENTIALS_ACCESS_KEY_ID")?,
            setting("LAKECTL_CREDENTIALS_SECRET_ACCESS_KEY")?
        );
        let authorization = format!("Basic {}", BASE64_STANDARD.encode(login));
        Ok(Self {
            http: once(client, || Http::new("lakefs", env, Some(authorization)))?,
            base: base.ok_or_else(|| {
                Error::usage("LAKECTL_SERVER_ENDPOINT_URL is not an http(s) address")
            })?,
            repository,
        })
    }

    fn url(&self, route: &[&str], query: &[(&str, &str)]) -> Url {
        let mut url = self.base.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(route);
        }
        if !query.is_empty() {
            url.query_pairs_mut().extend_pairs(query);
        }
        url
    }

    async fn get<T: DeserializeOwned>(&self, route: &[&str], query: &[(&str, &str)]) -> Result<T> {
        parse(
            &self
                .http
                .send(Method::GET, &self.url(route, query), None)
                .await?,
        )
    }

    async fn post(&self, route: &[&str], body: Value) -> Result<Vec<u8>, Fault> {
        self.http
            .send(
                Method::POST,
                &self.url(route, &[]),
                Some(("application/json", body.to_string().into())),
            )
            .await
    }

    /// The commit that a branch, tag or id stands for now.
    pub(super) async fn resolve(&self, reference: &str) -> Result<String> {
        Ok(self.get::<Commit>(&["commits", reference], &[]).await?.id)
    }

    /// One of the branch's uncommitted changes, if it has any.
    pub(super) async fn uncommitted(&self, branch: &str) -> Result<Option<String>> {
        let changes: Listing = self
            .get(&["branches", branch, "diff"], &[("amount", "1")])
            .await?;
        Ok(changes.results.into_iter().next().map(|change| change.path))
    }

    pub(super) async fn list(&self, reference: &str, prefix: &str) -> Result<Vec<String>> {
        let (mut paths, mut after) = (Vec::new(), String::new());
        loop {
            let query = [("prefix", prefix), ("after", &after), ("amount", PAGE)];
            let Listing {
                results,
                pagination,
            } = self
                .get(&["refs", reference, "objects", "ls"], &query)
                .await?;
            let stuck = results.is_empty() || pagination.next_offset == after;
            paths.extend(results.into_iter().map(|object| object.path));
            if paths.len() > MAX_FILES {
                return Err(Error::refused(format_args!(
                    "it has over {MAX_FILES} objects"
                )));
            }
            match pagination.has_more {
                false => return Ok(paths),
                true if stuck => {
                    return Err(Error::unavailable(
                        "lakeFS promises another page, but does not move on",
                    ));
                }
                true => after = pagination.next_offset,
            }
        }
    }

    /// The object at `path`, or with a final slash those under it, once `commit` has proved to be one.
    pub(super) async fn frozen_files(
        &self,
        commit: &str,
        path: &str,
    ) -> Result<Vec<(String, Source)>> {
        // No reply says what kind of ref it resolved, and a branch's name may be all hex.
        if self.resolve(commit).await? != commit {
            return Err(Error::refused(
                "this ref is a branch or tag, and so mutable; give a commit's id",
            ));
        }
        let source = |path: String| Source::Lakefs {
            repository: self.repository.into(),
            commit: commit.into(),
            path,
        };
        if !path.is_empty() && !path.ends_with('/') {
            return Ok(vec![(String::new(), source(path.into()))]);
        }
        let mut files = Vec::new();
        // An object whose name ends in a slash only marks a folder.
        for object in self
            .list(commit, path)
            .await?
            .into_iter()
            .filter(|object| !object.ends_with('/'))
        {
            match object
                .strip_prefix(path)
                .filter(|name| relative_path(name).as_deref() == Ok(name))
            {
                Some(name) => files.push((name.into(), source(object.clone()))),
                None => {
                    return Err(Error::refused(format_args!(
                        "object {object:?} cannot be a file in the input's folder"
                    )));
                }
            }
        }
        if files.is_empty() {
            Err(Error::refused("it is missing: no object has this prefix"))
        } else {
            Ok(files)
        }
    }

    pub(super) async fn download(
        &self,
        reference: &str,
        path: &str,
        to: &Path,
    ) -> Result<Transfer> {
        let url = self.url(&["refs", reference, "objects"], &[("path", path)]);
        self.http.download(&url, to).await
    }

    /// A small object, if it exists.
    pub(super) async fn read<T: DeserializeOwned>(
        &self,
        reference: &str,
        path: &str,
    ) -> Result<Option<T>> {
        let url = self.url(&["refs", reference, "objects"], &[("path", path)]);
        unless(
            StatusCode::NOT_FOUND,
            self.http.send(Method::GET, &url, None).await,
        )?
        .map(|bytes| parse(&bytes))
        .transpose()
    }

    /// The name must be the caller's alone, since finding it taken counts as success.
    pub(super) async fn create_branch(&self, name: &str, source: &str) -> Result<()> {
        unless(
            StatusCode::CONFLICT,
            self.post(&["branches"], json!({ "name": name, "source": source }))
                .await,
        )
        .map(drop)
    }

    /// Deletes an object of the branch, or with no `path` the branch itself.
    pub(super) async fn delete(&self, branch: &str, path: Option<&str>) -> Result<()> {
        let url = match path {
            Some(path) => self.url(&["branches", branch, "objects"], &[("path", path)]),
            None => self.url(&["branches", branch], &[]),
        };
        unless(
            StatusCode::NOT_FOUND,
            self.http.send(Method::DELETE, &url, None).await,
        )
        .map(drop)
    }

    pub(super) async fn upload(
        &self,
        branch: &str,
        path: &str,
        body: Body,
        size: u64,
    ) -> Result<()> {
        let url = self.url(&["branches", branch, "objects"], &[("path", path)]);
        let body = ("application/octet-stream", for_upload(body, size));
        let stored: Object = parse(&self.http.send(Method::POST, &url, Some(body)).await?)?;
        match stored.size_bytes {
            Some(found) if found != size => Err(Error::unavailable(format_args!(
                "lakeFS stored {found} of the {size} bytes of {path}"
            ))),
            _ => Ok(()),
        }
    }

    /// With `allow_empty`, a commit that is sent again after a lost reply is harmless.
    pub(super) async fn commit(&self, branch: &str, message: &str) -> Result<String> {
        let body = json!({ "message": message, "allow_empty": true });
        Ok(parse::<Commit>(&self.post(&["branches", branch, "commits"], body).await?)?.id)
    }

    pub(super) async fn merge(&self, source: &str, branch: &str, message: &str) -> Result<()> {
        let route = ["refs", source, "merge", branch];
        match self.post(&route, json!({ "message": message })).await {
            // This reply comes without a message.
            Err(fault) if fault.status == Some(StatusCode::CONFLICT) => {
                Err(Error::from(fault).about("somebody changed the same objects meanwhile"))
            }
            result => Ok(result.map(drop)?),
        }
    }
}

/// lakeFS hands a body of known length to S3 in one request, and only any other in parts.
fn for_upload(mut file: Body, size: u64) -> Body {
    if size <= MAX_SINGLE_PUT {
        return file;
    }
    let saved = file.save(0);
    Body::reopenable(None, move || {
        let file = Body::restore(&saved).expect("a file can be opened again");
        Body::new(StreamBody::new(BodyStream::new(file)))
    })
}

fn unless(harmless: StatusCode, result: Result<Vec<u8>, Fault>) -> Result<Option<Vec<u8>>> {
    match result {
        Err(fault) if fault.status == Some(harmless) => Ok(None),
        result => Ok(Some(result?)),
    }
}

fn parse<T: DeserializeOwned>(reply: &[u8]) -> Result<T> {
    serde_json::from_slice(reply).map_err(|error| {
        Error::unavailable(format_args!("lakeFS sent an unexpected reply: {error}"))
    })
}

#[cfg(test)]
mod tests {
    use axum::body::HttpBody;

    use super::*;

    #[tokio::test]
    async fn a_file_too_large_for_one_put_has_no_length_on_any_attempt() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "data").unwrap();
        for (size, length) in [(4, Some(4)), (6 << 30, None)] {
            let saved = for_upload(Body::file(file.path()).await.unwrap(), size).save(0);
            for _attempt in 0..2 {
                let body = Body::restore(&saved).unwrap();
                assert_eq!(body.size_hint().exact(), length);
                assert_eq!(body.bytes(4).await.unwrap(), "data");
            }
        }
    }
}
