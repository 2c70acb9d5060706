//! Requests, bodies and clients for the scripted backend, and a plain service for tests without HTTP.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneService;
use tower::{Layer, service_fn};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Error, Failure, FnProtocol, Names, Policies, Repeat, ServicePolicy};

pub(crate) use crate::backend::{Log, Reply, Upstream, Visit, reply, upstream};

pub(crate) const FOREVER: Duration = Duration::from_secs(1_000_000);

pub(crate) fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

pub(crate) fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub(crate) fn policy(toml: &str) -> ServicePolicy {
    let policies = Policies::parse("test", toml).unwrap().with_seed(7);
    policies.service("test").unwrap()
}

/// A request that tells the backend how to answer it.
#[derive(Clone, Debug)]
pub(crate) struct Ask {
    pub(crate) node: &'static str,
    pub(crate) takes: Duration,
    /// An HTTP-like status, or an I/O error.
    pub(crate) answer: Result<u16, io::ErrorKind>,
}

pub(crate) fn status(status: u16) -> Ask {
    Ask {
        node: "a",
        takes: Duration::ZERO,
        answer: Ok(status),
    }
}

pub(crate) fn fault(kind: io::ErrorKind) -> Ask {
    Ask {
        answer: Err(kind),
        ..status(200)
    }
}

impl Ask {
    pub(crate) fn after(self, takes: Duration) -> Self {
        Self { takes, ..self }
    }

    pub(crate) fn at(self, node: &'static str) -> Self {
        Self { node, ..self }
    }
}

pub(crate) fn asks(repeat: Repeat) -> FnProtocol<Ask, u16> {
    FnProtocol::<Ask, u16>::new()
        .repeat(move |_| repeat)
        .names(|ask| Names::new().with_node(ask.node))
        .classify(classify)
}

/// A status is judged as in HTTP, and the backend's own refusal means that it did nothing.
pub(crate) fn classify(result: Result<&u16, &Error>) -> Option<Failure> {
    match result {
        Ok(status) => (*status >= 400).then(|| Failure::from_code(format!("HTTP_{status}"))),
        Err(error) => {
            let own = std::error::Error::source(error)?.downcast_ref::<io::Error>()?;
            let is_refused = own.kind() == io::ErrorKind::ConnectionRefused;
            is_refused.then(|| Failure::from_code("ConnectionRefusedError"))
        }
    }
}

pub(crate) type Obedient = BoxCloneService<Ask, u16, io::Error>;

/// Does as each request says, and logs when it came.
pub(crate) fn obedient() -> (Obedient, Log<Instant>) {
    let log = Log::new();
    let seen = log.clone();
    let service = service_fn(move |ask: Ask| {
        seen.push(Instant::now());
        async move {
            if !ask.takes.is_zero() {
                sleep(ask.takes).await;
            }
            ask.answer.map_err(io::Error::from)
        }
    });
    (BoxCloneService::new(service), log)
}

pub(crate) fn client(
    toml: &str,
    script: impl Fn(usize) -> Reply + Send + Sync + 'static,
) -> (HttpClient<Upstream>, Log<Visit>) {
    let (upstream, log) = upstream(script);
    (policy(toml).http_client().layer(upstream), log)
}

pub(crate) fn get() -> Request<Body> {
    Request::get("http://node/").body(Body::empty()).unwrap()
}

pub(crate) fn post(body: impl Into<Body>) -> Request<Body> {
    Request::post("http://node/").body(body.into()).unwrap()
}

pub(crate) fn with_header<B>(
    mut request: Request<B>,
    name: &'static str,
    value: &str,
) -> Request<B> {
    request.headers_mut().insert(name, value.parse().unwrap());
    request
}

pub(crate) fn report<B>(response: &Response<B>) -> &tower_ballast::Report {
    response.extensions().get().expect("a report")
}

/// A body of unknown length, whose pieces come `gap` apart.
pub(crate) fn drip(pieces: Vec<io::Result<Bytes>>, gap: Duration) -> Body {
    let frames = futures_util::stream::unfold(pieces.into_iter(), move |mut pieces| async move {
        let piece = pieces.next()?;
        sleep(gap).await;
        Some((piece.map(http_body::Frame::data), pieces))
    });
    Body::new(http_body_util::StreamBody::new(frames))
}

/// `count` pieces of `size` bytes, each unlike the last.
pub(crate) fn pieces(count: usize, size: usize) -> Vec<io::Result<Bytes>> {
    (0..count).map(|n| Ok(vec![n as u8; size].into())).collect()
}

pub(crate) fn joined(pieces: Vec<io::Result<Bytes>>) -> Bytes {
    pieces.into_iter().flat_map(Result::unwrap).collect()
}
