//! Sends a request to the endpoint that its URI names.

use std::future::poll_fn;
use std::io;
use std::path::Path;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex, Weak};
use std::task::{self, Poll};
use std::time::Duration;

use http::header::{HOST, UPGRADE};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, Uri, Version};
use tokio::time::{Instant, sleep, timeout};
use tower::{BoxError, Service};
use tower_ballast::credential::{self, Secrecy};
use tower_ballast::http::Body;
use tower_ballast::http::NotSent;
use tower_ballast::{Context, Endpoint, idempotency};

use super::connect::{Connector, Versions};
use super::pool::{Lease, Leased, Pool};
use crate::headers::is_grpc;
use crate::{Limits, lock, tls};

const IDLE_TIMEOUT: Duration = Duration::from_secs(60);
const SWEEP_INTERVAL: Duration = Duration::from_secs(5);

/// The URI's scheme and authority choose the connection. A `Host` header never does: it is only
/// passed on, and without one the authority is. It is always ready, and clones share their pools.
#[derive(Clone)]
pub(crate) struct Transport(Arc<Shared>);

struct Shared {
    connector: Connector,
    always_http2: bool,
    /// For each worker, one for each endpoint that it uses.
    pools: Vec<Mutex<Vec<Arc<Pool>>>>,
}

impl Transport {
    pub(crate) fn new(connector: Connector, always_http2: bool) -> Self {
        let workers = connector.limits.workers.count();
        let shared = Arc::new(Shared {
            connector,
            always_http2,
            pools: (0..workers).map(|_| Mutex::default()).collect(),
        });
        tokio::spawn(sweep(Arc::downgrade(&shared)));
        Transport(shared)
    }

    pub(super) fn for_admin(ca_file: Option<&Path>) -> anyhow::Result<Self> {
        let connector = Connector {
            tls: tls::Client::load(ca_file, None)?,
            timeout: Duration::from_secs(30),
            limits: Limits::for_admin(),
        };
        Ok(Self::new(connector, false))
    }

    /// What [`Service::call`] does, for a caller that boxes the future itself.
    pub(crate) fn send(
        self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<Leased>, BoxError>> {
        self.0.send(request)
    }

    /// Reads the TLS files again. If they have changed, no request reuses an older connection.
    pub(crate) fn refresh_tls(&self) {
        if self.0.connector.tls.refresh() {
            self.0.pools.iter().for_each(|pools| lock(pools).clear());
        }
    }
}

async fn sweep(transport: Weak<Shared>) {
    loop {
        sleep(SWEEP_INTERVAL).await;
        match transport.upgrade() {
            Some(transport) => transport.close_idle(IDLE_TIMEOUT),
            None => return,
        }
    }
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Leased>;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Response<Leased>, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        Box::pin(self.0.clone().send(request))
    }
}

impl Shared {
    async fn send(
        self: Arc<Self>,
        mut request: Request<Body>,
    ) -> Result<Response<Leased>, BoxError> {
        let uri = std::mem::take(request.uri_mut());
        let name = request.extensions().get().and_then(Endpoint::dns_name);
        let pool = self.pool(&uri, name).map_err(NotSent::new)?;
        let host = request.headers_mut().remove(HOST);
        let host = host.as_ref().unwrap_or(&pool.host);
        let versions = if request.headers().contains_key(UPGRADE) {
            Versions::Http1
        } else if self.always_http2 || is_grpc(request.headers()) {
            // gRPC needs HTTP/2, which a plain connection has no way to negotiate.
            Versions::Http2
        } else if uri.scheme() == Some(&Scheme::HTTPS) {
            Versions::Either
        } else {
            Versions::Http1
        };
        loop {
            let (lease, is_new) = match pool.take(versions) {
                Some(lease) => (lease, false),
                // Boxed, or every request's future would have room for a TLS handshake.
                None => (Box::pin(self.open(&pool, versions)).await?, true),
            };
            // Connecting may have taken long.
            if idempotency::Lease::current().is_some_and(|key| !key.holds()) {
                return Err(NotSent::new("the lease on the idempotency key has lapsed").into());
            }
            address(&mut request, &uri, host, lease.is_http2()).map_err(NotSent::new)?;
            let mut failed = match lease.send(request).await {
                Ok(response) => return Ok(response),
                Err(failed) => failed,
            };
            request = match failed.take_message() {
                None => return Err(failed.into_error().into()),
                Some(_) if is_new => {
                    let closed =
                        io::Error::new(io::ErrorKind::ConnectionAborted, failed.into_error());
                    return Err(NotSent::new(closed).into());
                }
                // The server had closed a pooled connection, which is no attempt.
                Some(unwritten) => unwritten,
            };
        }
    }

