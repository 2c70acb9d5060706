//! A scripted upstream under the assembled client stack.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use tokio::time::Instant;
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::{BoxError, Error, Policies, Report, ServicePolicy};

pub(crate) type Reply = Result<Response<Body>, BoxError>;
type Client = BoxCloneService<Request<Body>, Response<Body>, Error>;

pub(crate) struct Upstream {
    client: Client,
    arrivals: Arc<Mutex<Vec<Duration>>>,
}

impl Upstream {
    /// `script` is given the request's number, from 0, and the time since the start.
    pub(crate) fn new(
        policy: &str,
        script: impl Fn(usize, Duration) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Self::slow(policy, move |n, at| (Duration::ZERO, script(n, at)))
    }

    /// `script` also says how long its reply takes.
    pub(crate) fn slow(
        policy: &str,
        script: impl Fn(usize, Duration) -> (Duration, Reply) + Send + Sync + 'static,
    ) -> Self {
        Self::build(policy, move |n, at, _| script(n, at))
    }

    pub(crate) fn by_request(policy: &str, script: fn(&Request<Body>) -> Reply) -> Self {
        Self::build(policy, move |_, _, request| {
            (Duration::ZERO, script(request))
        })
    }

    fn build(
        policy: &str,
        script: impl Fn(usize, Duration, &Request<Body>) -> (Duration, Reply) + Send + Sync + 'static,
    ) -> Self {
        let arrivals = Arc::<Mutex<Vec<Duration>>>::default();
        let (start, script, log) = (Instant::now(), Arc::new(script), arrivals.clone());
        let upstream = service_fn(move |request: Request<Body>| {
            let mut log = log.lock().unwrap();
            let (delay, reply) = script(log.len(), start.elapsed(), &request);
            log.push(start.elapsed());
            async move {
                // Calls that start together are all sent before any is answered.
                tokio::task::yield_now().await;
                tokio::time::sleep(delay).await;
                reply
            }
        });
        let layer = service(policy).http_client();
        let client = BoxCloneService::new(layer.layer(upstream));
        Self { client, arrivals }
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, Error> {
        self.client.clone().oneshot(request).await
    }

    /// When each request arrived.
    pub(crate) fn arrivals(&self) -> Vec<Duration> {
        self.arrivals.lock().unwrap().clone()
    }
}

pub(crate) fn service(policy: &str) -> ServicePolicy {
    let policies = Policies::parse("upstream", policy).unwrap();
    let policies = policies.with_store(MemoryStore::new(100, 1 << 20));
    policies.service("upstream").unwrap()
}

/// A request from its first line, such as `GET /a`.
pub(crate) fn request(line: &str, headers: &[(&str, &str)]) -> Request<Body> {
    let (method, path) = line.split_once(' ').unwrap();
    let uri = format!("http://upstream.test{path}");
    let mut request = Request::builder().method(method).uri(uri);
    for (name, value) in headers {
        request = request.header(*name, *value);
    }
    request.body(Body::empty()).unwrap()
}

pub(crate) fn reply(status: u16, headers: &[(&str, &str)], body: impl Into<Body>) -> Reply {
    let mut response = Response::builder().status(status);
    for (name, value) in headers {
        response = response.header(*name, *value);
    }
    Ok(response.body(body.into())?)
}

pub(crate) fn report(response: &Response<Body>) -> &Report {
    response.extensions().get().expect("the call had a failure")
}

/// A body that gives each piece after its delay in seconds, or breaks at a `None`.
pub(crate) fn stream(pieces: Vec<(u64, Option<&'static str>)>) -> Body {
    let (mut sender, body) = http_body_util::Channel::<bytes::Bytes, BoxError>::new(1);
    tokio::spawn(async move {
        for (seconds, piece) in pieces {
            tokio::time::sleep(Duration::from_secs(seconds)).await;
            let Some(piece) = piece else {
                let reset = std::io::Error::from(std::io::ErrorKind::ConnectionReset);
                return sender.abort(reset.into());
            };
            let _ = sender.send_data(piece.into()).await;
        }
    });
    Body::new(body)
}
