//! A stand-in for lakeFS, in memory, whose every exchange is held to the contract. It is not lakeFS.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{
    Router,
    body::Bytes,
    http::{HeaderMap, Method, StatusCode, Uri},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};

use crate::{lakefs_contract::Operation, lakefs_scenario::Lake};

/// Far below the real limit, so that every listing has pages.
const PAGE: usize = 2;

type Objects = BTreeMap<String, Vec<u8>>;
type Reply = (u16, Option<(&'static str, Vec<u8>)>);

#[derive(Default)]
pub(crate) struct Repository {
    /// Each commit's parents and objects.
    commits: HashMap<String, (Vec<String>, Objects)>,
    /// Each branch's commit, and its objects with uncommitted changes.
    pub(crate) branches: BTreeMap<String, (String, Objects)>,
    /// Operations whose next call is applied, and then answered with 500.
    pub(crate) lose_reply: BTreeSet<&'static str>,
    /// Committed to `main` just before the next merge, as by another publisher.
    pub(crate) rival: Option<Objects>,
    pub(crate) further_pages: usize,
    violations: Vec<String>,
}

pub(crate) struct Double {
    pub(crate) lake: Lake,
    repository: Arc<Mutex<Repository>>,
}

impl Double {
    pub(crate) async fn start() -> Self {
        let mut repository = Repository::default();
        repository.commit("main", Vec::new(), Objects::new());
        let repository = Arc::new(Mutex::new(repository));
        let shared = repository.clone();
        let serve = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
            let mut repository = shared.lock().unwrap();
            repository
                .exchange(&method, &uri, &headers, &body)
                .unwrap_or_else(|violation| {
                    repository
                        .violations
                        .push(format!("{method} {uri}: {violation}"));
                    StatusCode::NOT_IMPLEMENTED.into_response()
                })
        };
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
        Self {
            lake: Lake {
                url,
                key: "key".into(),
                secret: "secret".into(),
                repository: "weather".into(),
            },
            repository,
        }
    }

    /// Also fails the test if any exchange so far broke the contract.
    pub(crate) fn repository(&self) -> MutexGuard<'_, Repository> {
        let repository = self.repository.lock().unwrap();
        assert_eq!(repository.violations, [""; 0]);
        repository
    }
}

fn reply(status: u16, body: Value) -> Reply {
    (status, Some(("application/json", body.to_string().into())))
}

fn error(status: u16, message: &str) -> Reply {
    reply(status, json!({ "message": message }))
}

fn stats(path: &str, bytes: &[u8]) -> Value {
    json!({ "path": path, "path_type": "object", "physical_address": "mem://", "checksum": "", "mtime": 0, "size_bytes": bytes.len() })
}

