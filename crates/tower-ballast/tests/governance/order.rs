//! A `GovernanceLayer` holds wherever it stands among layers built by hand.

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;

use http::{Request, Response};
use tokio::time::sleep;
use tower::buffer::Buffer;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::governance::Declaration;
use tower_ballast::http::{Body, Http, HttpCodec};
use tower_ballast::idempotency::{MemoryStore, Scope};
use tower_ballast::{
    CircuitBreakerLayer, Error, FnProtocol, GovernanceLayer, IdempotencyLayer, LimitLayer,
    Policies, Repeat, RetryLayer,
};

use crate::rig::*;

fn protocol() -> FnProtocol<(), u32> {
    FnProtocol::new().repeat(|()| Repeat::Safe).classify(busy)
}

pub(crate) fn consent<P>(world: &Arc<World>, protocol: P) -> GovernanceLayer<P> {
    GovernanceLayer::new(protocol)
        .require_consent(world.clone(), "api")
        .ledger(world.clone())
}

#[tokio::test(start_paused = true)]
async fn above_a_retry_it_stops_the_next_attempt_even_through_a_box() {
    for (is_boxed, story) in [
        (false, &["retry 2", "denied 3 NoConsent"][..]),
        (true, &["denied 3 NoConsent"]),
    ] {
        let world = World::new();
        let backend = world.clone();
        let retried = RetryLayer::new(protocol()).layer(service_fn(move |()| backend.send(9)));
        let governance = consent(&world, protocol());
        let service = match is_boxed {
            true => governance.layer(retried.boxed_clone()).boxed_clone(),
            false => governance.layer(retried).boxed_clone(),
        };
        let (result, ()) = tokio::join!(on_behalf_of("ann", service.oneshot(())), async {
            sleep(SLEEP * 2).await;
            world.withdraw();
        });
        assert!(result.is_err());
        assert_eq!(world.sent(), 2);
        assert_eq!(world.story(), story);
    }
}

#[tokio::test(start_paused = true)]
async fn above_a_queue_it_stops_a_call_that_has_waited() {
    let world = World::new();
    let backend = world.clone();
    let service = ServiceBuilder::new()
        .layer(consent(&world, protocol()))
        .layer(LimitLayer::new(protocol()).max_concurrency(1))
        .service_fn(move |()| {
            let (backend, sent) = (backend.clone(), backend.send(0));
            async move {
                sleep(SLEEP / 100).await;
                backend.withdraw();
                sent.await
            }
        });
    let ask = || on_behalf_of("ann", service.clone().oneshot(()));
    let (first, second) = tokio::join!(ask(), ask());
    assert_eq!((first.unwrap(), &*denial(second)), (1, "NoConsent"));
}

#[tokio::test(start_paused = true)]
async fn above_an_open_breaker_it_stops_a_call_that_has_waited() {
    let world = World::new();
    let backend = world.clone();
    let breaker = CircuitBreakerLayer::new(protocol()).failure_threshold(2);
    let service = ServiceBuilder::new()
        .layer(consent(&world, protocol()))
        .layer(breaker)
        .service_fn(move |()| {
            drop(backend.send(0));
            std::future::ready(Err::<u32, _>(std::io::Error::from(
                ErrorKind::ConnectionRefused,
            )))
        });
    let ask = || on_behalf_of("ann", service.clone().oneshot(()));
    ask().await.unwrap_err();
    sleep(Duration::from_secs(1)).await;
    ask().await.unwrap_err();
    let (waited, ()) = tokio::join!(ask(), async {
        sleep(Duration::from_millis(1)).await;
        world.withdraw();
    });
    assert_eq!((&*denial(waited), world.sent()), ("NoConsent", 2));
}

pub(crate) fn ok(_: Request<Body>) -> std::future::Ready<std::io::Result<Response<Body>>> {
    std::future::ready(Ok(Response::new(Body::empty())))
}

#[tokio::test(start_paused = true)]
async fn below_the_keys_it_guards_stored_results_even_after_a_restart() {
    // Other records for the same purpose have no say.
    let _unrelated = consent(&Arc::default(), Http::new());
    for waits_for_ready in [false, true] {
        let (world, store, http) = (World::new(), MemoryStore::new(10, 1 << 20), Http::new());
        let pay = || {
            let keys = IdempotencyLayer::new(
                "api",
                Scope::None,
                store.clone(),
                http.clone(),
                http.client_codec(),
            );
            let retry = RetryLayer::new(http.clone()).wait_for_ready(waits_for_ready);
            let inner =
                (retry, consent(&world, http.clone()), http.adapter()).layer(service_fn(ok));
            let request = Request::post("http://a/").header("idempotency-key", "k");
            let service = keys.layer(inner.boxed_clone());
            on_behalf_of("ann", service.oneshot(request.body(Body::empty()).unwrap()))
        };
        pay().await.unwrap();
        assert!(
            pay()
                .await
                .unwrap()
                .headers()
                .contains_key("idempotent-replayed")
        );
        world.withdraw();
        assert_eq!(denial(pay().await), "NoConsent");
    }
}

