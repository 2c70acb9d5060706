//! Accepts HTTP/1.1 and HTTP/2 connections until told to stop, then lets their requests finish.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http::{Request, Version};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::server::graceful::GracefulShutdown;
use tokio::net::TcpListener;

use super::Forwarder;
use super::socket::Socket;

/// Also how long an idle connection is kept. It is longer than clients' pools keep theirs, so that
/// a request does not meet a connection that is closing.
const HEADER_TIMEOUT: Duration = Duration::from_secs(600);

/// Returns once `signals` has asked to stop and the port is closed, with the connections to drain.
pub(crate) async fn serve(
    listener: TcpListener,
    forwarder: Forwarder,
    signals: &mut StopSignals,
) -> GracefulShutdown {
    let mut http = Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT);
    let connections = GracefulShutdown::new();
    loop {
        let accepted = tokio::select! {
            accepted = listener.accept() => accepted,
            () = signals.next() => return connections,
        };
        let stream = match accepted {
            Ok((stream, _)) => stream,
            Err(error) => {
                // Most likely out of file descriptors, which closing connections will cure.
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let speaks_http_10 = Arc::new(AtomicBool::new(false));
        let socket = Socket::new(stream, speaks_http_10.clone());
        let forwarder = Arc::new(forwarder.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            if request.version() == Version::HTTP_10 {
                speaks_http_10.store(true, Ordering::Relaxed);
            }
            let forwarder = forwarder.clone();
            async move { Ok::<_, Infallible>(forwarder.forward(request).await) }
        });
        let connection = connections.watch(
            http.serve_connection(TokioIo::new(socket), service)
                .into_owned(),
        );
        tokio::spawn(async move {
            if let Err(error) = connection.await {
                tracing::debug!(%error, "a connection ended early");
            }
        });
    }
}

/// Ctrl-C and SIGTERM. They are caught from the moment that this is made.
#[derive(Debug)]
pub(crate) struct StopSignals {
    #[cfg(unix)]
    streams: [tokio::signal::unix::Signal; 2],
    #[cfg(windows)]
    streams: (
        tokio::signal::windows::CtrlC,
        tokio::signal::windows::CtrlShutdown,
    ),
}

impl StopSignals {
    pub(crate) fn catch() -> io::Result<Self> {
        #[cfg(unix)]
        let streams = {
            use tokio::signal::unix::{SignalKind, signal};
            [
                signal(SignalKind::interrupt())?,
                signal(SignalKind::terminate())?,
            ]
        };
        #[cfg(windows)]
        let streams = (
            tokio::signal::windows::ctrl_c()?,
            tokio::signal::windows::ctrl_shutdown()?,
        );
        Ok(StopSignals { streams })
    }

    pub(crate) async fn next(&mut self) {
        #[cfg(unix)]
        let [interrupt, terminate] = &mut self.streams;
        #[cfg(windows)]
        let (interrupt, terminate) = &mut self.streams;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
