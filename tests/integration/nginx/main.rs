//! The client stack against real nginx.

use std::time::{Duration, Instant};

use ballast_tests::{Nginx, free_addr, wait_until};
use http::{Request, Response};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::TokioExecutor;
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, HttpClient};
use tower_ballast::{Effect, Error, ErrorKind, EventKind, Policies, Report, Stop, Subscription};

#[derive(Clone)]
struct Caller {
    policies: Policies,
    client: HttpClient<Client<HttpConnector, Body>>,
    base: String,
}

impl Caller {
    fn new(nginx: &Nginx, policy: &str) -> Self {
        let policy = format!(
            "preset = 'http-api'\ntimeout.attempt = '1m'\nretry.base_delay = '10ms'\n{policy}"
        );
        let policies = Policies::parse("nginx", &policy).unwrap();
        let client = Client::builder(TokioExecutor::new()).build_http();
        let client = policies
            .service("nginx")
            .unwrap()
            .http_client()
            .layer(client);
        Caller {
            policies,
            client,
            base: nginx.http_url(),
        }
    }

    fn call(
        &self,
        method: &str,
        path: &str,
    ) -> impl Future<Output = Result<Response<Body>, Error>> + use<> {
        let request = Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.base));
        self.client
            .clone()
            .oneshot(request.body(Body::empty()).unwrap())
    }
}

fn report(response: &Response<Body>) -> &Report {
    response.extensions().get().expect("the call met a failure")
}

/// nginx's own account of the first `count` requests.
fn logged(nginx: &Nginx, count: usize) -> Vec<String> {
    wait_until("nginx has logged the requests", || {
        nginx.requests().len() >= count
    });
    nginx.requests()
}

async fn next_retry(events: &mut Subscription) -> String {
    loop {
        match events.recv().await.unwrap().kind() {
            EventKind::Retrying { failure, .. } => return failure.code().to_owned(),
            EventKind::Failed { report, .. } => panic!("the call ended first: {report:?}"),
            _ => {}
        }
    }
}

/// Enough attempts to outlast the start of a server on a loaded machine.
const PATIENT: &str =
    "retry.max_attempts = 1000\nretry.max_delay = '200ms'\nretry.budget.burst = 1000
    breaker.enabled = false";

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_429_is_waited_out_for_as_long_as_nginx_asks() {
    let nginx = Nginx::start_with(
        "limit_req_zone $server_port zone=all:64k rate=30r/m; limit_req_status 429;",
        "location / { limit_req zone=all; add_header Retry-After 2 always; empty_gif; }",
    );
    let caller = Caller::new(&nginx, "");
    let start = Instant::now();
    let (first, second) = tokio::join!(caller.call("GET", "/"), caller.call("GET", "/"));
    assert_eq!(
        [first, second].map(|response| response.unwrap().status()),
        [200, 200]
    );
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(logged(&nginx, 3), ["GET / 200", "GET / 429", "GET / 200"]);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_502_is_retried_for_a_get_and_not_for_a_post() {
    let nginx = Nginx::start(&format!(
        "location / {{ proxy_pass http://{}; }}",
        free_addr()
    ));
    let caller = Caller::new(&nginx, "");

    let get = caller.call("GET", "/").await.unwrap();
    assert_eq!(
        (get.status().as_u16(), report(&get).stop()),
        (502, Some(Stop::Attempts))
    );
    let page = get.into_body().bytes(1 << 16).await.unwrap();
    assert!(String::from_utf8_lossy(&page).contains("<center>nginx"));

    let post = caller.call("POST", "/").await.unwrap();
    assert!(report(&post).is_outcome_unknown());
    assert_eq!(
        logged(&nginx, 6),
        [&["GET / 502"; 5][..], &["POST / 502"]].concat()
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn a_502_is_ridden_out_while_the_server_behind_nginx_restarts() {
    let mut behind = Nginx::start("location / { return 200 back; }");
    let nginx = Nginx::start(&format!(
        "location / {{ proxy_pass {}; }}",
        behind.http_url()
    ));
    let caller = Caller::new(&nginx, PATIENT);
    let mut events = caller.policies.subscribe();

    behind.stop();
    let call = tokio::spawn(caller.call("GET", "/"));
    assert_eq!(next_retry(&mut events).await, "HTTP_502");
    behind.restart();
    assert_eq!(
        call.await
            .unwrap()
            .unwrap()
            .into_body()
            .bytes(4)
            .await
            .unwrap(),
        "back"
    );
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_dropped_connection_is_retried_for_a_get_and_unknown_for_a_post() {
    // 444 makes nginx close the connection without a reply.
    let nginx = Nginx::start("location / { return 444; }");
    let caller = Caller::new(&nginx, "");

    let get = caller.call("GET", "/").await.unwrap_err();
    assert_eq!((get.attempts(), get.stop()), (5, Some(Stop::Attempts)));
    let post = caller.call("POST", "/").await.unwrap_err();
    assert_eq!(
        (post.effect(), post.stop()),
        (Effect::Unknown, Some(Stop::UnsafeToRepeat))
    );
    assert_eq!(
        logged(&nginx, 6),
        [&["GET / 444"; 5][..], &["POST / 444"]].concat()
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn a_get_and_a_post_both_ride_out_a_restart_and_the_post_arrives_once() {
    let mut nginx = Nginx::start("location / { return 200; }");
    let caller = Caller::new(&nginx, PATIENT);
    // This leaves a pooled connection for the restart to break.
    assert_eq!(caller.call("GET", "/before").await.unwrap().status(), 200);
    logged(&nginx, 1);

    for (method, count) in [("GET", 2), ("POST", 3)] {
        // A POST on a connection that has just broken would rightly end as unknown.
        let caller = if method == "GET" {
            caller.clone()
        } else {
            Caller::new(&nginx, PATIENT)
        };
        let mut events = caller.policies.subscribe();
        nginx.stop();
        let call = tokio::spawn(caller.call(method, "/during"));
        while next_retry(&mut events).await != "ConnectionRefusedError" {}
        nginx.restart();
        let response = call.await.unwrap().unwrap();
        assert!(response.status() == 200 && report(&response).attempts() > 1);
        logged(&nginx, count);
    }
    assert_eq!(
        nginx.requests(),
        ["GET /before 200", "GET /during 200", "POST /during 200"]
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn the_breaker_opens_while_nginx_is_down_and_closes_once_it_is_back() {
    let mut nginx = Nginx::start("location / { return 200; }");
    let caller = Caller::new(
        &nginx,
        "breaker = { failure_threshold = 5, recovery_timeout = '3s' }",
    );
    nginx.stop();
    assert_eq!(caller.call("GET", "/").await.unwrap_err().attempts(), 5);
    let refused = caller.call("GET", "/").await.unwrap_err();
    assert_eq!(
        (refused.kind(), refused.attempts()),
        (ErrorKind::BreakerOpen, 0)
    );

    nginx.restart();
    tokio::time::sleep(refused.retry_after().unwrap()).await;
    for _ in 0..5 {
        assert_eq!(caller.call("GET", "/").await.unwrap().status(), 200);
    }
}
