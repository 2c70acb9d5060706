//! The code that a user writes for two small jobs. Each piece is run, and then its lines are counted.

mod ours;
mod seatbelt;
mod tower;
mod tower_resilience;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use ::tower::{Service, ServiceExt};
use axum::{Router, routing::any};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use http::{Method, Request, Response, StatusCode};
use http_body_util::Full;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;

use crate::table::Table;

type Hyper = Client<HttpConnector, Full<Bytes>>;
type Req = Request<Full<Bytes>>;
type Reply = Result<Response<hyper::body::Incoming>, hyper_util::client::legacy::Error>;

/// What every `client` returns.
trait Retrying<B>: Service<Req, Response = Response<B>> + Clone {}
impl<S: Service<Req, Response = Response<B>> + Clone, B> Retrying<B> for S {}

#[derive(Clone, Copy)]
struct Glue {
    source: &'static str,
    server: fn(Router) -> Router,
    check_client: fn(Hyper) -> LocalBoxFuture<'static, ()>,
}

macro_rules! glue {
    ($module:ident) => {
        Glue {
            source: include_str!(concat!(stringify!($module), ".rs")),
            server: $module::server,
            check_client: |hyper| Box::pin(check_client($module::client(hyper))),
        }
    };
}

pub(crate) async fn print() {
    let all = [
        ("tower-ballast", glue!(ours)),
        ("tower", glue!(tower)),
        ("tower-resilience", glue!(tower_resilience)),
        ("seatbelt", glue!(seatbelt)),
    ];
    let table = Table::start("Lines of code", &all);
    table
        .row("axum: answer 504 after a timeout", async |glue: Glue| {
            check_server(glue.server).await;
            count(glue.parts().0)
        })
        .await;
    table
        .row(
            "hyper: retry idempotent methods, with backoff and jitter",
            async |glue: Glue| {
                (glue.check_client)(Client::builder(TokioExecutor::new()).build_http()).await;
                count(glue.parts().1)
            },
        )
        .await;
}

impl Glue {
    /// The server's code, and the client's, which runs to the end of the file.
    fn parts(self) -> (&'static str, &'static str) {
        let at = |function| self.source.find(function).expect("both functions");
        let (server, client) = (at("pub(super) fn server"), at("pub(super) fn client"));
        (&self.source[server..client], &self.source[client..])
    }
}

fn count(code: &str) -> String {
    code.lines()
        .filter(|line| !line.trim().is_empty())
        .count()
        .to_string()
}

async fn check_server(guard: fn(Router) -> Router) {
    let app = guard(Router::new().route("/", any(std::future::pending::<()>)));
    let Ok(response) = app.oneshot(Request::new(String::new())).await;
    assert_eq!(response.status(), StatusCode::GATEWAY_TIMEOUT);
}

async fn check_client<B>(client: impl Retrying<B>) {
    let requests = Arc::new(AtomicU32::new(0));
    let counter = requests.clone();
    let app = Router::new().fallback(async move || {
        counter.fetch_add(1, Ordering::Relaxed);
        StatusCode::SERVICE_UNAVAILABLE
    });
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0")
        .await
        .expect("a port");
    let url = format!("http://{}/", listener.local_addr().expect("an address"));
    let server = tokio::spawn(axum::serve(listener, app).into_future());
    for (method, attempts) in [(Method::GET, 3), (Method::POST, 1)] {
        let request = Request::builder()
            .method(method)
            .uri(&url)
            .body(Full::default());
        let reply = client
            .clone()
            .oneshot(request.expect("a valid request"))
            .await;
        assert!(reply.is_ok_and(|response| response.status() == 503));
        assert_eq!(requests.swap(0, Ordering::Relaxed), attempts);
    }
    server.abort();
}