impl Repository {
    fn exchange(
        &mut self,
        method: &Method,
        uri: &Uri,
        headers: &HeaderMap,
        body: &[u8],
    ) -> Result<Response, String> {
        let operation = Operation::find(method.as_str(), uri.path())?;
        let query = url::form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes())
            .into_owned()
            .collect();
        operation.check_request(
            &query,
            headers
                .get("content-type")
                .map(|kind| (kind.to_str().unwrap(), body)),
        )?;
        let mut answer = match headers.get("authorization") {
            Some(given) if given == "Basic a2V5OnNlY3JldA==" => self
                .apply(&operation, &query, body)
                .unwrap_or_else(|| error(404, "not found")),
            _ => error(401, "error authenticating request"),
        };
        if self.lose_reply.remove(operation.id) {
            answer = error(500, "the reply was lost");
        }
        let (status, content) = answer;
        operation.check_reply(
            status,
            content
                .as_ref()
                .map(|(kind, bytes)| (*kind, bytes.as_slice())),
        )?;
        let status = StatusCode::from_u16(status).unwrap();
        Ok(content.map_or_else(
            || status.into_response(),
            |(kind, bytes)| (status, [("content-type", kind)], bytes).into_response(),
        ))
    }

    fn apply(
        &mut self,
        operation: &Operation,
        query: &BTreeMap<String, String>,
        body: &[u8],
    ) -> Option<Reply> {
        let given = |name| query.get(name).map_or("", String::as_str);
        let request: Value = serde_json::from_slice(body).unwrap_or_default();
        let name = operation.arguments.get(1).map_or("", String::as_str);
        Some(match operation.id {
            "getCommit" => reply(200, self.described(&self.resolve(name)?.0)),
            "getObject" => (
                200,
                Some((
                    "application/octet-stream",
                    self.resolve(name)?.1.get(given("path"))?.clone(),
                )),
            ),
            "listObjects" => {
                let objects = self.resolve(name)?.1;
                let rest: Vec<_> = objects
                    .iter()
                    .filter(|(path, _)| {
                        path.starts_with(given("prefix")) && path.as_str() > given("after")
                    })
                    .collect();
                let (page, has_more) = (&rest[..rest.len().min(PAGE)], rest.len() > PAGE);
                self.further_pages += usize::from(has_more);
                let next = page
                    .last()
                    .filter(|_| has_more)
                    .map_or("", |(path, _)| path);
                let pagination = json!({ "has_more": has_more, "next_offset": next, "results": page.len(), "max_per_page": PAGE });
                reply(
                    200,
                    json!({ "pagination": pagination, "results": page.iter().map(|(path, bytes)| stats(path, bytes)).collect::<Value>() }),
                )
            }
            "diffBranch" => {
                let changes = self.uncommitted(name)?.into_iter().take(1);
                let changes: Vec<_> = changes
                    .map(|path| json!({ "type": "changed", "path": path, "path_type": "object" }))
                    .collect();
                let pagination = json!({ "has_more": false, "next_offset": "", "results": changes.len(), "max_per_page": PAGE });
                reply(200, json!({ "pagination": pagination, "results": changes }))
            }
            "createBranch" if self.branches.contains_key(request["name"].as_str()?) => {
                error(409, "branch already exists: not unique")
            }
            "createBranch"
                if !request["name"]
                    .as_str()?
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_".contains(c)) =>
            {
                error(400, "bad name")
            }
            "createBranch" => {
                let source = self.resolve(request["source"].as_str()?)?.0;
                self.branches
                    .insert(request["name"].as_str()?.into(), self.resolve(&source)?);
                (201, Some(("text/html", source.into())))
            }
            "deleteBranch" => self.branches.remove(name).map(|_| (204, None))?,
            // Whether or not it is there.
            "deleteObject" => {
                self.branches.get_mut(name)?.1.remove(given("path"));
                (204, None)
            }
            "uploadObject" => {
                self.branches
                    .get_mut(name)?
                    .1
                    .insert(given("path").into(), body.into());
                reply(201, stats(given("path"), body))
            }
            "commit" => match self.branches.get(name)?.clone() {
                (head, objects)
                    if objects == self.commits[&head].1 && request["allow_empty"] != true =>
                {
                    error(400, "commit: no changes")
                }
                (head, objects) => {
                    let id = self.commit(name, vec![head], objects);
                    reply(201, self.described(&id))
                }
            },
            "mergeIntoBranch" => self.merge(name, &operation.arguments[2])?,
            other => error(501, other),
        })
    }

    fn resolve(&self, reference: &str) -> Option<(String, Objects)> {
        let commit = self
            .commits
            .get(reference)
            .map(|(_, objects)| (reference.into(), objects.clone()));
        commit.or_else(|| self.branches.get(reference).cloned())
    }

    fn uncommitted(&self, branch: &str) -> Option<BTreeSet<&String>> {
        let (head, now) = self.branches.get(branch)?;
        let then = &self.commits[head].1;
        let paths = now.keys().chain(then.keys());
        Some(
            paths
                .filter(|path| now.get(*path) != then.get(*path))
                .collect(),
        )
    }

    fn described(&self, id: &str) -> Value {
        json!({ "id": id, "parents": self.commits[id].0, "committer": "test", "message": "", "creation_date": 0, "meta_range_id": "" })
    }

    pub(crate) fn commit(
        &mut self,
        branch: &str,
        parents: Vec<String>,
        objects: Objects,
    ) -> String {
        let id = format!("{:064x}", self.commits.len() + 1);
        self.commits.insert(id.clone(), (parents, objects.clone()));
        self.branches.insert(branch.into(), (id.clone(), objects));
        id
    }

    fn ancestors(&self, id: &str) -> BTreeSet<String> {
        self.commits[id]
            .0
            .iter()
            .flat_map(|parent| self.ancestors(parent))
            .chain([id.into()])
            .collect()
    }

    fn merge(&mut self, source: &str, branch: &str) -> Option<Reply> {
        if let Some(objects) = self.rival.take() {
            self.commit(branch, vec![self.resolve(branch)?.0], objects);
        }
        if !self.uncommitted(branch)?.is_empty() {
            return Some(error(400, "uncommitted changes (dirty branch)"));
        }
        let ((theirs, incoming), (ours, mut merged)) =
            (self.resolve(source)?, self.resolve(branch)?);
        // Ids count up, so the greatest shared one is the nearest.
        let base = self
            .ancestors(&theirs)
            .intersection(&self.ancestors(&ours))
            .max()?
            .clone();
        let base = &self.commits[&base].1;
        if *base == incoming {
            return Some(error(400, &format!("update branch {branch}: no changes")));
        }
        for path in base
            .keys()
            .chain(incoming.keys())
            .filter(|path| base.get(*path) != incoming.get(*path))
        {
            if merged.get(path) != base.get(path) && merged.get(path) != incoming.get(path) {
                return Some(reply(409, json!({ "reference": "" })));
            }
            merged.remove(path);
            merged.extend(
                incoming
                    .get(path)
                    .map(|bytes| (path.clone(), bytes.clone())),
            );
        }
        Some(reply(
            200,
            json!({ "reference": self.commit(branch, vec![ours, theirs], merged) }),
        ))
    }
}
