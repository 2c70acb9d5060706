//! Accepts HTTP/1.1 and HTTP/2 connections until told to stop, then lets their requests finish.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Context;
use http::{Request, Response};
use hyper::body::{Bytes, Incoming};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::BoxError;

use super::caller::{Caller, InFlight};
use super::limits::{self, Limits};
use super::socket::Socket;
use super::tls::Reloading;
use super::watchdog::{self, Watched};
use super::when_woken::when_woken;
use super::wire::{Stream, Wire};

/// Longer than clients' pools keep theirs, so that a request does not meet a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
/// How long a connection past the limit has to send its request and read the refusal.
const EXCESS_TIMEOUT: Duration = Duration::from_secs(2);

/// Answers requests. Each connection has a clone.
pub(crate) trait Handler: Clone + Send + Sync + 'static {
    type Body: hyper::body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static;

    fn handle(
        &self,
        request: Request<Incoming>,
        in_flight: InFlight,
    ) -> impl Future<Output = Response<Self::Body>> + Send;
}

pub(crate) struct Listener {
    socket: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    http: Builder<watchdog::Executor>,
    tls: Option<Arc<Reloading<ServerConfig>>>,
    limits: Arc<Limits>,
}

impl Listener {
    pub(crate) async fn bind(
        address: &str,
        tls: Option<Arc<Reloading<ServerConfig>>>,
        limits: Arc<Limits>,
    ) -> anyhow::Result<Self> {
        let socket = TcpListener::bind(address).await;
        let socket = socket.with_context(|| format!("cannot listen on {address}"))?;
        let mut http = Builder::new(watchdog::Executor);
        http.http1()
            .header_read_timeout(None)
            .max_headers(limits::MAX_HEADER_LINES)
            .max_buf_size(limits::MAX_HEAD_BYTES as usize);
        http.http2()
            .max_header_list_size(limits::MAX_HEAD_BYTES)
            .max_concurrent_streams(limits::MAX_STREAMS)
            .initial_stream_window_size(limits::STREAM_WINDOW)
            .initial_connection_window_size(limits::CONNECTION_WINDOW)
            .max_send_buf_size(limits::SEND_BUFFER);
        let shared = Arc::new(Shared { http, tls, limits });
        Ok(Listener { socket, shared })
    }

    pub(crate) fn address(&self) -> std::io::Result<std::net::SocketAddr> {
        self.socket.local_addr()
    }

    pub(crate) fn url(&self) -> std::io::Result<String> {
        let scheme = if self.shared.tls.is_some() {
            "https"
        } else {
            "http"
        };
        Ok(format!("{scheme}://{}", self.address()?))
    }

    /// Returns at `stop`, having closed the port. Connections end once their requests have.
    pub(crate) async fn serve(self, handler: impl Handler, stop: CancellationToken) {
        let limits = &self.shared.limits;
        while let Some(accepted) = stop.run_until_cancelled(self.socket.accept()).await {
            let (stream, address) = match accepted {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of file descriptors, which closing connections will cure.
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let slot = limits.connections.take();
            let caller = Arc::new(Caller::new(address, slot.is_none()));
            let Some(slot) = slot.or_else(|| limits.excess_connections.take()) else {
                limits.count_refusal();
                continue;
            };
            // The socket leaves this runtime, so that its worker's is told when it is ready.
            let stream = stream.into_std();
            let (shared, handler, stop) =
                (self.shared.clone(), handler.clone(), stop.child_token());
            limits.workers.spawn(Watched::new(async move {
                let served = match stream.and_then(TcpStream::from_std) {
                    Err(error) => Err(error.into()),
                    Ok(stream) => {
                        let wire = Wire::new(stream, shared.limits.stall_timeout, slot);
                        let is_excess = caller.is_excess;
                        let serving = pin!(shared.serve(wire, caller, handler, stop));
                        match is_excess {
                            true => timeout(EXCESS_TIMEOUT, serving).await.unwrap_or(Ok(())),
                            false => serving.await,
                        }
                    }
                };
                if let Err(error) = served {
                    tracing::debug!(%error, "a connection ended early");
                }
            }));
        }
    }
}

impl Shared {
    async fn serve(
        &self,
        wire: Wire,
        caller: Arc<Caller>,
        handler: impl Handler,
        stop: CancellationToken,
    ) -> Result<(), BoxError> {
        let stall_timeout = self.limits.stall_timeout;
        let socket = Socket::new(wire, caller.clone());
        let stream: Box<dyn Stream> = match &self.tls {
            None => Box::new(socket),
            Some(tls) => {
                // Boxed, or every connection's task would have room for it.
                let handshake = Box::pin(TlsAcceptor::from(tls.current()).accept(socket));
                match stop
                    .run_until_cancelled(timeout(stall_timeout, handshake))
                    .await
                {
                    Some(stream) => Box::new(stream??),
                    None => return Ok(()),
                }
            }
        };
        let (handler, requester) = (Arc::new(handler), caller.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let (handler, in_flight) =
                (handler.clone(), requester.begin_request(request.version()));
            async move { Ok::<_, Infallible>(handler.handle(request, in_flight).await) }
        });
        let mut connection = pin!(
            self.http
                .serve_connection_with_upgrades(TokioIo::new(stream), service)
        );

        let unused = idle(&caller, stall_timeout, |requests, time| {
            requests == 0 || time >= IDLE_TIMEOUT || self.limits.connections.is_full()
        });
        tokio::select! {
            biased;
            ended = &mut connection => return ended,
            _ = when_woken(stop.run_until_cancelled(unused)) => {}
        }
        if caller.idle_after().is_some() {
            caller.lingers.store(false, Ordering::Relaxed);
        }
        connection.as_mut().graceful_shutdown();
        tokio::select! {
            biased;
            ended = connection => ended,
            () = idle(&caller, stall_timeout, |_, _| true) => Err("the caller did not close".into()),
        }
    }
}

/// Returns when the connection has been idle for a whole `period`, and `is_enough` accepts the
/// number of its requests and how long it has been idle.
async fn idle(caller: &Caller, period: Duration, is_enough: impl Fn(u64, Duration) -> bool) {
    let (mut before, mut since) = (caller.idle_after(), Instant::now());
    loop {
        sleep(period).await;
        match caller.idle_after() {
            Some(requests) if before == Some(requests) => {
                if is_enough(requests, since.elapsed()) {
                    return;
                }
            }
            now => (before, since) = (now, Instant::now()),
        }
    }
}
