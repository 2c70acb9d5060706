//! tower-http's layers below the client stack, where it cannot see what they do.

use std::io;

use http::{HeaderValue, Request, Response};
use tower::util::BoxCloneSyncService;
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::governance::Declaration;
use tower_ballast::http::{Body, Http, Plain, plain};
use tower_ballast::{Effect, ErrorKind, GovernanceLayer, Report};
use tower_http::auth::AddAuthorizationLayer;
use tower_http::follow_redirect::FollowRedirectLayer;
use tower_http::set_header::SetRequestHeaderLayer;

use crate::scripted::{Log, policy};

type Client = Plain<BoxCloneSyncService<Request<Body>, Response<Body>, io::Error>>;

/// Answers as each URL's host says, and logs the method, the host and the headers.
fn hosts() -> (Client, Log<String>) {
    let log = Log::new();
    let seen = log.clone();
    let service = service_fn(move |request: Request<Body>| {
        let (method, host) = (request.method(), request.uri().host().unwrap());
        seen.push(format!("{method} {host} {:?}", request.headers()));
        let reply = match host.strip_prefix("to-") {
            Some(next) => Response::builder()
                .status(303)
                .header("location", format!("http://{next}/")),
            None if host == "dead" => {
                let refused = io::Error::from(io::ErrorKind::ConnectionRefused);
                let unsent = tower_ballast::http::NotSent::new(refused);
                return std::future::ready(Err(io::Error::other(unsent)));
            }
            None => Response::builder().status(if host == "busy" { 429 } else { 200 }),
        };
        std::future::ready(Ok(reply.body(Body::empty()).unwrap()))
    });
    (plain(BoxCloneSyncService::new(service)), log)
}

fn count(log: &Log<String>, text: &str) -> usize {
    log.all().iter().filter(|seen| seen.contains(text)).count()
}

fn post(host: &str) -> Request<Body> {
    let request = Request::post(format!("http://{host}/"));
    request.body(Body::empty()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_token_that_a_layer_adds_reaches_no_fallback_from_either_side() {
    let stack = policy("fallback = [{ urls = 'http://other' }]").http_client();
    let (client, log) = hosts();

    let below = stack.layer(AddAuthorizationLayer::bearer("SECRET").layer(client.clone()));
    assert_eq!(below.oneshot(post("busy")).await.unwrap().status(), 429);
    assert_eq!(count(&log, "other"), 0);

    let stack = policy("fallback = [{ urls = 'http://other' }]").http_client();
    let above = AddAuthorizationLayer::bearer("SECRET").layer(stack.layer(client));
    assert_eq!(above.oneshot(post("busy")).await.unwrap().status(), 200);
    let last = log.all().pop().unwrap();
    assert!(last.contains("other") && !last.contains("authorization"));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_a_layer_below_adds_is_not_displaced_by_a_generated_one() {
    let (client, log) = hosts();
    let key = HeaderValue::from_static("order-17");
    let client = ServiceBuilder::new()
        .layer(policy("retry.upstream_honors_key = true").http_client())
        .layer(SetRequestHeaderLayer::if_not_present(
            "idempotency-key".parse().unwrap(),
            key,
        ))
        .service(client);
    client.oneshot(post("well")).await.unwrap();
    assert_eq!(count(&log, "order-17"), 1);
}

#[tokio::test(start_paused = true)]
async fn a_write_that_was_redirected_to_a_refusal_is_unknown_and_sent_once() {
    for host in ["to-busy", "to-dead"] {
        let (client, log) = hosts();
        let stack = policy("").http_client();
        let client = stack.layer(FollowRedirectLayer::new().layer(client));
        let effect = match client.oneshot(post(host)).await {
            Ok(response) => response.extensions().get::<Report>().unwrap().effect(),
            Err(error) => error.effect(),
        };
        assert_eq!(
            (effect, count(&log, "POST")),
            (Effect::Unknown, 1),
            "{host}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_restricted_dataset_is_not_given_to_a_layer_that_follows_redirects() {
    let (client, log) = hosts();
    let rules = "governance = { audit = 'none', restricted = ['sites -> to-elsewhere'] }";
    let client = (policy(rules).http_client()).layer(FollowRedirectLayer::new().layer(client));
    let mut request = post("to-elsewhere");
    let declared = Declaration::new().dataset("sites");
    request.extensions_mut().insert(declared);

    let error = client.oneshot(request).await.unwrap_err();
    assert_eq!((error.kind(), log.count()), (ErrorKind::Denied, 0));
}

#[tokio::test(start_paused = true)]
async fn a_box_may_hide_either_layer() {
    let (client, log) = hosts();
    let stack = policy("fallback = [{ urls = 'http://other' }]").http_client();
    let boxed = AddAuthorizationLayer::bearer("SECRET")
        .layer(client)
        .boxed_clone();
    stack.layer(boxed).oneshot(post("busy")).await.unwrap();
    assert_eq!(count(&log, "other"), 0);

    let (client, log) = hosts();
    let boxed = FollowRedirectLayer::new().layer(client).boxed_clone();
    let stack = policy("").http_client().layer(boxed.clone());
    stack.oneshot(post("to-busy")).await.unwrap();
    assert_eq!(count(&log, "POST"), 1);

    let governance = GovernanceLayer::new(Http::new()).restrict("sites", &["to-elsewhere"]);
    let by_hand = (governance, Http::new().adapter()).layer(boxed);
    let mut request = post("to-elsewhere");
    request
        .extensions_mut()
        .insert(Declaration::new().dataset("sites"));
    assert_eq!(
        by_hand.oneshot(request).await.unwrap_err().kind(),
        ErrorKind::Denied
    );
}
