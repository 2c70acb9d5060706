//! A real tonic client and server, on loopback.

use std::error::Error as _;
use std::future::{pending, ready};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use tokio::net::TcpListener;
use tonic::metadata::MetadataMap;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Server};
use tonic::{Code, Request, Response, Status};
use tonic_health::pb::health_client::HealthClient;
use tonic_health::pb::health_server::{Health, HealthServer};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};
use tower::Layer;
use tower_ballast::http::HttpClient;
use tower_ballast::{Effect, Error, Repeat};

use crate::script::service as policy;

const QUICK: &str = "retry = { max_attempts = 3, base_delay = '1ms' }\n";
const SAFE: &str = "repeat = 'safe'\nretry = { max_attempts = 3, base_delay = '1ms' }\n";

type Script = dyn Fn(usize) -> BoxFuture<'static, Result<(), Status>> + Send + Sync;

/// Answers its nth call as the script says, and keeps each call's metadata.
#[derive(Clone)]
struct Scripted {
    script: Arc<Script>,
    seen: Arc<Mutex<Vec<MetadataMap>>>,
}

#[tonic::async_trait]
impl Health for Scripted {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        assert!(!request.get_ref().service.is_empty());
        let number = self.calls();
        self.seen.lock().unwrap().push(request.metadata().clone());
        (self.script)(number).await?;
        Ok(Response::new(HealthCheckResponse::default()))
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        self.seen.lock().unwrap().push(request.metadata().clone());
        let message = |result: Result<(), Status>| result.map(|()| HealthCheckResponse::default());
        let script = self.script.clone();
        let messages = stream::iter(0..).then(move |n| script(n)).map(message);
        Ok(Response::new(messages.boxed()))
    }
}

impl Scripted {
    fn new<F>(script: impl Fn(usize) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<(), Status>> + Send + 'static,
    {
        let script = Arc::new(move |n| script(n).boxed());
        let seen = Arc::default();
        Self { script, seen }
    }

    /// Serves it, behind the server stack if there is a policy.
    async fn serve(&self, behind: Option<&str>) -> SocketAddr {
        let (listener, addr) = listen().await;
        let incoming = TcpIncoming::from(listener);
        let service = HealthServer::new(self.clone());
        match behind {
            None => tokio::spawn(Server::builder().serve_with_incoming(service, incoming)),
            Some(toml) => {
                let mut server = Server::builder().layer(policy(toml).http_server());
                tokio::spawn(server.add_service(service).serve_with_incoming(incoming))
            }
        };
        addr
    }

    fn calls(&self) -> usize {
        self.seen.lock().unwrap().len()
    }

    fn header(&self, name: &str) -> Vec<Option<String>> {
        let seen = self.seen.lock().unwrap();
        let value = |map: &MetadataMap| Some(map.get(name)?.to_str().unwrap().to_owned());
        seen.iter().map(value).collect()
    }
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let addr = listener.local_addr().unwrap();
    (listener, addr)
}

fn channel(addr: SocketAddr) -> Channel {
    let endpoint = Channel::from_shared(format!("http://{addr}")).unwrap();
    endpoint.connect_lazy()
}

fn client(addr: SocketAddr, toml: &str) -> HealthClient<HttpClient<Channel>> {
    HealthClient::new(policy(toml).http_client().layer(channel(addr)))
}

fn question() -> Request<HealthCheckRequest> {
    let service = "stock".to_owned();
    Request::new(HealthCheckRequest { service })
}

fn status(code: Code, pushback: Option<&'static str>) -> Status {
    let mut status = Status::new(code, "scripted");
    if let Some(pushback) = pushback {
        let metadata = status.metadata_mut();
        metadata.insert("grpc-retry-pushback-ms", pushback.parse().unwrap());
    }
    status
}

fn metadata<'a>(status: &'a Status, name: &str) -> &'a str {
    status
        .metadata()
        .get(name)
        .map_or("", |value| value.to_str().unwrap())
}

#[tokio::test]
async fn a_safe_call_is_retried_with_its_deadline_and_attempt_number() {
    let server = Scripted::new(|n| ready((n == 2).then_some(()).ok_or(Status::unavailable(""))));
    let mut client = client(server.serve(None).await, QUICK);
    let mut request = question();
    request.extensions_mut().insert(Repeat::Safe);
    client.check(request).await.unwrap();
    let previous = server.header("grpc-previous-rpc-attempts");
    assert_eq!(previous, [None, Some("1".into()), Some("2".into())]);
    assert_eq!(
        server.header("grpc-timeout"),
        vec![Some("10000m".into()); 3]
    );
}

