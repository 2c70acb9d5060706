//! A node on loopback that tells its name over two transports, either of which can be killed.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use http_body_util::{BodyExt, Empty};
use hyper::body::Bytes;
use hyper::{Response, server::conn::http1, service::service_fn};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tower_ballast::BoxError;

pub(crate) struct Node {
    pub(crate) name: String,
    pub(crate) http: Arc<Port>,
    pub(crate) tcp: Arc<Port>,
}

impl Node {
    pub(crate) async fn start(name: String) -> io::Result<Self> {
        let http = Port::listen(name.clone(), async |stream, name| {
            let reply = service_fn(|_| async { Ok::<_, Infallible>(Response::new(name.clone())) });
            let _ = http1::Builder::new()
                .serve_connection(TokioIo::new(stream), reply)
                .await;
        });
        let tcp = Port::listen(name.clone(), async |mut stream, name| {
            let _ = stream.write_all(name.as_bytes()).await;
        });
        let (http, tcp) = (http.await?, tcp.await?);
        Ok(Self { name, http, tcp })
    }

    /// Asks the node for its name.
    pub(crate) async fn ask(&self, transport: &str) -> Result<Vec<u8>, BoxError> {
        if transport == "http" {
            let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
            let response = client
                .get(format!("http://{}/", self.http.addr).parse()?)
                .await?;
            return Ok(response.collect().await?.to_bytes().into());
        }
        let mut name = vec![0; self.name.len()];
        TcpStream::connect(self.tcp.addr)
            .await?
            .read_exact(&mut name)
            .await?;
        Ok(name)
    }
}

pub(crate) struct Port {
    addr: SocketAddr,
    dead: AtomicBool,
    wasted: AtomicU32,
}

impl Port {
    async fn listen<F: Future<Output = ()> + Send + 'static>(
        name: String,
        serve: impl Fn(TcpStream, String) -> F + Send + 'static,
    ) -> io::Result<Arc<Self>> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (dead, wasted) = Default::default();
        let port = Arc::new(Self {
            addr: listener.local_addr()?,
            dead,
            wasted,
        });
        let shared = port.clone();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                if shared.dead.load(Relaxed) {
                    shared.wasted.fetch_add(1, Relaxed);
                } else {
                    tokio::spawn(serve(stream, name.clone()));
                }
            }
        });
        Ok(port)
    }

    /// From now on it hangs up on every caller.
    pub(crate) fn kill(&self) {
        self.dead.store(true, Relaxed);
    }

    /// The connections that it has hung up on since the last time that this was asked.
    pub(crate) fn take_wasted(&self) -> u32 {
        self.wasted.swap(0, Relaxed)
    }
}
