//! A site's outgoing proxy.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use http::uri::Scheme;
use http::{HeaderValue, Uri};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::legacy::connect::{Connected, Connection, HttpConnector};
use hyper_util::client::proxy::matcher::{self, Matcher};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt};

/// A machine's own credentials are served here. A proxy would see them, or answer with its own.
const METADATA_HOSTS: &str = "169.254.0.0/16,fd00:ec2::/32,metadata.google.internal";

/// Which proxy each request goes through, if any.
#[derive(Clone)]
pub(super) struct Proxies(Arc<Matcher>);

impl Proxies {
    /// Reads `http_proxy`, `https_proxy` and `no_proxy`, in either case.
    pub(super) fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            let mut values = [name, &name.to_uppercase()]
                .map(&variable)
                .into_iter()
                .flatten();
            values.find(|value| !value.is_empty()).unwrap_or_default()
        };
        // Under CGI, any caller can set `HTTP_PROXY` by sending a `Proxy` header.
        let http = match variable("REQUEST_METHOD") {
            Some(_) => variable("http_proxy").unwrap_or_default(),
            None => read("http_proxy"),
        };
        Self::of(
            Matcher::builder().http(http).https(read("https_proxy")),
            &read("no_proxy"),
        )
    }

    /// One proxy for all hosts but `excluded`. `None` if `url` names none.
    #[cfg(feature = "object_store")]
    pub(super) fn only(url: &str, excluded: &str) -> Option<Self> {
        let all = || Matcher::builder().all(url.to_owned());
        all().build().intercept(&Uri::from_static("http://host"))?;
        Some(Self::of(all(), excluded))
    }

    fn of(builder: matcher::Builder, excluded: &str) -> Self {
        let excluded = format!("{METADATA_HOSTS},{excluded}");
        Self(Arc::new(
            builder
                .no(excluded.trim_end_matches(',').to_owned())
                .build(),
        ))
    }

    /// For a request that the proxy itself reads. One in a tunnel must not carry them to its server.
    pub(super) fn credentials_for(&self, uri: &Uri) -> Option<HeaderValue> {
        let is_plain = uri.scheme() == Some(&Scheme::HTTP);
        self.0
            .intercept(uri)
            .filter(|_| is_plain)?
            .basic_auth()
            .cloned()
    }
}

/// Connects to a server, to the proxy that fetches from it, or through that proxy's tunnel.
#[derive(Clone)]
pub(super) struct ProxyConnector {
    pub(super) proxies: Proxies,
    pub(super) tcp: HttpConnector,
    pub(super) to_proxy: HttpsConnector<HttpConnector>,
}

impl Service<Uri> for ProxyConnector {
    type Response = Stream;
    type Error = BoxError;
    type Future = Pin<Box<dyn Future<Output = Result<Stream, BoxError>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let Self {
            proxies,
            tcp,
            to_proxy,
        } = self.clone();
        Box::pin(async move {
            let (io, is_proxy) = match proxies.0.intercept(&server) {
                None => (MaybeHttpsStream::Http(tcp.oneshot(server).await?), false),
                Some(proxy) if server.scheme() == Some(&Scheme::HTTP) => {
                    (to_proxy.oneshot(proxy.uri().clone()).await?, true)
                }
                Some(proxy) => {
                    let tunnel = Tunnel::new(proxy.uri().clone(), to_proxy);
                    let tunnel = proxy
                        .basic_auth()
                        .cloned()
                        .into_iter()
                        .fold(tunnel, Tunnel::with_auth);
                    // As an I/O error, a tunnel that fails counts as a connection that may yet be made.
                    let refused = |error| io::Error::new(io::ErrorKind::ConnectionAborted, error);
                    (tunnel.oneshot(server).await.map_err(refused)?, false)
                }
            };
            Ok(Stream { io, is_proxy })
        })
    }
}

/// It tells hyper whether its peer is a proxy, which needs each request's whole URL.
pub(super) struct Stream {
    io: MaybeHttpsStream<TokioIo<TcpStream>>,
    is_proxy: bool,
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        self.io.connected().proxy(self.is_proxy)
    }
}

impl Read for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buffer)
    }
}

impl Write for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variables_choose_the_proxy_and_credentials_stay_on_the_machine() {
        let proxies = Proxies::from_variables(|name| match name {
            "http_proxy" => Some("http://ann:secret@plain:3128".into()),
            "HTTPS_PROXY" => Some("ann:secret@secure:3128".into()),
            "no_proxy" => Some(".internal".into()),
            _ => None,
        });
        for (url, proxy, has_credentials) in [
            ("http://example.com/a", Some("plain"), true),
            ("https://example.com/a", Some("secure"), false),
            ("http://minio.internal/a", None, false),
            ("http://169.254.170.2/a", None, false),
        ] {
            let url = Uri::from_static(url);
            let chosen = proxies.0.intercept(&url);
            assert_eq!(
                chosen.as_ref().and_then(|it| it.uri().host()),
                proxy,
                "{url}"
            );
            assert_eq!(
                proxies.credentials_for(&url).is_some(),
                has_credentials,
                "{url}"
            );
        }
    }
}
