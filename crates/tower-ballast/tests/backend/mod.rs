//! The scripted HTTP backend, for tests on paused time. Each test target includes it by its path.

#![allow(dead_code, reason = "each test target uses a part")]

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, sleep};
use tower::service_fn;
use tower::util::BoxCloneSyncService;
use tower_ballast::http::{Body, NotSent, Plain, plain};

/// A request, as the backend saw it.
#[derive(Clone, Debug)]
pub(crate) struct Visit {
    /// How many came before it.
    pub(crate) number: usize,
    /// Since the backend was made.
    pub(crate) at: Duration,
    pub(crate) node: String,
    pub(crate) target: String,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

/// How the backend answers one request.
#[derive(Clone)]
pub(crate) struct Reply {
    status: Result<u16, io::ErrorKind>,
    headers: HeaderMap,
    /// Without one, the body is the number of the visit. Clones share it, and it is sent once.
    body: Arc<Mutex<Option<Body>>>,
    /// `None` is never.
    head_after: Option<Duration>,
    body_after: Duration,
}

pub(crate) fn status(status: u16) -> Reply {
    Reply {
        status: Ok(status),
        headers: HeaderMap::new(),
        body: Arc::default(),
        head_after: Some(Duration::ZERO),
        body_after: Duration::ZERO,
    }
}

pub(crate) fn reply(code: u16, headers: &[(&str, &str)], body: impl Into<Body>) -> Reply {
    let mut reply = status(code);
    for (name, value) in headers {
        let name: http::HeaderName = name.parse().unwrap();
        reply.headers.append(name, value.parse().unwrap());
    }
    reply.body = Arc::new(Mutex::new(Some(body.into())));
    reply
}

pub(crate) fn fault(kind: io::ErrorKind) -> Reply {
    Reply {
        status: Err(kind),
        ..status(200)
    }
}

pub(crate) fn refused() -> Reply {
    fault(io::ErrorKind::ConnectionRefused)
}

pub(crate) fn hang() -> Reply {
    Reply {
        head_after: None,
        ..status(200)
    }
}

impl Reply {
    pub(crate) fn after(mut self, wait: Duration) -> Self {
        self.head_after = Some(wait);
        self
    }

    /// The backend is at work until this long after the head.
    pub(crate) fn body_after(mut self, wait: Duration) -> Self {
        self.body_after = wait;
        self
    }

    pub(crate) fn retry_after(mut self, seconds: u32) -> Self {
        self.headers.insert("retry-after", seconds.into());
        self
    }

    pub(crate) fn headers_mut(&mut self) -> &mut HeaderMap {
        &mut self.headers
    }

    async fn send(self, number: usize, working: Working) -> io::Result<Response<Body>> {
        match self.head_after {
            Some(Duration::ZERO) => {}
            Some(wait) => sleep(wait).await,
            None => std::future::pending().await,
        }
        let status = self.status.map_err(transport_error)?;
        let given = self.body.lock().unwrap().take();
        let mut body = given.unwrap_or_else(|| number.to_string().into());
        if !self.body_after.is_zero() {
            body = Body::new(StreamBody::new(futures_util::stream::once(async move {
                sleep(self.body_after).await;
                drop(working);
                body.bytes(usize::MAX).await.map(http_body::Frame::data)
            })));
        }
        let mut response = Response::builder().status(status).body(body).unwrap();
        *response.headers_mut() = self.headers;
        Ok(response)
    }
}

/// The error of an HTTP transport, which knows that a refused connection sent nothing.
fn transport_error(kind: io::ErrorKind) -> io::Error {
    match kind {
        io::ErrorKind::ConnectionRefused => {
            io::Error::new(kind, NotSent::new(io::Error::from(kind)))
        }
        _ => kind.into(),
    }
}

pub(crate) trait Script: Fn(&Visit) -> Reply + Send + Sync + 'static {}

impl<F: Fn(&Visit) -> Reply + Send + Sync + 'static> Script for F {}

pub(crate) type Upstream = Plain<BoxCloneSyncService<Request<Body>, Response<Body>, io::Error>>;

/// Stands for every node. It reads each request whole, and then answers as its script says.
#[derive(Clone)]
pub(crate) struct Backend {
    pub(crate) service: Upstream,
    visits: Log<Visit>,
    busy: Arc<Busy>,
}

impl Backend {
    pub(crate) fn new(script: impl Script) -> Self {
        let (visits, busy, began) = (Log::new(), Arc::<Busy>::default(), Instant::now());
        let shared = Arc::new((visits.clone(), busy.clone(), script));
        let service = service_fn(move |request: Request<Body>| {
            let shared = shared.clone();
            async move {
                let (visits, busy, script) = &*shared;
                let (head, body) = request.into_parts();
                let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
                let visit = Visit {
                    number: visits.count(),
                    at: began.elapsed(),
                    node: (head.uri.authority()).map_or_else(String::new, ToString::to_string),
                    target: (head.uri.path_and_query())
                        .map_or_else(String::new, ToString::to_string),
                    headers: head.headers,
                    body,
                };
                let number = visits.push(visit.clone());
                script(&visit).send(number, Working::begin(busy)).await
            }
        });
        Self {
            service: plain(BoxCloneSyncService::new(service)),
            visits,
            busy,
        }
    }

    pub(crate) fn visits(&self) -> Vec<Visit> {
        self.visits.all()
    }

    pub(crate) fn count(&self) -> usize {
        self.visits.count()
    }

    pub(crate) fn count_at(&self, node: &str) -> usize {
        self.visits().iter().filter(|it| it.node == node).count()
    }

    pub(crate) fn nodes(&self) -> Vec<String> {
        self.visits().into_iter().map(|it| it.node).collect()
    }

    pub(crate) fn targets(&self) -> Vec<String> {
        self.visits().into_iter().map(|it| it.target).collect()
    }

    pub(crate) fn millis(&self) -> Vec<u128> {
        self.visits().iter().map(|it| it.at.as_millis()).collect()
    }

    pub(crate) fn at_work(&self) -> usize {
        self.busy.now.load(SeqCst)
    }

    /// The most requests that it has had at once.
    pub(crate) fn most_at_work(&self) -> usize {
        self.busy.most.load(SeqCst)
    }
}

/// The service and the log of a backend whose script needs only the number of the visit.
pub(crate) fn upstream(
    script: impl Fn(usize) -> Reply + Send + Sync + 'static,
) -> (Upstream, Log<Visit>) {
    let backend = Backend::new(move |visit| script(visit.number));
    (backend.service, backend.visits)
}

#[derive(Default)]
struct Busy {
    now: AtomicUsize,
    most: AtomicUsize,
}

struct Working(Arc<Busy>);

impl Working {
    fn begin(busy: &Arc<Busy>) -> Self {
        let now = busy.now.fetch_add(1, SeqCst) + 1;
        busy.most.fetch_max(now, SeqCst);
        Self(busy.clone())
    }
}

impl Drop for Working {
    fn drop(&mut self) {
        self.0.now.fetch_sub(1, SeqCst);
    }
}

/// What a backend has been sent, shared with the test.
pub(crate) struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone> Log<T> {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// Adds an entry, and gives its index.
    pub(crate) fn push(&self, entry: T) -> usize {
        let mut entries = self.0.lock().unwrap();
        entries.push(entry);
        entries.len() - 1
    }

    pub(crate) fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.0.lock().unwrap().len()
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}
