//! The one server that the proxy talks to, and the client that reaches it.

use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::task::{self, Poll};

use anyhow::{Context, ensure};
use http::header::{CONTENT_TYPE, HOST};
use http::uri::{Authority, PathAndQuery, Scheme};
use http::{HeaderMap, HeaderValue, Request, Response, Uri};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{Client, Error, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tower::util::Oneshot;
use tower::{BoxError, Service, ServiceExt};
use tower_ballast::http::Body;

/// The client that reaches the upstream. It is always ready, and clones share its connections.
#[derive(Clone, Debug)]
pub(crate) struct Transport(Arc<Clients>);

#[derive(Debug)]
struct Clients {
    negotiated: Client<Connector, Body>,
    http2: Client<Connector, Body>,
    always_http2: bool,
    /// Saves the client from formatting it for every request.
    plain_host: Option<HeaderValue>,
}

impl Service<Request<Body>> for Transport {
    type Response = Response<Incoming>;
    type Error = Error;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> ResponseFuture {
        let clients = &*self.0;
        let is_http2 = clients.always_http2 || is_grpc(request.headers());
        if request.headers().contains_key(HOST) {
            move_host_to_uri(&mut request);
        } else if !is_http2 && let Some(host) = &clients.plain_host {
            request.headers_mut().insert(HOST, host.clone());
        }
        let client = if is_http2 {
            &clients.http2
        } else {
            &clients.negotiated
        };
        client.request(request)
    }
}

/// Connects to one place, whatever it is asked for. The client clones it twice for each request.
#[derive(Clone, Debug)]
struct Connector(Arc<(HttpsConnector<HttpConnector>, Uri)>);

impl Service<Uri> for Connector {
    type Response = <HttpsConnector<HttpConnector> as Service<Uri>>::Response;
    type Error = BoxError;
    type Future = Oneshot<HttpsConnector<HttpConnector>, Uri>;

    fn poll_ready(&mut self, _: &mut task::Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let (connector, place) = (*self.0).clone();
        connector.oneshot(place)
    }
}

/// A scheme, host and port.
#[derive(Clone, Debug)]
pub(crate) struct Upstream {
    scheme: Scheme,
    authority: Authority,
}

impl FromStr for Upstream {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "--upstream takes http://HOST[:PORT] or https://HOST[:PORT]";
        let parts = text.parse::<Uri>().map_err(|_| EXPECTED)?.into_parts();
        let (scheme, authority) = parts.scheme.zip(parts.authority).ok_or(EXPECTED)?;
        if authority.as_str().contains('@') {
            return Err("--upstream takes no credentials: send them in each request's headers");
        }
        let bad_port = authority.port().is_none() && authority.as_str() != authority.host();
        if ![Scheme::HTTP, Scheme::HTTPS].contains(&scheme)
            || authority.host().is_empty()
            || bad_port
        {
            return Err(EXPECTED);
        }
        if parts.path_and_query.is_some_and(|target| target != "/") {
            return Err("--upstream takes no path: each request's own is sent untouched");
        }
        Ok(Upstream { scheme, authority })
    }
}

impl Upstream {
    pub(crate) fn uri(&self, target: Option<&PathAndQuery>) -> Uri {
        let target = target.cloned().unwrap_or(PathAndQuery::from_static("/"));
        let uri = Uri::builder()
            .scheme(self.scheme.clone())
            .authority(self.authority.clone());
        uri.path_and_query(target)
            .build()
            .expect("a scheme, an authority and a target make a URI")
    }

    /// A client that connects here, whatever host a request names.
    pub(crate) fn transport(
        &self,
        ca_file: Option<&Path>,
        always_http2: bool,
    ) -> anyhow::Result<Transport> {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds anywhere"
        )]
        let tls =
            ClientConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
                .with_safe_default_protocol_versions()?
                .with_root_certificates(self.roots(ca_file)?)
                .with_no_client_auth();
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http();
        let connector = Connector(Arc::new((
            connector.enable_all_versions().wrap_connector(tcp),
            self.uri(None),
        )));

        let client = |http2_only| {
            let mut builder = Client::builder(TokioExecutor::new());
            builder
                .pool_timer(TokioTimer::new())
                .http2_only(http2_only)
                .build(connector.clone())
        };
        Ok(Transport(Arc::new(Clients {
            negotiated: client(false),
            http2: client(true),
            always_http2,
            plain_host: self.plain_host(),
        })))
    }

    /// The `Host` that the client would write, where it is sure to speak HTTP/1.1.
    fn plain_host(&self) -> Option<HeaderValue> {
        // The client leaves out a default port.
        let is_as_written = self.scheme == Scheme::HTTP && self.authority.port_u16() != Some(80);
        is_as_written.then(|| self.authority.as_str().parse().ok())?
    }

    fn roots(&self, ca_file: Option<&Path>) -> anyhow::Result<RootCertStore> {
        let mut roots = RootCertStore::empty();
        if let Some(path) = ca_file {
            let unusable = || format!("cannot use --ca-file {}", path.display());
            for certificate in CertificateDer::pem_file_iter(path).with_context(unusable)? {
                roots
                    .add(certificate.with_context(unusable)?)
                    .with_context(unusable)?;
            }
            ensure!(
                !roots.is_empty(),
                "{}: it holds no PEM certificate",
                unusable()
            );
        } else if self.scheme == Scheme::HTTPS {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            ensure!(
                !roots.is_empty(),
                "this system has no root certificates: name some with --ca-file"
            );
        }
        Ok(roots)
    }
}

/// gRPC needs HTTP/2, which a plain connection has no way to negotiate.
fn is_grpc(headers: &HeaderMap) -> bool {
    let subtype = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().strip_prefix(b"application/grpc"));
    matches!(subtype, Some([] | [b'+' | b';', ..]))
}

/// The client writes the URI's host as `Host` or as `:authority`, whichever the connection needs.
fn move_host_to_uri(request: &mut Request<Body>) {
    let Some(Ok(host)) = request
        .headers()
        .get(HOST)
        .map(|host| Authority::try_from(host.as_bytes()))
    else {
        return;
    };
    // The client would drop a default port, and so break a signature that covers it.
    if !matches!(host.port_u16(), Some(80 | 443)) {
        request.headers_mut().remove(HOST);
    }
    let mut parts = request.uri().clone().into_parts();
    parts.authority = Some(host);
    if let Ok(uri) = Uri::from_parts(parts) {
        *request.uri_mut() = uri;
    }
}
