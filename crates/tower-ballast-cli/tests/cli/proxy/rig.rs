//! A running proxy, an upstream to put behind it, and clients.

use std::convert::Infallible;
use std::io::{self, BufRead, BufReader};
use std::net::SocketAddr;
use std::process::{Child, Stdio};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Channel, Full, channel::Sender};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::support::{command, folder};

pub(crate) type Body = BoxBody<Bytes, io::Error>;

/// Short sleeps, and limits that a loaded machine does not reach.
pub(crate) const QUICK: &str = "retry.base_delay = '1ms'\ntimeout.attempt = '100s'\n";

pub(crate) const ADMIN: [&str; 2] = ["--admin", "127.0.0.1:0"];

/// Gives up after half of the limits that must not be what ends the wait.
pub(crate) async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(30), wait).await;
    assert!(waited.is_ok(), "gave up waiting for {what}");
}

/// Reads up to the end of a message's head, and no further.
pub(crate) async fn read_head(stream: &mut TcpStream) -> String {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap());
    }
    String::from_utf8(head).unwrap()
}

/// An upstream that `serve` plays byte by byte. It is also given the connection's number, from 1.
pub(crate) async fn raw_upstream<F>(
    serve: impl Fn(TcpStream, usize) -> F + Send + 'static,
) -> String
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        for number in 1.. {
            let (stream, _) = listener.accept().await.unwrap();
            tokio::spawn(serve(stream, number));
        }
    });
    url
}

pub(crate) struct Proxy {
    pub(crate) addr: SocketAddr,
    pub(crate) child: Child,
    /// Holds its policy, `api.toml`.
    pub(crate) folder: TempDir,
    log: Arc<Mutex<String>>,
}

impl Proxy {
    pub(crate) async fn start(policy: &str, upstream: &str, args: &[&str]) -> Proxy {
        let usual = [
            "api.toml",
            "--listen",
            "127.0.0.1:0",
            "--upstream",
            upstream,
        ];
        Self::start_in(folder(&[("api.toml", policy)]), &[&usual, args].concat()).await
    }

