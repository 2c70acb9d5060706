//! One line of JSON for each request. It holds no query, header, body, key or subject.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Context as _;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, Method, Request, Response, Uri};
use hyper::body::{Bytes, Frame};
use serde::{Serialize, Serializer};
use sha2::{Digest, Sha256};
use tokio::time::Instant;
use tower_ballast::credential::path_for_logs;
use tower_ballast::http::{Body, Replayed};
use tower_ballast::{Context, Report, Served};

use super::caller::Caller;
use super::headers::{ATTEMPTS, EFFECT, GRPC_STATUS, IDEMPOTENCY_KEY};
use crate::{Error, LogQueue};

const NAME: &str = "access log";
const USUAL_LINE_BYTES: usize = 512;

/// Writes a line of JSON for each request, without ever making one wait.
#[derive(Clone, Debug)]
pub struct AccessLog {
    lines: LogQueue,
    must_reopen: Arc<AtomicBool>,
}

impl AccessLog {
    /// Appends to `path`, or writes to standard output if that is `-`.
    pub fn open(path: &Path) -> Result<Self, Error> {
        Self::start(path).map_err(Error)
    }

    fn start(path: &Path) -> anyhow::Result<Self> {
        let must_reopen = Arc::new(AtomicBool::new(false));
        let lines = if path == "-" {
            LogQueue::start(NAME, io::stdout())?
        } else {
            let file = append_to(path)
                .with_context(|| format!("cannot write --access-log {}", path.display()))?;
            let (path, must_reopen) = (path.to_owned(), must_reopen.clone());
            LogQueue::start(
                NAME,
                Rotated {
                    file,
                    path,
                    must_reopen,
                },
            )?
        };
        Ok(AccessLog { lines, must_reopen })
    }

    /// Later lines go to whatever file the path names then.
    pub fn reopen(&self) {
        self.must_reopen.store(true, Ordering::Relaxed);
    }

    /// Waits briefly for the last lines to be written.
    pub fn finish(&self) {
        self.lines.finish();
    }

    pub(crate) fn begin<B>(&self, request: &Request<B>, caller: &Caller) -> Box<Entry> {
        Box::new(Entry {
            lines: self.lines.clone(),
            started: Instant::now(),
            cancelled: Arc::default(),
            time: jiff::Timestamp::now(),
            caller: caller.address(),
            service: None,
            endpoint: Answerer::Nobody,
            run_id: None,
            method: request.method().clone(),
            path: path_for_logs(request.uri().path()).into_owned(),
            key_digest: key_digest(request.headers()),
            status: None,
            grpc_status: None,
            attempts: None,
            effect: None,
            response_bytes: 0,
            duration_ms: 0.0,
            waited_ms: 0.0,
            ending: Ending::Abandoned,
        })
    }
}

/// The start of the key's SHA-256, which ties its repeats together and does not give it away.
fn key_digest(headers: &HeaderMap) -> Option<String> {
    let key = headers.get(IDEMPOTENCY_KEY)?.as_bytes().trim_ascii();
    let unquoted = key
        .strip_prefix(b"\"")
        .and_then(|key| key.strip_suffix(b"\""));
    Some(hex::encode(&Sha256::digest(unquoted.unwrap_or(key))[..8]))
}

fn append_to(path: &Path) -> io::Result<File> {
    File::options().create(true).append(true).open(path)
}

struct Rotated {
    file: File,
    path: PathBuf,
    must_reopen: Arc<AtomicBool>,
}

