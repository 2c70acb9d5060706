//! The exporter's HTTP client.
//!
//! Not reqwest: its TLS features are shared with the program's own reqwest, and the only one that
//! takes ring makes `reqwest::Client::new()` panic until somebody installs a provider.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use http_body_util::{BodyExt, Full, Limited};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, RootCertStore};
use tokio::runtime::Handle;
use tokio::time::timeout;

use crate::Error;
use crate::environment::Collector;

const MAX_REPLY_BYTES: usize = 4 << 20;

#[derive(Debug)]
pub(crate) struct Client {
    http: legacy::Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    /// The exporter is polled on a thread that has no runtime.
    runtime: Handle,
    limit: Duration,
}

impl Client {
    pub(crate) fn new(collector: &Collector, runtime: Handle) -> Result<Self, Error> {
        let tls = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .map_err(Error::doing("set up TLS"))?
            .with_root_certificates(roots(collector)?)
            .with_no_client_auth();
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls)
            .https_or_http();
        let http = legacy::Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .build(connector.enable_http1().build());
        Ok(Self {
            http,
            runtime,
            limit: collector.timeout,
        })
    }
}

#[async_trait]
impl HttpClient for Client {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (http, limit) = (self.http.clone(), self.limit);
        let exchange = async move {
            let (head, body) = http.request(request.map(Full::new)).await?.into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?;
            Ok::<_, HttpError>(Response::from_parts(head, body.to_bytes()))
        };
        self.runtime
            .spawn(async move { timeout(limit, exchange).await })
            .await??
    }
}

/// The program's choice if it has made one. None is made for it.
fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but builds anywhere"
    )]
    let ring = || Arc::new(rustls::crypto::ring::default_provider());
    CryptoProvider::get_default().cloned().unwrap_or_else(ring)
}

fn roots(collector: &Collector) -> Result<RootCertStore, Error> {
    let mut roots = RootCertStore::empty();
    // A container may have no root certificates, and plain HTTP needs none.
    if collector.url.scheme() == "http" {
        return Ok(roots);
    }
    let (certificates, if_none) = match &collector.certificate {
        Some(path) => {
            let pem =
                std::fs::read(path).map_err(Error::doing("read OTEL_EXPORTER_OTLP_CERTIFICATE"))?;
            let certificates = CertificateDer::pem_slice_iter(&pem).flatten().collect();
            (
                certificates,
                "OTEL_EXPORTER_OTLP_CERTIFICATE holds no PEM certificate",
            )
        }
        None => (
            rustls_native_certs::load_native_certs().certs,
            "this system has no root certificates: name some with OTEL_EXPORTER_OTLP_CERTIFICATE",
        ),
    };
    roots.add_parsable_certificates(certificates);
    if roots.is_empty() {
        return Err(Error::new(if_none));
    }
    Ok(roots)
}

#[cfg(test)]
mod tests {
    use std::io::{self, BufRead, BufReader, Write};
    use std::net::TcpListener;
    use std::thread;

    use rustls::pki_types::PrivateKeyDer;
    use rustls::{ServerConfig, ServerConnection, StreamOwned};
    use tokio::runtime::Runtime;

    use super::*;

    /// Sends to an HTTPS server, while trusting its certificate or another.
    fn send(trusted: bool) -> Result<Response<Bytes>, HttpError> {
        let certify = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let (ours, other) = (certify(), certify());
        let key = PrivateKeyDer::Pkcs8(ours.signing_key.serialize_der().into());
        let tls = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![ours.cert.der().clone()], key)?;
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let url = format!("https://{}/v1/traces", listener.local_addr()?);
        thread::spawn(move || -> io::Result<()> {
            let connection = ServerConnection::new(Arc::new(tls)).unwrap();
            let mut stream = StreamOwned::new(connection, listener.accept()?.0);
            for line in BufReader::new(&mut stream).lines() {
                if line?.is_empty() {
                    break;
                }
            }
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok")?;
            stream.flush()
        });

        let mut pem = tempfile::NamedTempFile::new()?;
        pem.write_all(if trusted { ours } else { other }.cert.pem().as_bytes())?;
        let collector = Collector {
            url: url.parse()?,
            grpc: false,
            timeout: Duration::from_secs(120),
            certificate: Some(pem.path().display().to_string()),
            propagates: true,
        };
        let runtime = Runtime::new()?;
        let client = Client::new(&collector, runtime.handle().clone())?;
        runtime.block_on(client.send_bytes(Request::post(url).body(Bytes::new())?))
    }

    #[test]
    fn https_checks_the_certificate_and_chooses_no_provider_for_the_program() {
        assert_eq!(send(true).unwrap().body(), "ok");
        let refusal = format!("{:?}", send(false).unwrap_err());
        assert!(refusal.contains("InvalidCertificate"), "{refusal}");
        assert!(CryptoProvider::get_default().is_none());
    }
}