    /// `addr` is the first listener's.
    pub(crate) async fn start_in(folder: TempDir, args: &[&str]) -> Proxy {
        let mut child = command(folder.path())
            .env("BALLAST_STORE", ".ballast/state.db")
            .arg("proxy")
            .args(args)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = Arc::new(Mutex::new(String::new()));
        let (lines, sink) = (
            BufReader::new(child.stderr.take().unwrap()).lines(),
            log.clone(),
        );
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                *sink.lock().unwrap() += &format!("{line}\n");
            }
        });
        let mut proxy = Proxy {
            addr: ([127, 0, 0, 1], 0).into(),
            child,
            folder,
            log,
        };
        let rest = proxy.logged("listening on http").await;
        proxy.addr = rest.split(['/', ' ']).nth(2).unwrap().parse().unwrap();
        proxy
    }

    /// The status and body of a route of `--admin`.
    pub(crate) async fn admin(&self, route: &str) -> (u16, String) {
        let rest = self.logged("admin on ").await;
        let url = format!("{}{route}", rest.split_whitespace().next().unwrap());
        let response = send(Request::get(url), full("")).await;
        (response.status().as_u16(), text(response.into_body()).await)
    }

    /// Waits until the metric `ballast_proxy_NAME` has this value.
    pub(crate) async fn reaches(&self, name: &str, value: usize) {
        let line = format!("\nballast_proxy_{name} {value}\n");
        until(&line, async || {
            self.admin("/metrics").await.1.contains(&line)
        })
        .await;
    }

    #[cfg(unix)]
    pub(crate) fn signal(&self, signal: rustix::process::Signal) {
        use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

        let pid = Pid::from_child(&self.child);
        kill_process(pid, signal).unwrap();
        // On a busy machine its threads run on for a while, and a freeze would be shorter than it seems.
        if signal == Signal::STOP {
            waitpid(Some(pid), WaitOptions::UNTRACED).unwrap();
        }
    }

    /// A connection on which these very bytes have been sent.
    pub(crate) async fn open(&self, request: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.addr).await.unwrap();
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }

    /// Waits until `text` has been logged, and gives what follows it.
    pub(crate) async fn logged(&self, text: &str) -> String {
        for _ in 0..6_000 {
            if let Some((_, rest)) = self.log.lock().unwrap().split_once(text) {
                return rest.to_owned();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        panic!("{text:?} was not logged in:\n{}", self.log.lock().unwrap());
    }

    pub(crate) fn url(&self) -> String {
        format!("http://{}", self.addr)
    }

    pub(crate) fn request(&self, method: &str, target: &str) -> http::request::Builder {
        Request::builder().method(method).uri(self.url() + target)
    }

    pub(crate) async fn call(&self, method: &str, target: &str) -> Response<Incoming> {
        send(self.request(method, target), full("")).await
    }

    /// Sends these very bytes, and reads until the connection ends.
    pub(crate) async fn raw(&self, request: &str) -> String {
        let mut stream = self.open(request).await;
        let mut reply = Vec::new();
        // A reset ends the reply too.
        let _ = stream.read_to_end(&mut reply).await;
        String::from_utf8(reply).unwrap()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) struct Upstream {
    pub(crate) url: String,
    requests: Arc<AtomicUsize>,
}

impl Upstream {
    /// `handler` is also given the number of the request, from 1.
    pub(crate) async fn start<F>(
        handler: impl Fn(Request<Incoming>, usize) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        Self::start_with(None, handler).await
    }

    pub(crate) async fn start_with<F>(
        tls: Option<TlsAcceptor>,
        handler: impl Fn(Request<Incoming>, usize) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Response<Body>> + Send + 'static,
    {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!(
            "http{}://{}",
            if tls.is_some() { "s" } else { "" },
            listener.local_addr().unwrap()
        );
        let requests = Arc::new(AtomicUsize::new(0));
        let (count, handler) = (requests.clone(), Arc::new(handler));
        let service = service_fn(move |request| {
            let response = handler(request, count.fetch_add(1, Ordering::SeqCst) + 1);
            async { Ok::<_, Infallible>(response.await) }
        });
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let (tls, service) = (tls.clone(), service.clone());
                tokio::spawn(async move {
                    let mut http = Builder::new(TokioExecutor::new());
                    http.http1().max_headers(1_000);
                    http.http2().max_header_list_size(1 << 20);
                    match tls {
                        Some(tls) => {
                            http.serve_connection(TokioIo::new(tls.accept(stream).await?), service)
                                .await
                        }
                        None => http.serve_connection(TokioIo::new(stream), service).await,
                    }
                });
            }
        });
        Upstream { url, requests }
    }

    pub(crate) async fn always(status: u16) -> Self {
        Self::start(move |_, _| async move { reply(status, "from upstream") }).await
    }

    pub(crate) fn requests(&self) -> usize {
        self.requests.load(Ordering::SeqCst)
    }
}

pub(crate) async fn send(request: http::request::Builder, body: Body) -> Response<Incoming> {
    let request = request.body(body).unwrap();
    let http2 = request.version() == http::Version::HTTP_2;
    Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .http1_max_headers(1_000)
        .http2_max_header_list_size(1 << 20)
        .build_http()
        .request(request)
        .await
        .unwrap()
}

pub(crate) fn full(text: impl Into<Bytes>) -> Body {
    Full::new(text.into())
        .map_err(|never| match never {})
        .boxed()
}

pub(crate) fn stream() -> (Sender<Bytes, io::Error>, Body) {
    let (sender, body) = Channel::new(8);
    (sender, body.boxed())
}

pub(crate) fn reply(status: u16, text: impl Into<Bytes>) -> Response<Body> {
    Response::builder().status(status).body(full(text)).unwrap()
}

pub(crate) async fn text(body: Incoming) -> String {
    String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap()
}

pub(crate) async fn next_chunk(body: &mut Incoming) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

/// The status, `ballast-attempts` and `ballast-effect`, as in `503 5 unknown`.
pub(crate) fn summary(response: &Response<Incoming>) -> String {
    let header = |name| {
        response
            .headers()
            .get(name)
            .map_or("-", |value| value.to_str().unwrap())
    };
    format!(
        "{} {} {}",
        response.status().as_u16(),
        header("ballast-attempts"),
        header("ballast-effect")
    )
}
