//! Servers that can be stopped, and calls that come at a steady rate whatever becomes of them.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use http::{Response, StatusCode};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until};
use tower::util::BoxCloneSyncService;
use tower::{Service, ServiceExt, service_fn};

pub(super) fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Dropping it closes its port and its connections.
pub(super) struct Server {
    pub(super) port: u16,
    _task: JoinSet<()>,
}

impl Server {
    /// Port 0 is any.
    pub(super) async fn start<F>(port: u16, handler: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Response<String>> + Send + 'static,
    {
        let handler = Arc::new(handler);
        let handler = hyper::service::service_fn(move |_| handler().map(Ok::<_, Infallible>));
        Self::serve(port, move |socket| {
            http1::Builder::new()
                .serve_connection(socket, handler.clone())
                .map(drop)
        })
        .await
    }

    pub(super) async fn serve<F: Future<Output = ()> + Send + 'static>(
        port: u16,
        connection: impl Fn(TokioIo<tokio::net::TcpStream>) -> F + Send + 'static,
    ) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await;
        let listener = listener.expect("a free port");
        let port = listener.local_addr().expect("a bound port").port();
        let mut task = JoinSet::new();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            loop {
                let (socket, _) = listener.accept().await.expect("enough descriptors");
                connections.spawn(connection(TokioIo::new(socket)));
            }
        });
        Self { port, _task: task }
    }

    pub(super) fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }
}

pub(super) async fn answer_after(time: Duration) -> Response<String> {
    sleep(time).await;
    Response::default()
}

pub(super) fn unavailable() -> Response<String> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    response
}

/// What sets one GET apart from another.
#[derive(Clone, Copy)]
pub(super) struct Kind {
    pub(super) path: &'static str,
    pub(super) tenant: &'static str,
}

impl Kind {
    pub(super) const USUAL: Self = Self {
        path: "",
        tenant: "usual",
    };

    pub(super) fn get(self, client: &reqwest::Client, url: &str) -> reqwest::RequestBuilder {
        client
            .get(format!("{url}{}", self.path))
            .header("x-tenant", self.tenant)
    }
}

/// Makes one GET, and gives the head of its response.
pub(super) type Client = BoxCloneSyncService<Kind, Response<()>, io::Error>;

pub(super) fn boxed<S>(service: S) -> Client
where
    S: Service<Kind, Response = Response<()>, Future: Send> + Clone + Send + Sync + 'static,
{
    Client::new(service.map_err(|_| io::Error::other("a layer refused, or the call failed")))
}

pub(super) fn reqwest_client() -> reqwest::Client {
    let client = reqwest::Client::builder().no_proxy();
    client.build().expect("a valid client")
}

pub(super) fn head(response: reqwest::Response) -> Response<()> {
    Response::from(response).map(drop)
}

pub(super) fn plain(url: String) -> Client {
    let client = reqwest_client();
    boxed(service_fn(move |kind: Kind| kind.get(&client, &url).send()).map_response(head))
}

pub(super) fn policy(toml: &str) -> tower_ballast::ServicePolicy {
    let policy = tower_ballast::Policies::parse("api", toml).and_then(|all| all.service("api"));
    policy.expect("a valid policy")
}

/// For each call, how long it took to succeed, from when it was due.
pub(super) async fn offer(client: &Client, calls: u32, per_second: u32) -> Vec<Option<Duration>> {
    offer_kind(client, Kind::USUAL, calls, per_second).await
}

pub(super) async fn offer_kind(
    client: &Client,
    kind: Kind,
    calls: u32,
    per_second: u32,
) -> Vec<Option<Duration>> {
    let began = Instant::now();
    let calls = (0..calls).map(|number| {
        let (due, client) = (
            began + Duration::from_secs(1) * number / per_second,
            client.clone(),
        );
        let call = sleep_until(due).then(move |()| client.oneshot(kind));
        tokio::spawn(
            call.map(move |result| result.ok()?.status().is_success().then(|| due.elapsed())),
        )
    });
    let times = join_all(calls).await.into_iter();
    times.map(|time| time.expect("no call panics")).collect()
}
