//! A bare pass-through on one thread: hyper's server, and hyper's client connections kept in a stack.
//!
//! It has no timeout, retry, limit or metric, and reads no header.
//!
//! Usage: `[TLS_PEM=FILE] ballast-floor LISTEN UPSTREAM...`, each address as `IP:PORT`.

use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use http::header::HOST;
use http::{HeaderValue, Request, Response, Uri, Version};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

struct Upstream {
    address: String,
    host: HeaderValue,
    idle: Mutex<Vec<SendRequest<Incoming>>>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let mut addresses = std::env::args().skip(1);
    let listen = addresses.next().ok_or("give an address to listen on")?;
    let upstreams = addresses.map(|address| {
        Ok(Upstream {
            host: address.parse()?,
            address,
            idle: Mutex::default(),
        })
    });
    let upstreams = &*upstreams.collect::<Result<Vec<_>>>()?.leak();
    if upstreams.is_empty() {
        return Err("give an upstream".into());
    }
    let pem = std::env::var("TLS_PEM").ok();
    let tls = pem.as_deref().map(acceptor).transpose()?;
    let listener = TcpListener::bind(listen).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        match tls.clone() {
            None => tokio::spawn(serve(stream, upstreams)),
            Some(tls) => {
                tokio::spawn(async move { serve(tls.accept(stream).await?, upstreams).await })
            }
        };
    }
}

fn acceptor(pem: &str) -> Result<TlsAcceptor> {
    let chain = vec![CertificateDer::from_pem_file(pem)?];
    #[allow(deprecated, reason = "the proxy uses ring too")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(pem)?)?;
    Ok(Arc::new(config).into())
}

async fn serve(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    upstreams: &'static [Upstream],
) -> Result<()> {
    static TURN: AtomicUsize = AtomicUsize::new(0);
    let service = service_fn(|request| {
        upstreams[TURN.fetch_add(1, Ordering::Relaxed) % upstreams.len()].send(request)
    });
    let http = Builder::new(TokioExecutor::new());
    http.serve_connection(TokioIo::new(stream), service).await
}

impl Upstream {
    async fn send(&'static self, mut request: Request<Incoming>) -> Result<Response<Leased>> {
        let target = request.uri().path_and_query().cloned();
        *request.uri_mut() = target.map(Uri::from).unwrap_or_default();
        *request.version_mut() = Version::HTTP_11;
        request.headers_mut().insert(HOST, self.host.clone());
        let pop = || self.idle.lock().expect("nothing panics").pop();
        let idle = std::iter::from_fn(pop).find(|sender| !sender.is_closed());
        let mut sender = match idle {
            Some(sender) => sender,
            None => self.connect().await?,
        };
        sender.ready().await?;
        let response = sender.send_request(request).await?;
        Ok(response.map(|body| Leased {
            body,
            sender: Some(sender),
            upstream: self,
        }))
    }

    async fn connect(&self) -> Result<SendRequest<Incoming>> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }
}

/// A response's body, which gives its connection back when it is dropped.
struct Leased {
    body: Incoming,
    sender: Option<SendRequest<Incoming>>,
    upstream: &'static Upstream,
}

impl Body for Leased {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        Pin::new(&mut self.body).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for Leased {
    fn drop(&mut self) {
        let mut idle = self.upstream.idle.lock().expect("nothing panics");
        idle.extend(self.sender.take());
    }
}
