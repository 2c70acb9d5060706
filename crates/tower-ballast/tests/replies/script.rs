//! The scripted backend under the assembled client stack.

use std::time::Duration;

use http::{Request, Response};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt};
use tower_ballast::http::Body;
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::{BoxError, Error, Policies, Report, ServicePolicy};

use crate::backend::{Backend, Script};
pub(crate) use crate::backend::{Reply, reply};

pub(crate) struct Upstream {
    client: BoxCloneService<Request<Body>, Response<Body>, Error>,
    backend: Backend,
}

impl Upstream {
    /// `script` is given the request's number, from 0, and the time since the start.
    pub(crate) fn new(
        policy: &str,
        script: impl Fn(usize, Duration) -> Reply + Send + Sync + 'static,
    ) -> Self {
        Self::by_request(policy, move |visit| script(visit.number, visit.at))
    }

    pub(crate) fn by_request(policy: &str, script: impl Script) -> Self {
        let backend = Backend::new(script);
        // Calls that start together are all sent before any is answered.
        let upstream = backend.service.clone().then(|result| async {
            tokio::task::yield_now().await;
            result
        });
        let client = BoxCloneService::new(service(policy).http_client().layer(upstream));
        Self { client, backend }
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, Error> {
        self.client.clone().oneshot(request).await
    }

    /// When each request arrived.
    pub(crate) fn arrivals(&self) -> Vec<Duration> {
        self.backend.visits().iter().map(|visit| visit.at).collect()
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