#[tokio::test]
async fn the_status_and_its_pushback_decide_what_is_retried() {
    for (policy, code, pushback, calls) in [
        (SAFE, Code::Unavailable, None, 3),
        (SAFE, Code::ResourceExhausted, None, 3),
        (SAFE, Code::Unavailable, Some("-1"), 1),
        (SAFE, Code::Unavailable, Some("soon"), 1),
        (SAFE, Code::Unavailable, Some("600000"), 1),
        (SAFE, Code::Internal, Some("1"), 1),
        (SAFE, Code::NotFound, None, 1),
        (QUICK, Code::Unavailable, None, 1),
        (QUICK, Code::Unavailable, Some("1"), 1),
        (SAFE, Code::Unavailable, Some("1"), 3),
        (QUICK, Code::DeadlineExceeded, Some("1"), 1),
    ] {
        let server = Scripted::new(move |_| ready(Err(status(code, pushback))));
        let mut client = client(server.serve(None).await, policy);
        let status = client.check(question()).await.unwrap_err();
        assert_eq!((status.code(), status.message()), (code, "scripted"));
        assert_eq!(server.calls(), calls, "{code:?} {pushback:?}");
        assert_eq!(metadata(&status, "ballast-attempts"), calls.to_string());
    }
}

#[tokio::test]
async fn a_pushback_that_says_nothing_was_applied_is_retried_for_any_method() {
    let server = Scripted::new(|_| {
        let mut status = status(Code::Unavailable, Some("1"));
        let effect = "not-applied".parse().unwrap();
        status.metadata_mut().insert("ballast-effect", effect);
        ready(Err(status))
    });
    let mut client = client(server.serve(None).await, QUICK);
    client.check(question()).await.unwrap_err();
    assert_eq!(server.calls(), 3);
}

#[tokio::test]
async fn a_call_that_gives_up_tells_its_caller_not_to_retry() {
    for (policy, code, pushback, told) in [
        (SAFE, Code::Unavailable, None, "-1"),
        (SAFE, Code::Unavailable, Some("1"), "-1"),
        (QUICK, Code::Unavailable, None, "-1"),
        (SAFE, Code::NotFound, None, ""),
        ("retry.enabled = false", Code::Unavailable, Some("7"), "-1"),
        (
            "repeat = 'safe'\nretry.enabled = false",
            Code::Unavailable,
            Some("7"),
            "7",
        ),
    ] {
        let server = Scripted::new(move |_| ready(Err(status(code, pushback))));
        let mut client = client(server.serve(None).await, policy);
        let status = client.check(question()).await.unwrap_err();
        assert_eq!(
            metadata(&status, "grpc-retry-pushback-ms"),
            told,
            "{policy} {code:?}"
        );
    }
}

#[tokio::test]
async fn a_policy_can_name_a_method() {
    let server = Scripted::new(|_| ready(Err(Status::unavailable(""))));
    let policy = format!("{QUICK}operations.Check.repeat = 'safe'");
    let mut client = client(server.serve(None).await, &policy);
    client.check(question()).await.unwrap_err();
    assert_eq!(server.calls(), 3);
}

#[tokio::test]
async fn our_errors_reach_the_caller_as_the_matching_status() {
    let (_, closed) = listen().await;
    let timed = "breaker = { on_open = 'refuse', failure_threshold = 3 }";
    let mut client = client(closed, &format!("{QUICK}{timed}"));
    for (code, attempts) in [("ConnectionRefusedError", 3), ("BreakerOpen", 0)] {
        let status = client.check(question()).await.unwrap_err();
        assert_eq!(status.code(), Code::Unavailable);
        let error: &Error = status.source().unwrap().downcast_ref().unwrap();
        assert_eq!((error.failure().code(), error.attempts()), (code, attempts));
        assert_eq!(error.effect(), Effect::NotApplied);
    }
}

#[tokio::test]
async fn a_call_that_hangs_is_deadline_exceeded_and_is_sent_once() {
    let server = Scripted::new(|_| pending());
    let mut client = client(server.serve(None).await, "timeout.attempt = '300ms'");
    let status = client.check(question()).await.unwrap_err();
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert_eq!(metadata(&status, "ballast-effect"), "unknown");
    assert_eq!(metadata(&status, "ballast-attempts"), "1");
}

#[tokio::test]
async fn a_stream_that_fails_or_stalls_after_a_message_is_not_retried() {
    for (stalls, code) in [(false, Code::Unavailable), (true, Code::DeadlineExceeded)] {
        let server = Scripted::new(move |n| async move {
            match n {
                0 => Ok(()),
                _ if stalls => pending().await,
                _ => Err(Status::unavailable("")),
            }
        });
        let idle = if stalls { "1s" } else { "1m" };
        let policy = format!("{SAFE}timeout.idle = '{idle}'");
        let mut client = client(server.serve(None).await, &policy);
        let mut messages = client.watch(question()).await.unwrap().into_inner();
        messages.message().await.unwrap().unwrap();
        assert_eq!(messages.message().await.unwrap_err().code(), code);
        assert_eq!(server.header("grpc-timeout"), [None]);
    }
}

