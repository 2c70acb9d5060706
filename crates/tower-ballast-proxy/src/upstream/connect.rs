//! Opens a connection to an endpoint.

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use http::Uri;
use http::uri::Scheme;
use hyper_util::client::legacy::connect::HttpConnector;
use rustls::pki_types::ServerName;
use tokio::net::TcpSocket;
use tokio_rustls::TlsConnector;
use tower::{BoxError, ServiceExt};
use tower_ballast::http::NotSent;

use super::connection::{Connection, Http1, Http2};
use crate::Limits;
use crate::tls::{self, HTTP_1, HTTP_2, Reloading};
use crate::wire::{Stream, Wire};

/// The versions of HTTP that a request can be sent in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Versions {
    Http1,
    Http2,
    /// Whichever TLS negotiates.
    Either,
}

pub(crate) struct Connector {
    pub(crate) tls: Reloading<tls::Client>,
    /// For the name look-up, TCP and TLS together.
    pub(crate) timeout: Duration,
    pub(crate) limits: Arc<Limits>,
}

impl Connector {
    /// `name` is what the endpoint's certificate must be for.
    pub(super) async fn connect(
        &self,
        endpoint: &Uri,
        name: &str,
        versions: Versions,
    ) -> Result<Connection, NotSent> {
        let slot = self.limits.upstream_connections.take().ok_or_else(|| {
            NotSent::for_shortage("the proxy is at its limit of upstream connections")
        })?;
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let tcp = match tcp.oneshot(endpoint.clone()).await {
            Ok(tcp) => tcp.into_inner(),
            Err(error) if is_shortage(&error) => return Err(NotSent::for_shortage(error)),
            Err(error) => {
                // With no descriptor left, a look-up says only that the name is unknown.
                TcpSocket::new_v4().map_err(NotSent::for_shortage)?;
                return Err(NotSent::new(error));
            }
        };
        let wire = Wire::new(tcp, self.limits.stall_timeout, slot);
        self.handshake(wire, endpoint, name, versions)
            .await
            .map_err(NotSent::new)
    }

    async fn handshake(
        &self,
        wire: Wire,
        endpoint: &Uri,
        name: &str,
        versions: Versions,
    ) -> Result<Connection, BoxError> {
        let reads = Arc::new(AtomicU64::new(0));
        let mut wire = wire.hearing_out(reads.clone());
        let key_leases = wire.key_leases();
        let mut is_http2 = versions == Versions::Http2;
        let stream: Box<dyn Stream> = if endpoint.scheme() == Some(&Scheme::HTTPS) {
            let config = self.tls.current().config(match versions {
                Versions::Http1 => &[HTTP_1],
                Versions::Http2 => &[HTTP_2],
                Versions::Either => &[HTTP_2, HTTP_1],
            })?;
            let name = ServerName::try_from(name.trim_matches(['[', ']']).to_owned())?;
            let stream = TlsConnector::from(config).connect(name, wire).await?;
            is_http2 |= stream.get_ref().1.alpn_protocol() == Some(HTTP_2);
            Box::new(stream)
        } else {
            Box::new(wire)
        };
        Ok(if is_http2 {
            Connection::Http2(Http2::handshake(stream, reads, key_leases).await?)
        } else {
            Connection::Http1(Http1::handshake(stream, key_leases).await?)
        })
    }
}

/// Whether the system had no descriptor or memory for a socket.
#[cfg(unix)]
fn is_shortage(error: &dyn Error) -> bool {
    use rustix::io::Errno;
    let cause = error.source().and_then(|cause| cause.downcast_ref());
    let errno = cause.and_then(Errno::from_io_error);
    matches!(
        errno,
        Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)
    )
}

#[cfg(not(unix))]
fn is_shortage(_: &dyn Error) -> bool {
    false
}