impl Write for Rotated {
    /// Writes all of `lines` to one file.
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        if self.must_reopen.swap(false, Ordering::Relaxed) {
            match append_to(&self.path) {
                Ok(file) => self.file = file,
                Err(error) => {
                    tracing::warn!(%error, "cannot reopen the {NAME}, so the old file stays in use")
                }
            }
        }
        self.file.write_all(lines).map(|()| lines.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Ending {
    Complete,
    /// The upstream broke off, or ran out of time.
    Cut,
    /// The caller hung up, or stopped reading.
    Abandoned,
}

/// Where the name of a call's endpoint is to be found. Keeping that is cheaper than copying the name.
#[derive(Debug)]
enum Answerer {
    Nobody,
    Upstream(Authority),
    Chosen(tower_ballast::Endpoint),
    Reported(Report),
}

impl Serialize for Answerer {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let name = match self {
            Self::Nobody => None,
            Self::Upstream(authority) => Some(authority.as_str()),
            Self::Chosen(endpoint) => Some(endpoint.node()),
            Self::Reported(report) => report.endpoint(),
        };
        name.serialize(to)
    }
}

fn millis(time: Duration) -> f64 {
    time.as_micros() as f64 / 1e3
}

/// It is written when it is dropped.
#[derive(Debug, Serialize)]
pub(crate) struct Entry {
    #[serde(skip)]
    lines: LogQueue,
    #[serde(skip)]
    started: Instant,
    /// The account of a call whose caller hung up before the response.
    #[serde(skip)]
    cancelled: Arc<OnceLock<Report>>,
    time: jiff::Timestamp,
    #[serde(serialize_with = "text")]
    caller: Arc<str>,
    #[serde(serialize_with = "optional_text")]
    service: Option<Arc<str>>,
    endpoint: Answerer,
    run_id: Option<String>,
    #[serde(serialize_with = "text")]
    method: Method,
    path: String,
    key_digest: Option<String>,
    status: Option<u16>,
    grpc_status: Option<u32>,
    attempts: Option<u32>,
    effect: Option<String>,
    response_bytes: u64,
    duration_ms: f64,
    waited_ms: f64,
    ending: Ending,
}

fn text<S: Serializer>(value: &impl AsRef<str>, to: S) -> Result<S::Ok, S::Error> {
    value.as_ref().serialize(to)
}

fn optional_text<S: Serializer>(value: &Option<Arc<str>>, to: S) -> Result<S::Ok, S::Error> {
    value.as_deref().serialize(to)
}

fn field<T: std::str::FromStr>(headers: &HeaderMap, name: HeaderName) -> Option<T> {
    headers.get(name)?.to_str().ok()?.parse().ok()
}

impl Entry {
    /// Gives the context to make the call in.
    pub(crate) fn routed(
        &mut self,
        service: &Arc<str>,
        upstream: &Uri,
        context: Context,
    ) -> Context {
        self.endpoint =
            (upstream.authority().cloned()).map_or(Answerer::Nobody, Answerer::Upstream);
        self.service = Some(service.clone());
        self.run_id = context.run_id().map(ToString::to_string);
        let cancelled = self.cancelled.clone();
        context.on_cancel(move |report| drop(cancelled.set(report.clone())))
    }

    /// Takes the endpoint and the wait from what the stack has returned.
    pub(crate) fn returned(&mut self, result: &Result<Response<Body>, tower_ballast::Error>) {
        let facts = match result {
            Ok(response) => response.extensions(),
            Err(error) => return self.reported(error.report().clone()),
        };
        if let Some(report) = facts.get::<Report>() {
            self.reported(report.clone());
        } else if facts.get::<Replayed>().is_some() {
            self.endpoint = Answerer::Nobody;
        } else if let Some(served) = facts.get::<Served>() {
            self.waited_ms = millis(served.waited());
            if let Some(endpoint) = served.endpoint() {
                self.endpoint = Answerer::Chosen(endpoint.clone());
            }
        }
    }

    /// The proxy has refused the request itself.
    pub(crate) fn unsent(&mut self) {
        self.endpoint = Answerer::Nobody;
    }

    fn reported(&mut self, report: Report) {
        self.waited_ms = millis(report.waited());
        self.endpoint = Answerer::Reported(report);
    }

    pub(crate) fn answered<B>(&mut self, response: &Response<B>) {
        self.status = Some(response.status().as_u16());
        self.grpc_status = field(response.headers(), GRPC_STATUS);
        self.attempts = field(response.headers(), ATTEMPTS);
        self.effect = field(response.headers(), EFFECT);
        if self.method == Method::HEAD {
            self.ended(Ending::Complete);
        }
    }

    pub(crate) fn passed(&mut self, frame: &Frame<Bytes>) {
        self.response_bytes += frame.data_ref().map_or(0, Bytes::len) as u64;
        if let Some(trailers) = frame.trailers_ref() {
            self.grpc_status = field(trailers, GRPC_STATUS);
            self.ended(Ending::Complete);
        }
    }

    /// The first ending stands.
    pub(crate) fn ended(&mut self, ending: Ending) {
        if self.ending == Ending::Abandoned {
            self.ending = ending;
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        if let Some(report) = self.cancelled.get().cloned() {
            self.attempts = Some(report.attempts());
            self.effect = Some(report.effect().as_str().to_owned());
            self.reported(report);
        }
        self.duration_ms = millis(self.started.elapsed());
        let mut line = Vec::with_capacity(USUAL_LINE_BYTES);
        if serde_json::to_writer(&mut line, self).is_ok() {
            line.push(b'\n');
            self.lines.push(&line);
        }
    }
}
