//! The default HTTP client.

use std::sync::Arc;
use std::task::{Context, Poll};

use http::header::{PROXY_AUTHORIZATION, USER_AGENT};
use http::{HeaderValue, Request, Response};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, Client};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use rustls::{ClientConfig, RootCertStore};
use tower::Service;
use tower_ballast::http::Body;

use super::proxy::{Proxies, ProxyConnector};

/// Some hosts refuse a request that names no client.
const AGENT: &str = concat!("tower-ballast/", env!("CARGO_PKG_VERSION"));

/// A pooled HTTP/1.1 client that trusts the system's root certificates.
#[derive(Clone)]
pub struct Transport {
    client: Client<HttpsConnector<ProxyConnector>, Body>,
    proxies: Proxies,
}

impl Transport {
    /// `variable` gives the environment's `http_proxy`, `https_proxy` and `no_proxy`.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        Self::through(Proxies::from_variables(variable))
    }

    pub(super) fn through(proxies: Proxies) -> Self {
        let tls = tls_config();
        let https = || {
            HttpsConnectorBuilder::new()
                .with_tls_config(tls.clone())
                .https_or_http()
                .enable_http1()
        };
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let connector = ProxyConnector {
            proxies: proxies.clone(),
            to_proxy: https().wrap_connector(tcp.clone()),
            tcp,
        };
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(https().wrap_connector(connector));
        Self { client, proxies }
    }
}

fn tls_config() -> ClientConfig {
    // A system with no roots can still reach a plain HTTP endpoint; HTTPS then names the issuer.
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    #[allow(
        deprecated,
        reason = "the other provider needs a C build; `with_client` can take it"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports the default versions")
        .with_root_certificates(roots)
        .with_no_client_auth()
}

impl Service<Request<Body>> for Transport {
    type Response = Response<hyper::body::Incoming>;
    type Error = legacy::Error;
    type Future = legacy::ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> Self::Future {
        let credentials = self.proxies.credentials_for(request.uri());
        let headers = request.headers_mut();
        headers.extend(credentials.map(|value| (PROXY_AUTHORIZATION, value)));
        headers
            .entry(USER_AGENT)
            .or_insert(HeaderValue::from_static(AGENT));
        self.client.request(request)
    }
}

// By hand, because a proxy's URL may hold a password.
impl std::fmt::Debug for Transport {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transport").finish_non_exhaustive()
    }
}
