use std::convert::Infallible;
use std::time::Duration;

use ballast_tests::{Fault, FaultProxy, Nginx, free_addr, wait_until};
use futures_util::stream;
use reqwest::Body;
use tower_ballast::{Effect, ErrorKind, EventKind, Policies, Repeat, Stop};
use tower_ballast_clients::reqwest::{Ballast, SendThrough};

use crate::{client, client_builder, policy, report, run_example};

pub(crate) const QUICK: &str = "retry = { max_attempts = 3, base_delay = '1ms' }\n";

/// How many requests that start so nginx has had.
pub(crate) async fn count(nginx: &Nginx, start: &str) -> usize {
    // nginx logs in order, so once this one is there, all the earlier ones are.
    let mark = format!("/mark-{}", nginx.requests().len());
    client().get(nginx.http_url() + &mark).send().await.unwrap();
    wait_until("the log", || {
        nginx.requests().iter().any(|line| line.contains(&mark))
    });
    nginx
        .requests()
        .iter()
        .filter(|line| line.starts_with(start))
        .count()
}

/// One of each kind that reqwest treats in its own way.
pub(crate) fn bodies() -> [Body; 3] {
    let pieces = ["an ", "order"].map(Ok::<_, Infallible>);
    [
        "an order".into(),
        "".into(),
        Body::wrap_stream(stream::iter(pieces)),
    ]
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn the_request_builder_and_the_response_work_as_ever() {
    let nginx = Nginx::start(
        "location /old { return 307 /echo?$args; }
         location /echo { return 200 '$request_method $args $content_length $http_authorization $http_x_request_timeout_ms'; }",
    );
    let request = client()
        .post(nginx.http_url() + "/old")
        .query(&[("a", "b c")]);
    let request = request.bearer_auth("t").json(&[1, 2]);
    let sending = request.send_through(&policy("")).into_future();
    let response = tokio::spawn(sending).await.unwrap().unwrap();
    assert_eq!(response.url().path(), "/echo");
    assert_eq!(response.remote_addr(), Some(nginx.addr()));
    assert_eq!(
        response.text().await.unwrap(),
        "POST a=b+c 5 Bearer t 10000"
    );
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_rate_limit_is_waited_out() {
    let nginx = Nginx::start_with(
        "limit_req_zone $server_port zone=all:32k rate=1r/s;",
        "location /file { limit_req zone=all; limit_req_status 429; add_header Retry-After 1 always; }",
    );
    std::fs::write(nginx.dir().join("www/file"), "contents").unwrap();
    let (client, service) = (client(), policy("retry.pause_on_throttle = true"));
    let get = || {
        client
            .get(nginx.http_url() + "/file")
            .send_through(&service)
            .into_future()
    };
    for response in futures_util::future::join_all([get(), get(), get()]).await {
        assert_eq!(response.unwrap().text().await.unwrap(), "contents");
    }
    assert!(count(&nginx, "GET /file 429").await > 0);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_compressed_billing_429_is_sent_once_and_relayed_unchanged() {
    let nginx = Nginx::start(
        "location /chat { return 429; error_page 429 /quota; }
         location /quota { gzip_static always; }",
    );
    let quota = nginx.dir().join("www/quota");
    std::fs::write(&quota, r#"{"error":{"code":"insufficient_quota"}}"#).unwrap();
    assert!(
        std::process::Command::new("gzip")
            .arg(&quota)
            .status()
            .unwrap()
            .success()
    );
    let request = client().get(nginx.http_url() + "/chat");
    let response = request.send_through(&policy(QUICK)).await.unwrap();
    assert_eq!(report(&response).failure().code(), "insufficient_quota");
    let on_disk = std::fs::read(quota.with_extension("gz")).unwrap();
    assert_eq!(response.bytes().await.unwrap(), on_disk);
    assert_eq!(count(&nginx, "GET /chat 429").await, 1);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_post_whose_reply_is_lost_is_sent_again_only_if_marked_safe() {
    let nginx = Nginx::start("location /orders { return 201; }");
    let proxy = FaultProxy::start(nginx.addr());
    let post = || {
        proxy.once(b"POST /", Fault::LoseReply);
        let request = client().post(proxy.http_url() + "/orders").body("an order");
        request.send_through(&policy(QUICK))
    };
    assert!(post().await.unwrap_err().is_outcome_unknown());
    assert_eq!(count(&nginx, "POST /orders").await, 1);
    assert_eq!(post().extension(Repeat::Safe).await.unwrap().status(), 201);
    assert_eq!(count(&nginx, "POST /orders").await, 3);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn an_upload_is_sent_again_whole() {
    let nginx = Nginx::start("location /up { dav_methods PUT; }");
    let proxy = FaultProxy::start(nginx.addr());
    for (body, expected) in bodies().into_iter().zip(["an order", "", "an order"]) {
        proxy.once(b"PUT /", Fault::Reset);
        let request = client().put(proxy.http_url() + "/up").body(body);
        let request = match expected {
            // nginx refuses a PUT of no stated length, and hyper states none for an empty one.
            "" => request.header("content-length", 0),
            _ => request,
        };
        let response = request.send_through(&policy(QUICK)).await.unwrap();
        assert_eq!(report(&response).attempts(), 2);
        assert_eq!(
            std::fs::read_to_string(nginx.dir().join("www/up")).unwrap(),
            expected
        );
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_post_is_not_repeated_when_the_page_that_it_redirects_to_refuses() {
    let nginx = Nginx::start(&format!(
        "location /to-closed {{ return 303 http://{}/; }}
         location /to-busy {{ return 302 /busy; }}
         location /to-itself {{ if ($request_method = POST) {{ return 303 /to-itself; }} return 429; }}
         location /busy {{ return 429; }}",
        free_addr()
    ));
    let post = |path: &str, body| {
        let request = client().post(nginx.http_url() + path).body::<Body>(body);
        request.send_through(&policy(QUICK))
    };
    for body in bodies() {
        assert!(
            post("/to-closed", body)
                .await
                .unwrap_err()
                .is_outcome_unknown()
        );
    }
    for body in bodies() {
        assert!(report(&post("/to-busy", body).await.unwrap()).is_outcome_unknown());
    }
    for body in bodies() {
        assert!(report(&post("/to-itself", body).await.unwrap()).is_outcome_unknown());
    }
    assert_eq!(count(&nginx, "POST /to-").await, 9);

    let response = post("/busy", "an order".into()).await.unwrap();
    assert_eq!(report(&response).attempts(), 3);
    let direct = client_builder().redirect(reqwest::redirect::Policy::none());
    let (direct, declared) = (
        direct.build().unwrap(),
        Ballast::new(&policy(QUICK)).without_redirects(),
    );
    for body in bodies() {
        let response = declared.send(direct.post(nginx.http_url() + "/busy").body(body));
        assert_eq!(report(&response.await.unwrap()).attempts(), 3);
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_cut_body_is_retried_within_buffer_limit_and_fails_beyond_it() {
    let nginx = Nginx::start("location /file { return 200 0123456789; }");
    let proxy = FaultProxy::start(nginx.addr());
    for (limit, expected) in [("1KiB", Some("0123456789")), ("0B", None)] {
        proxy.once(b"GET /", Fault::CutBody(4));
        let service = policy(&format!("{QUICK}http.buffer_limit = '{limit}'"));
        let response = client()
            .get(proxy.http_url() + "/file")
            .send_through(&service);
        assert_eq!(
            response.await.unwrap().text().await.ok().as_deref(),
            expected
        );
    }
    assert_eq!(proxy.struck().len(), 2);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn reqwests_own_timeout_bounds_each_attempt_and_is_retried() {
    let nginx = Nginx::start("");
    nginx.freeze();
    let request = client()
        .get(nginx.http_url())
        .timeout(Duration::from_millis(50));
    let error = request.send_through(&policy(QUICK)).await.unwrap_err();
    assert_eq!(
        (error.failure().code(), error.attempts()),
        ("ReadTimeoutError", 3)
    );
    assert!(error.downcast_ref::<reqwest::Error>().unwrap().is_timeout());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs nginx"]
async fn a_post_outlasts_a_restart() {
    let mut nginx = Nginx::start("location /orders { return 201; }");
    nginx.stop();
    let toml = "retry = { max_attempts = 50, max_delay = '1s' }\nbreaker.enabled = false";
    let policies = Policies::parse("web", toml).unwrap();
    let mut events = policies.subscribe();
    let request = client().post(nginx.http_url() + "/orders").body("an order");
    let call = tokio::spawn(
        request
            .send_through(&policies.service("web").unwrap())
            .into_future(),
    );
    wait_until("a retry", || {
        events
            .try_recv()
            .is_some_and(|event| matches!(event.kind(), EventKind::Retrying { .. }))
    });
    nginx.restart();
    assert_eq!(call.await.unwrap().unwrap().status(), 201);
    assert_eq!(count(&nginx, "POST /orders").await, 1);
}

#[tokio::test]
async fn a_refused_post_is_retried_and_its_error_keeps_no_secret() {
    let url = format!("http://user:secret@{}/secret?key=secret", free_addr());
    for body in bodies() {
        let request = client().post(&url).body(body).send_through(&policy(QUICK));
        let shown = format!("{request:?}");
        let error = request.await.unwrap_err();
        assert_eq!((error.attempts(), error.effect()), (3, Effect::NotApplied));
        let shown = format!("{shown} {error:#} {error:?}");
        assert!(!shown.contains("secret"), "{shown}");
    }
}

#[tokio::test]
async fn calls_share_one_breaker() {
    let timed = "breaker = { on_open = 'refuse', failure_threshold = 3 }";
    let service = policy(&format!("{QUICK}{timed}"));
    let url = format!("http://{}/", free_addr());
    let first = client().get(&url).send_through(&service).await.unwrap_err();
    assert_eq!(first.stop(), Some(Stop::Attempts));
    let second = client().get(&url).send_through(&service).await.unwrap_err();
    assert_eq!(second.kind(), ErrorKind::BreakerOpen);
}

#[tokio::test]
async fn a_request_that_cannot_be_built_is_not_sent() {
    let closed = free_addr();
    for request in [
        client().get("secret"),
        client().get(format!("ftp://{closed}/?key=secret")),
        client()
            .get(format!("http://{closed}/?key=secret"))
            .header("a", "\n"),
    ] {
        let error = request.send_through(&policy("")).await.unwrap_err();
        assert_eq!(
            (error.failure().code(), error.attempts()),
            ("InvalidRequest", 0)
        );
        assert!(!format!("{error:?}").contains("secret"));
    }
}

#[test]
#[ignore = "needs nginx"]
fn the_reqwest_example_runs() {
    let nginx = Nginx::start("location / { return 503; }");
    let printed = run_example("reqwest", &[&nginx.http_url()]);
    assert!(printed.contains("attempts: 3"), "{printed}");
}