    fn pool(&self, uri: &Uri, name: Option<&str>) -> Result<Arc<Pool>, BoxError> {
        let mut pools = lock(&self.pools[self.connector.limits.workers.current()]);
        if let Some(pool) = pools.iter().find(|pool| pool.serves(uri, name)) {
            return Ok(pool.clone());
        }
        let pool = Arc::new(Pool::new(uri, name, self.connector.limits.clone())?);
        pools.push(pool.clone());
        Ok(pool)
    }

    async fn open(&self, pool: &Arc<Pool>, versions: Versions) -> Result<Lease, NotSent> {
        let limit = self.connector.timeout;
        let mut opening = pin!(timeout(limit, pool.open(&self.connector, versions)));
        poll_fn(|cx| {
            // The attempt's timeout polls once more before it expires, so no timer is needed here.
            let deadline = Context::current().deadline();
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                return Poll::Ready(Err(NotSent::by_the_deadline()));
            }
            opening.as_mut().poll(cx).map(|opened| match opened {
                Ok(opened) => opened,
                Err(_) => {
                    let message = format!("no connection within {limit:?}");
                    Err(NotSent::new(io::Error::new(
                        io::ErrorKind::TimedOut,
                        message,
                    )))
                }
            })
        })
        .await
    }

    fn close_idle(&self, time: Duration) {
        for pools in &self.pools {
            lock(pools).retain(|pool| pool.close_idle(time) || Arc::strong_count(pool) > 1);
        }
    }
}

/// Puts the host and the target where the connection's version of HTTP has them.
fn address(
    request: &mut Request<Body>,
    uri: &Uri,
    host: &HeaderValue,
    is_http2: bool,
) -> Result<(), BoxError> {
    if is_http2 {
        let mut parts = uri.clone().into_parts();
        parts.authority = Some(Authority::try_from(host.as_bytes())?);
        *request.uri_mut() = Uri::from_parts(parts)?;
        *request.version_mut() = Version::HTTP_2;
        request.headers_mut().remove(HOST);
        // That keeps a credential out of the compression table, which callers share.
        for (name, value) in request.headers_mut() {
            value.set_sensitive(credential::header_field(name, value) > Secrecy::Ordinary);
        }
    } else {
        *request.uri_mut() = uri
            .path_and_query()
            .cloned()
            .map(Uri::from)
            .unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().try_insert(HOST, host.clone())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use axum::Router;
    use http_body_util::BodyExt;
    use tokio::net::TcpListener;
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn each_request_goes_to_the_endpoint_of_its_uri_whatever_its_host() {
        let mut urls = Vec::new();
        for _ in 0..2 {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            urls.push(url.clone());
            let names_itself = Router::new().fallback(async move || url.clone());
            tokio::spawn(axum::serve(listener, names_itself).into_future());
        }
        let transport = Transport::for_admin(None).unwrap();
        for url in urls.iter().chain(&urls) {
            let request = Request::get(url).header(HOST, "same.test");
            let sent = transport
                .clone()
                .oneshot(request.body(Body::empty()).unwrap());
            let body = sent.await.unwrap().into_body().collect().await.unwrap();
            assert_eq!(body.to_bytes(), url);
        }
        assert_eq!(lock(&transport.0.pools[0]).len(), 2);
    }
}
