//! The connections to one endpoint, and a request's hold on one of them.

use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use http::uri::{Authority, Scheme};
use http::{HeaderValue, Request, Response, StatusCode, Uri};
use hyper::body::{Body as _, Bytes, Frame, Incoming, SizeHint};
use hyper::client::conn::TrySendError;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout};
use tower::BoxError;
use tower_ballast::http::Body;
use tower_ballast::http::NotSent;

use super::connect::{Connector, Versions};
use super::connection::{Connection, Http1, Http2};
use crate::{Limits, lock};

pub(super) struct Pool {
    /// A scheme and an authority.
    endpoint: Uri,
    /// The DNS name that the endpoint is an address of, which its certificate must have.
    name: Option<Authority>,
    /// The `Host` of a request that brings none.
    pub(super) host: HeaderValue,
    limits: Arc<Limits>,
    /// Each with when it was last used.
    http1: Mutex<Vec<(Http1, Instant, OwnedSemaphorePermit)>>,
    http2: Mutex<Vec<(Arc<Http2>, Instant)>>,
    /// Held while opening a connection that others could share.
    opening: tokio::sync::Mutex<()>,
    negotiated_http1: AtomicBool,
}

impl Pool {
    pub(super) fn new(
        uri: &Uri,
        name: Option<&str>,
        limits: Arc<Limits>,
    ) -> Result<Self, BoxError> {
        let (scheme, authority) = uri
            .scheme()
            .zip(uri.authority())
            .ok_or("the URI names no endpoint")?;
        let usual_port = if *scheme == Scheme::HTTPS { 443 } else { 80 };
        let host = match authority.port_u16() {
            Some(port) if port == usual_port => authority.host(),
            _ => authority.as_str(),
        };
        let endpoint = Uri::builder()
            .scheme(scheme.clone())
            .authority(authority.clone());
        Ok(Pool {
            endpoint: endpoint.path_and_query("/").build()?,
            name: name.map(str::parse).transpose()?,
            host: host.parse()?,
            limits,
            http1: Mutex::default(),
            http2: Mutex::default(),
            opening: tokio::sync::Mutex::new(()),
            negotiated_http1: AtomicBool::new(false),
        })
    }

    pub(super) fn serves(&self, uri: &Uri, name: Option<&str>) -> bool {
        // As text, since `Authority` compares a letter at a time. Another spelling only gets its own pool.
        self.endpoint.authority().map(Authority::as_str) == uri.authority().map(Authority::as_str)
            && self.endpoint.scheme() == uri.scheme()
            && self.name.as_ref().map(Authority::as_str) == name
    }

    /// An open connection with room for a request.
    pub(super) fn take(self: &Arc<Self>, versions: Versions) -> Option<Lease> {
        if versions != Versions::Http1 {
            let mut shared = lock(&self.http2);
            shared.retain(|(connection, _)| !connection.sender.is_closed());
            let has_room = |connection: &Arc<Http2>| {
                connection.suits_current_call()
                    && Arc::strong_count(connection) <= connection.capacity()
            };
            if let Some((connection, used)) = shared.iter_mut().find(|(it, _)| has_room(it)) {
                *used = Instant::now();
                return Some(self.lease(Connection::Http2(connection.clone())));
            }
        }
        if versions == Versions::Http2 {
            return None;
        }
        // The newest is the least likely to be closing, and taking it lets the others expire.
        let mut idle = lock(&self.http1);
        let (connection, ..) =
            std::iter::from_fn(|| idle.pop()).find(|(it, ..)| it.sender.is_ready())?;
        Some(self.lease(Connection::Http1(connection)))
    }

    /// A new connection, or one that another request was opening.
    pub(super) async fn open(
        self: &Arc<Self>,
        connector: &Connector,
        versions: Versions,
    ) -> Result<Lease, NotSent> {
        let may_be_shared = || match versions {
            Versions::Either => !self.negotiated_http1.load(Ordering::Relaxed),
            known => known == Versions::Http2,
        };
        let mut _turn = None;
        if may_be_shared() {
            _turn = Some(self.opening.lock().await).filter(|_| may_be_shared());
            if let Some(lease) = self.take(versions) {
                return Ok(lease);
            }
        }
        let name = self
            .name
            .as_ref()
            .or(self.endpoint.authority())
            .map_or("", Authority::host);
        let connection = connector.connect(&self.endpoint, name, versions).await?;
        if let Connection::Http2(shared) = &connection {
            lock(&self.http2).push((shared.clone(), Instant::now()));
        }
        if versions == Versions::Either {
            let is_http1 = matches!(connection, Connection::Http1(_));
            self.negotiated_http1.store(is_http1, Ordering::Relaxed);
        }
        Ok(self.lease(connection))
    }

