//! The stack in a chain of reqwest-middleware.

use std::io;
use std::sync::{Arc, Mutex};

use ballast_tests::{Fault, FaultProxy, Nginx, free_addr};
use http::Extensions;
use reqwest::{Request, Response};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next};
use tower_ballast::{Context, Effect, Error, Repeat};
use tower_ballast_clients::reqwest::Ballast;

use crate::nginx::{QUICK, bodies, count};
use crate::{client, client_builder, policy, report, run_example};

/// Notes each request's body and whether it has a deadline, and leaves a mark in the extensions.
#[derive(Clone, Default)]
struct Notes(Arc<Mutex<Vec<String>>>);

#[async_trait::async_trait]
impl Middleware for Notes {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        let body = request.body().and_then(|body| body.as_bytes());
        let body = body.map(String::from_utf8_lossy);
        let note = format!("{body:?} {}", Context::current().deadline().is_some());
        self.0.lock().unwrap().push(note);
        extensions.insert(self.0.lock().unwrap().len());
        next.run(request, extensions).await
    }
}

/// Sends the request, and then fails to reach some other server.
struct FailsAfterwards;

#[async_trait::async_trait]
impl Middleware for FailsAfterwards {
    async fn handle(
        &self,
        request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> reqwest_middleware::Result<Response> {
        next.run(request, extensions).await?;
        let refused = io::Error::from(io::ErrorKind::ConnectionRefused);
        Err(reqwest_middleware::Error::middleware(refused))
    }
}

fn guarded(toml: &str) -> ClientWithMiddleware {
    let ballast = Ballast::new(&policy(toml));
    ClientBuilder::new(client()).with(ballast).build()
}

fn ours(result: reqwest_middleware::Result<Response>) -> Error {
    match result.unwrap_err() {
        reqwest_middleware::Error::Middleware(error) => error.downcast().unwrap(),
        other => panic!("{other:?} did not come from the stack"),
    }
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn middleware_before_it_sees_the_call_and_middleware_after_it_each_attempt() {
    let nginx = Nginx::start("return 200 '$request_method $content_length';");
    let (proxy, before, after) = (
        FaultProxy::start(nginx.addr()),
        Notes::default(),
        Notes::default(),
    );
    let client = ClientBuilder::new(client())
        .with(before.clone())
        .with(Ballast::new(&policy(&format!(
            "{QUICK}timeout.attempt = '1s'"
        ))))
        .with(after.clone())
        .build();
    proxy.once(b"PUT /", Fault::Stall);
    proxy.once(b"PUT /", Fault::LoseReply);
    let request = client.put(proxy.http_url()).body("rope").build().unwrap();
    let mut extensions = Extensions::new();
    let sent = client.execute_with_extensions(request, &mut extensions);
    let response = sent.await.unwrap();
    assert_eq!(report(&response).attempts(), 3);
    assert_eq!(response.url().port(), Some(proxy.addr().port()));
    assert_eq!(response.text().await.unwrap(), "PUT 4");
    assert_eq!(*before.0.lock().unwrap(), ["Some(\"rope\") false"]);
    assert_eq!(*after.0.lock().unwrap(), ["Some(\"rope\") true"; 3]);
    assert_eq!(extensions.get(), Some(&3_usize));

    client.get(proxy.http_url()).send().await.unwrap();
    assert_eq!(after.0.lock().unwrap()[3], "None true");
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_post_is_repeated_only_if_it_is_safe_or_certainly_met_no_redirect() {
    let closed = format!("http://{}/", free_addr());
    let nginx = Nginx::start(&format!(
        "location /to-closed {{ return 303 {closed}; }}
         location /to-itself {{ if ($request_method = POST) {{ return 303 /to-itself; }} return 429; }}
         location /busy {{ return 429; }}
         location /broken {{ return 500; }}"
    ));
    let url = |path| nginx.http_url() + path;
    for body in bodies() {
        let sent = guarded(QUICK).post(url("/to-closed")).body(body).send();
        assert!(ours(sent.await).is_outcome_unknown());
    }
    for body in bodies() {
        let sent = guarded(QUICK).post(url("/to-itself")).body(body).send();
        assert!(report(&sent.await.unwrap()).is_outcome_unknown());
    }
    assert_eq!(count(&nginx, "POST /to-").await, 6);

    let direct = || {
        let client = client_builder().redirect(reqwest::redirect::Policy::none());
        let ballast = Ballast::new(&policy(QUICK)).without_redirects();
        let client = ClientBuilder::new(client.build().unwrap());
        client.with(ballast).build()
    };
    for body in bodies() {
        let response = direct().post(url("/busy")).body(body).send().await;
        assert_eq!(report(&response.unwrap()).attempts(), 3);
    }
    let refused = ours(direct().post(closed + "?key=hunter2").send().await);
    assert_eq!(
        (refused.attempts(), refused.effect()),
        (3, Effect::NotApplied)
    );
    assert!(!format!("{refused:#} {refused:?}").contains("hunter2"));

    direct().post(url("/broken")).send().await.unwrap();
    assert_eq!(count(&nginx, "POST /broken").await, 1);
    let marked = guarded(QUICK).post(url("/broken"));
    marked.with_extension(Repeat::Safe).send().await.unwrap();
    assert_eq!(count(&nginx, "POST /broken").await, 4);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_later_middlewares_error_has_an_unknown_effect_and_opens_no_breaker() {
    let nginx = Nginx::start("return 200;");
    let client = ClientBuilder::new(client())
        .with(Ballast::new(&policy(QUICK)).without_redirects())
        .with(FailsAfterwards)
        .build();
    for _ in 0..8 {
        let error = ours(client.post(nginx.http_url()).send().await);
        assert!(error.is_outcome_unknown() && error.downcast_ref::<io::Error>().is_some());
    }
    assert_eq!(count(&nginx, "POST /").await, 8);
}

#[tokio::test]
#[ignore = "needs nginx"]
async fn a_cut_download_fails_visibly_and_announces_no_resume() {
    let nginx = Nginx::start("add_header etag '\"1\"'; return 200 0123456789;");
    let proxy = FaultProxy::start(nginx.addr());
    let policies = tower_ballast::Policies::parse("web", "http.resume = true").unwrap();
    let mut events = policies.subscribe();
    let ballast = Ballast::new(&policies.service("web").unwrap());
    let client = ClientBuilder::new(client()).with(ballast).build();
    proxy.once(b"GET /", Fault::CutBody(4));
    let response = client.get(proxy.http_url()).send().await.unwrap();
    assert!(response.bytes().await.is_err());
    assert_eq!(events.try_recv(), None);
}

#[test]
#[ignore = "needs nginx"]
fn the_example_sends_one_request_for_twenty_callers() {
    let nginx = Nginx::start("return 200 overcast;");
    let proxy = FaultProxy::start(nginx.addr());
    proxy.once(b"GET /", Fault::Reset);
    let printed = run_example("cached", &[&proxy.http_url()]);
    assert_eq!(printed, "20 callers got: overcast\n");
    assert_eq!(proxy.count_sent(b"GET /"), 2, "the reset, and its retry");
}