#[tokio::test]
async fn a_refused_stream_is_retried_even_for_unsafe_work() {
    use h2::Reason;
    for (reason, attempts) in [(Reason::REFUSED_STREAM, "3"), (Reason::INTERNAL_ERROR, "1")] {
        let (listener, addr) = listen().await;
        tokio::spawn(async move {
            let (socket, _) = listener.accept().await.unwrap();
            let mut connection = h2::server::handshake(socket).await.unwrap();
            while let Some(Ok((_request, mut respond))) = connection.accept().await {
                respond.send_reset(reason);
            }
        });
        let status = client(addr, QUICK).check(question()).await.unwrap_err();
        assert_eq!(metadata(&status, "ballast-attempts"), attempts, "{status}");
    }
}

#[tokio::test]
async fn a_servers_refusals_are_statuses_that_a_plain_client_reads() {
    let server = Scripted::new(|_| pending());
    let policy =
        "timeout.attempt = '50ms'\nbreaker = { on_open = 'refuse', failure_threshold = 1 }";
    let mut plain = HealthClient::new(channel(server.serve(Some(policy)).await));
    let late = plain.check(question()).await.unwrap_err();
    assert_eq!(late.code(), Code::DeadlineExceeded);
    let open = plain.check(question()).await.unwrap_err();
    assert_eq!(open.code(), Code::Unavailable);
    assert_eq!(open.message(), "The breaker is open");
    let pushback: i32 = metadata(&open, "grpc-retry-pushback-ms").parse().unwrap();
    assert!((1..=300_000).contains(&pushback), "{pushback}");
}

/// A server whose handler calls `back` and passes its failure on.
async fn relay_to(back: &Scripted, policy: &str) -> (Scripted, SocketAddr) {
    let client = client(back.serve(None).await, policy);
    let middle = Scripted::new(move |_| {
        let mut client = client.clone();
        async move { client.check(question()).await.map(drop) }
    });
    let addr = middle.serve(Some("")).await;
    (middle, addr)
}

#[tokio::test]
async fn exhaustion_and_the_deadline_travel_across_hops() {
    let back = Scripted::new(|_| ready(Err(Status::unavailable(""))));
    let (middle, addr) = relay_to(&back, SAFE).await;
    let mut front = client(addr, &format!("{SAFE}timeout.attempt = '8s'"));
    let status = front.check(question()).await.unwrap_err();
    assert_eq!(status.code(), Code::Unavailable);
    assert_eq!(metadata(&status, "grpc-retry-pushback-ms"), "-1");
    assert_eq!((middle.calls(), back.calls()), (1, 3));
    for timeout in back.header("grpc-timeout") {
        let millis: u32 = timeout.unwrap().trim_end_matches('m').parse().unwrap();
        assert!(millis < 8000, "{millis}");
    }
}

#[tokio::test]
async fn a_relayed_refusal_does_not_let_unsafe_work_be_repeated() {
    let back = Scripted::new(|_| ready(Err(status(Code::Unavailable, Some("1")))));
    let (middle, addr) = relay_to(&back, "retry.max_attempts = 1").await;
    let status = client(addr, QUICK).check(question()).await.unwrap_err();
    assert_eq!(metadata(&status, "ballast-effect"), "unknown");
    assert_eq!(middle.calls(), 1);
}

#[tokio::test]
async fn a_handler_passes_any_nested_error_on_with_a_question_mark() {
    let nested = policy(SAFE);
    let server = Scripted::new(move |_| {
        let call = nested.call();
        let refused = || {
            ready(Err(std::io::Error::from(
                std::io::ErrorKind::ConnectionRefused,
            )))
        };
        async move { Ok(call.run(refused).await?) }
    });
    let mut client = client(server.serve(Some("")).await, SAFE);
    let status = client.check(question()).await.unwrap_err();
    assert_eq!((status.code(), server.calls()), (Code::Unavailable, 1));
}

#[tokio::test]
async fn a_keyed_call_runs_once_and_its_repeat_waits_for_the_result() {
    let release = Arc::new(tokio::sync::Notify::new());
    let gate = release.clone();
    let server = Scripted::new(move |_| gate.clone().notified_owned().map(Ok));
    let addr = server.serve(Some("idempotency.scope = 'none'")).await;
    let keyed = |service: &str| {
        let mut request = Request::new(HealthCheckRequest {
            service: service.into(),
        });
        request
            .metadata_mut()
            .insert("idempotency-key", "k".parse().unwrap());
        request
    };
    let mut plain = HealthClient::new(channel(addr));
    let (mut first, request) = (plain.clone(), keyed("stock"));
    let first = tokio::spawn(async move { first.check(request).await });
    while server.calls() == 0 {
        tokio::task::yield_now().await;
    }

    let in_flight = client(addr, "retry.max_attempts = 2")
        .check(keyed("stock"))
        .await
        .unwrap_err();
    assert_eq!(in_flight.code(), Code::Aborted);
    assert_eq!(metadata(&in_flight, "ballast-attempts"), "2");
    release.notify_one();
    first.await.unwrap().unwrap();

    let repeat = plain.check(keyed("stock")).await.unwrap();
    assert!(repeat.metadata().contains_key("idempotent-replayed"));
    let reused = plain.check(keyed("other")).await.unwrap_err();
    assert_eq!((reused.code(), server.calls()), (Code::InvalidArgument, 1));
}
