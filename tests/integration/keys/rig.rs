//! The payments example as a process, and the bank and mail service that it calls.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::{Json, Router, routing::post};
use ballast_tests::{Postgres, example};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::{RwLock, broadcast};
use tower_ballast::http::Body;

/// An empty database.
pub(crate) enum Place {
    Sqlite(TempDir),
    Postgres(Postgres),
}

impl Place {
    pub(crate) fn sqlite() -> Self {
        Self::Sqlite(tempfile::tempdir().unwrap())
    }

    pub(crate) fn postgres() -> Self {
        Self::Postgres(Postgres::start())
    }

    pub(crate) fn location(&self) -> String {
        match self {
            Self::Sqlite(folder) => folder.path().join("state.db").display().to_string(),
            Self::Postgres(server) => server.url(),
        }
    }
}

/// What the outside world has just been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sent {
    Charge,
    Receipt,
}

/// A bank and a mail service that ignore keys, so that every duplicate shows. A payment is known by
/// its number of cents.
#[derive(Clone)]
pub(crate) struct World {
    url: String,
    log: Arc<Mutex<Vec<(Sent, u64, String)>>>,
    pub(crate) news: broadcast::Sender<Sent>,
    /// Nothing is answered while this is locked for writing.
    pub(crate) gate: Arc<RwLock<()>>,
}

impl World {
    pub(crate) async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let world = Self {
            url,
            log: Arc::default(),
            news: broadcast::Sender::new(4096),
            gate: Arc::default(),
        };
        let receive = |sent| {
            let world = world.clone();
            post(
                async move |headers: http::HeaderMap, Json(payment): Json<Value>| {
                    let key = headers["idempotency-key"].to_str().unwrap().to_owned();
                    world
                        .log
                        .lock()
                        .unwrap()
                        .push((sent, payment["cents"].as_u64().unwrap(), key));
                    let _ = world.news.send(sent);
                    drop(world.gate.read().await);
                },
            )
        };
        let app = Router::new()
            .route("/bank", receive(Sent::Charge))
            .route("/mail", receive(Sent::Receipt));
        tokio::spawn(axum::serve(listener, app).into_future());
        world
    }

    /// The payments that this was sent for, in order, each with the key that came with it.
    pub(crate) fn received(&self, wanted: Sent) -> Vec<(u64, String)> {
        let log = self.log.lock().unwrap();
        log.iter()
            .filter(|(sent, ..)| *sent == wanted)
            .map(|(_, cents, key)| (*cents, key.clone()))
            .collect()
    }

    pub(crate) fn charges(&self) -> Vec<u64> {
        self.received(Sent::Charge)
            .into_iter()
            .map(|(cents, _)| cents)
            .collect()
    }
}

pub(crate) struct App {
    pub(crate) child: Child,
    pub(crate) url: String,
    output: Lines<BufReader<ChildStdout>>,
}

impl App {
    pub(crate) fn start(place: &Place, world: &World, lease: &str) -> Self {
        // With this signal ignored, a limit on file size fails the write instead of ending the process.
        let mut child = Command::new("sh")
            .args(["-c", "trap '' XFSZ; exec \"$0\""])
            .arg(example("payments").get_program())
            .env("LISTEN", "127.0.0.1:0")
            .env("BALLAST_STORE", place.location())
            .env("BANK_URL", format!("{}/bank", world.url))
            .env("MAIL_URL", format!("{}/mail", world.url))
            .env("BALLAST_PAYMENTS__IDEMPOTENCY__LEASE", lease)
            .env("BALLAST_PAYMENTS__TIMEOUT__ENABLED", "false")
            .env("BALLAST_BANK__TIMEOUT__ENABLED", "false")
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut app = Self {
            child,
            url: String::new(),
            output,
        };
        app.url = app
            .next_line()
            .strip_prefix("listening on ")
            .unwrap()
            .to_owned();
        app
    }

    pub(crate) fn next_line(&mut self) -> String {
        tokio::task::block_in_place(|| self.output.next().expect("the example is running").unwrap())
    }

    /// Asks for the payment of `cents`, under a key that is that number.
    pub(crate) fn pay(&self, cents: u64) -> impl Future<Output = Option<Reply>> + use<> {
        self.send(&cents.to_string(), "/payments", cents)
    }

    /// `None` if the connection fails.
    pub(crate) fn send(
        &self,
        key: &str,
        target: &str,
        cents: u64,
    ) -> impl Future<Output = Option<Reply>> + use<> {
        let payment =
            json!({ "customer": format!("customer-{}", partition(cents)), "cents": cents });
        let request = http::Request::post(format!("{}{target}", self.url))
            .header("idempotency-key", key)
            .header("x-merchant", "m1")
            .header("authorization", "Bearer of-m1")
            .header("content-type", "application/json")
            .body(Body::from(payment.to_string()));
        async move {
            let client = Client::builder(TokioExecutor::new()).build_http();
            let (head, body) = client.request(request.unwrap()).await.ok()?.into_parts();
            let body =
                String::from_utf8(Body::from(body).bytes(1 << 20).await.ok()?.into()).unwrap();
            Some(Reply {
                status: head.status.as_u16(),
                replayed: head.headers.contains_key("idempotent-replayed"),
                body,
            })
        }
    }

    /// Repeats a payment until it is neither in flight nor refused for now.
    pub(crate) async fn settle(&self, cents: u64) -> Reply {
        for _ in 0..2400 {
            let reply = self.pay(cents).await.unwrap();
            if reply.status != 503 && !reply.body.contains("idempotency_key_in_use") {
                return reply;
            }
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        panic!("payment {cents} never settled");
    }
}

/// Sends SIGKILL.
impl Drop for App {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Each customer makes eight payments.
pub(crate) fn partition(cents: u64) -> u64 {
    cents / 8
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) replayed: bool,
    pub(crate) body: String,
}

/// Makes a test on each database from an `async fn(Place)`.
macro_rules! on_both {
    ($($promise:ident),*) => {$(
        mod $promise {
            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "builds the payments example"]
            async fn on_sqlite() {
                super::$promise($crate::rig::Place::sqlite()).await;
            }

            #[tokio::test(flavor = "multi_thread")]
            #[ignore = "needs PostgreSQL"]
            async fn on_postgres() {
                super::$promise($crate::rig::Place::postgres()).await;
            }
        }
    )*};
}
pub(crate) use on_both;