    /// Closes the connections that have not been used for `time`, and says whether any is left.
    pub(super) fn close_idle(&self, time: Duration) -> bool {
        let mut http1 = lock(&self.http1);
        http1.retain(|(connection, used, _)| connection.sender.is_ready() && used.elapsed() < time);
        let any_http1 = !http1.is_empty();
        drop(http1);
        let mut http2 = lock(&self.http2);
        http2.retain_mut(|(connection, used)| {
            let is_busy = Arc::strong_count(connection) > 1;
            if is_busy {
                *used = Instant::now();
            }
            !connection.sender.is_closed() && (is_busy || used.elapsed() < time)
        });
        any_http1 || !http2.is_empty()
    }

    fn lease(self: &Arc<Self>, connection: Connection) -> Lease {
        Lease {
            pool: self.clone(),
            connection: Some(connection),
            progress: Progress::Unused,
        }
    }

    fn keep(&self, connection: Http1) {
        if let Some(slot) = self.limits.idle_connections.take() {
            lock(&self.http1).push((connection, Instant::now(), slot));
        }
    }
}

/// One request's use of a connection, which goes back to the pool if it is fit for another.
pub(super) struct Lease {
    pool: Arc<Pool>,
    /// Taken only on drop.
    connection: Option<Connection>,
    progress: Progress,
}

#[derive(Clone, Copy, PartialEq)]
enum Progress {
    Unused,
    /// With the connection's count of reads at that time.
    Sent(u64),
    Answered,
    Upgraded,
    Finished,
}

impl Lease {
    pub(super) fn is_http2(&self) -> bool {
        matches!(self.connection, Some(Connection::Http2(_)))
    }

    /// The error holds the request if none of it was written.
    pub(super) async fn send(
        mut self,
        request: Request<Body>,
    ) -> Result<Response<Leased>, TrySendError<Request<Body>>> {
        let response = match self.connection.as_mut().expect("taken only on drop") {
            Connection::Http1(connection) => {
                self.progress = Progress::Sent(0);
                // Only until the reply: the lease ends with its call, which an upload or a tunnel may outlast.
                let _checked = connection.key_leases.add_current();
                connection.sender.try_send_request(request).await?
            }
            Connection::Http2(connection) => {
                self.progress = Progress::Sent(connection.reads());
                let _checked = connection.key_leases.add_current();
                let mut sender = connection.sender.clone();
                sender.try_send_request(request).await?
            }
        };
        self.progress = match response.status() {
            StatusCode::SWITCHING_PROTOCOLS => Progress::Upgraded,
            _ if response.body().is_end_stream() => Progress::Finished,
            _ => Progress::Answered,
        };
        Ok(response.map(|body| Leased { body, lease: self }))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        match (self.connection.take(), self.progress) {
            // Nothing at all has come since the request was sent, so the connection may be dead.
            // Asking with PING would be surer, but gRPC servers hang up on those who ask often.
            (Some(Connection::Http2(connection)), Progress::Sent(reads))
                if connection.reads() == reads =>
            {
                lock(&self.pool.http2).retain(|(other, _)| !Arc::ptr_eq(other, &connection));
            }
            (Some(Connection::Http1(connection)), Progress::Upgraded) => {
                connection.leave_to_upgrade()
            }
            (Some(Connection::Http1(mut connection)), Progress::Finished) => {
                if connection.sender.is_ready() {
                    self.pool.keep(connection);
                } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
                    // Its task has not caught up, or the upload outlasts the response.
                    let pool = self.pool.clone();
                    runtime.spawn(async move {
                        if let Ok(Ok(())) =
                            timeout(pool.limits.stall_timeout, connection.sender.ready()).await
                        {
                            pool.keep(connection);
                        }
                    });
                }
            }
            _ => {}
        }
    }
}

/// A response's body, which holds its connection.
pub(crate) struct Leased {
    body: Incoming,
    lease: Lease,
}

impl hyper::body::Body for Leased {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        let is_last = match &frame {
            Some(Ok(frame)) => frame.is_trailers() || self.body.is_end_stream(),
            Some(Err(_)) => false,
            None => true,
        };
        if is_last && self.lease.progress == Progress::Answered {
            self.lease.progress = Progress::Finished;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