#[tokio::test(start_paused = true)]
async fn above_a_stack_it_checks_the_endpoint_that_was_chosen() {
    let policies = Policies::parse("api", "endpoints.urls = ['http://mirror']").unwrap();
    let governance = GovernanceLayer::new(Http::new()).restrict("sites", &["archive"]);
    let client = (governance, policies.service("api").unwrap().http_client()).layer(service_fn(ok));
    let request = Request::put("http://archive/").extension(Declaration::new().dataset("sites"));
    let result = client.oneshot(request.body(Body::empty()).unwrap()).await;
    assert_eq!(denial(result), "DestinationNotListed");
}

/// Pays as `ann` under one key, until `world` withdraws her consent.
pub(crate) async fn assert_replays_until_withdrawn<S>(world: &World, path: &str, service: S)
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Error> + Clone,
{
    let pay = || {
        let request = Request::post(format!("http://a{path}")).header("idempotency-key", "k");
        let request = request.body(Body::empty()).unwrap();
        on_behalf_of("ann", service.clone().oneshot(request))
    };
    pay().await.unwrap();
    let repeat = pay().await.unwrap();
    assert!(repeat.headers().contains_key("idempotent-replayed"));
    world.withdraw();
    assert_eq!(denial(pay().await), "NoConsent");
}

pub(crate) fn keys() -> IdempotencyLayer<Http, HttpCodec> {
    let (store, http) = (MemoryStore::new(10, 1 << 20), Http::new());
    IdempotencyLayer::new("api", Scope::None, store, http.clone(), http.client_codec())
}

#[tokio::test(start_paused = true)]
async fn a_policys_rules_guard_the_results_of_keys_above_its_stack() {
    let world = World::new();
    let policy = world.service("governance.require = ['consent']");
    let stack = (policy.stack(Http::new()), Http::new().adapter()).layer(service_fn(ok));
    assert_replays_until_withdrawn(&world, "/", keys().layer(stack)).await;

    // Only the rules of the operation that the request matches apply.
    let world = World::new();
    let policy = world.service(
        "[operations.people]
        match = { path = '/people/*' }
        governance.require = ['consent']
        [operations.exports]
        match = { path = '/exports/*' }
        governance.require = ['masked']",
    );
    let client = (keys(), policy.http_client()).layer(service_fn(ok));
    assert_replays_until_withdrawn(&world, "/people/ann", client).await;
}

#[tokio::test(start_paused = true)]
async fn below_a_stack_it_guards_that_stacks_stored_results() {
    let world = World::new();
    let policy = world.service("idempotency.scope = 'none'");
    let layers = (policy.http_client(), consent(&world, Http::new()));
    assert_replays_until_withdrawn(&world, "/", layers.layer(service_fn(ok))).await;
}

#[tokio::test(start_paused = true)]
async fn stored_results_are_guarded_on_either_side_of_a_failover() {
    let (world, http) = (World::new(), Http::new());
    let policy = world.service("governance.require = ['consent']");
    let transport = http.adapter().layer(service_fn(ok));
    let failover = policy.failover(http.clone(), [("http", transport.clone())]);
    assert_replays_until_withdrawn(&world, "/", keys().layer(failover)).await;

    let world = World::new();
    let policy = world.service("idempotency.scope = 'none'");
    let governed = consent(&world, http.clone()).layer(transport);
    let failover = policy.failover(http.clone(), [("http", governed)]);
    assert_replays_until_withdrawn(&world, "/", failover.codec(http.client_codec())).await;
}

#[tokio::test(start_paused = true)]
async fn behind_a_buffer_it_has_no_subject_so_nothing_is_sent_or_stored() {
    let world = World::new();
    let governed = (consent(&world, Http::new()), Http::new().adapter()).layer(service_fn(ok));
    let service = keys().layer(Buffer::new(governed, 1));
    for _ in 0..2 {
        let request = Request::post("http://a/").header("idempotency-key", "k");
        let call = (service.clone()).oneshot(request.body(Body::empty()).unwrap());
        assert!(on_behalf_of("ann", call).await.is_err());
    }
    assert_eq!(world.story()[0], "denied 1 SubjectMissing");
}
