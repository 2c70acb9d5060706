//! A stored result needs each consent and gate that its work relied on, wherever that was checked.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::{Request, Response};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::governance::{Attempt, Declaration, Gate, Verdict};
use tower_ballast::http::{Body, Http};
use tower_ballast::idempotency::{Ending, Filter, MemoryStore, Scope, Store};
use tower_ballast::{BoxError, Error, ErrorKind, GovernanceLayer, IdempotencyLayer, Policies};

use crate::order::{assert_replays_until_withdrawn, consent, keys, ok};
use crate::rig::*;

/// A router: it is always ready, and builds its route for each request.
fn routed(
    governance: GovernanceLayer<Http>,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = Error, Future: Send> + Clone {
    service_fn(move |request| {
        let route = (governance.clone(), Http::new().adapter()).layer(service_fn(ok));
        route.oneshot(request)
    })
}

#[tokio::test(start_paused = true)]
async fn inside_a_router_it_guards_results_that_are_stored_outside() {
    let world = World::new();
    let service = keys().layer(routed(consent(&world, Http::new())));
    assert_replays_until_withdrawn(&world, "/", service).await;

    let world = World::new();
    let policy = world.service("idempotency.scope = 'none'");
    let service = (policy.http_client()).layer(routed(consent(&world, Http::new())));
    assert_replays_until_withdrawn(&world, "/", service).await;
}

#[tokio::test(start_paused = true)]
async fn inside_a_router_it_guards_results_after_a_restart_and_for_its_own_subject() {
    let (world, store) = (World::new(), MemoryStore::new(10, 1 << 20));
    world.grants.lock().unwrap().push(("ann", "restart"));
    let pay = |has_rules: bool| {
        let mut governance = GovernanceLayer::new(Http::new());
        if has_rules {
            governance = governance.require_consent(world.clone(), "restart");
        }
        let router = routed(governance);
        let signed_in =
            service_fn(move |request| on_behalf_of("ann", router.clone().oneshot(request)));
        let (http, codec) = (Http::new(), Http::new().client_codec());
        let keys = IdempotencyLayer::new("api", Scope::None, store.clone(), http, codec);
        let request = Request::post("http://a/").header("idempotency-key", "k");
        let (mut service, request) = (keys.layer(signed_in), request.body(Body::empty()).unwrap());
        async move { service.ready().await?.call(request).await }
    };
    pay(true).await.unwrap();
    let repeat = pay(true).await.unwrap();
    assert!(repeat.headers().contains_key("idempotent-replayed"));
    // A process that cannot look the consent up does not serve the result.
    assert_eq!(denial(pay(false).await), "GateFailed");
    world.withdraw();
    assert_eq!(denial(pay(true).await), "NoConsent");
}

#[tokio::test(start_paused = true)]
async fn a_result_needs_the_consent_of_keyed_work_within_it_even_if_that_was_replayed() {
    let world = World::new();
    let inner = keys().layer(routed(consent(&world, Http::new())));
    let request = Request::post("http://a/").header("idempotency-key", "k");
    let first = inner.clone().oneshot(request.body(Body::empty()).unwrap());
    on_behalf_of("ann", first).await.unwrap();
    let outer = keys().layer(service_fn(move |request| inner.clone().oneshot(request)));
    assert_replays_until_withdrawn(&world, "/", outer).await;
}

pub(crate) fn keyed(key: &str) -> Request<Body> {
    let request = Request::post(format!("http://a/{key}")).header("idempotency-key", key);
    request.body(Body::empty()).unwrap()
}

fn keys_in<S>(
    store: &MemoryStore,
    inner: S,
) -> impl Service<Request<Body>, Response = Response<Body>, Error = Error> + Clone + use<S>
where
    S: Clone
        + Service<Request<Body>, Response = Response<Body>, Error = Error, Future: Send>
        + Send
        + 'static,
{
    let (http, codec) = (Http::new(), Http::new().client_codec());
    IdempotencyLayer::new("api", Scope::None, store.clone(), http, codec).layer(inner)
}

#[tokio::test(start_paused = true)]
async fn a_purpose_that_is_declared_below_the_keys_is_needed_too() {
    let world = World::new();
    world.grants.lock().unwrap().push(("ann", "ads"));
    let governed = (consent(&world, Http::new()), Http::new().adapter()).layer(service_fn(ok));
    let service = keys().layer(governed.map_request(|mut request: Request<Body>| {
        request
            .extensions_mut()
            .insert(Declaration::new().purpose("ads"));
        request
    }));
    let pay = || on_behalf_of("ann", service.clone().oneshot(keyed("k")));
    pay().await.unwrap();
    pay().await.unwrap();
    world.grants.lock().unwrap().pop();
    assert_eq!(denial(pay().await), "NoConsent");
    assert_eq!(world.story(), ["denied NoConsent"]);
}

#[tokio::test(start_paused = true)]
async fn a_repeat_cannot_get_past_a_withdrawal_by_declaring_something_else() {
    for is_boxed in [false, true] {
        let world = World::new();
        let governed = (consent(&world, Http::new()), Http::new().adapter()).layer(service_fn(ok));
        let service = match is_boxed {
            true => keys().layer(governed.boxed_clone()).boxed_clone(),
            false => keys().layer(governed).boxed_clone(),
        };
        let pay = |declared| {
            let mut request = keyed("k");
            request.extensions_mut().insert(declared);
            on_behalf_of("ann", service.clone().oneshot(request))
        };
        pay(Declaration::new()).await.unwrap();
        *world.grants.lock().unwrap() = vec![("ann", "ads")];
        assert_eq!(denial(pay(Declaration::new()).await), "NoConsent");
        for other in [
            Declaration::new().purpose("ads"),
            Declaration::new().erasure(),
        ] {
            assert_eq!(pay(other).await.unwrap_err().failure().code(), "KeyReused");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn two_sets_of_records_for_one_purpose_are_told_apart_or_must_both_agree() {
    let (worlds, store) = ([World::new(), World::new()], MemoryStore::new(10, 1 << 20));
    *worlds[0].grants.lock().unwrap() = vec![("ann", "twice"), ("cat", "twice")];
    *worlds[1].grants.lock().unwrap() = vec![("cat", "twice")];
    let start = || {
        let rules = |world: &Arc<World>| {
            GovernanceLayer::new(Http::new()).require_consent(world.clone(), "twice")
        };
        let routes = worlds.each_ref().map(|world| routed(rules(world)));
        let router = service_fn(move |request: Request<Body>| {
            routes[usize::from(request.uri().path() == "/b")]
                .clone()
                .oneshot(request)
        });
        let service = keys_in(&store, router);
        move |subject, key| on_behalf_of(subject, service.clone().oneshot(keyed(key)))
    };
    let pay = start();
    for (subject, key) in [("ann", "a"), ("cat", "b"), ("ann", "a"), ("cat", "b")] {
        pay(subject, key).await.unwrap();
    }
    drop(pay);

    let pay = start();
    worlds[1].withdraw();
    pay("ann", "another").await.unwrap();
    assert_eq!(denial(pay("cat", "b").await), "NoConsent");
}

#[tokio::test(start_paused = true)]
async fn a_services_last_call_asks_no_other_records_for_the_same_purpose() {
    let (world, unrelated) = (World::new(), Arc::default());
    let _unrelated = consent(&unrelated, Http::new());
    let service = keys().layer(routed(consent(&world, Http::new())));
    for service in [service.clone(), service] {
        let paid = on_behalf_of("ann", service.oneshot(keyed("k"))).await;
        assert_eq!(paid.unwrap().status(), 200);
    }
    assert_eq!(unrelated.story(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_purge_reaches_the_results_of_work_that_relied_on_the_subject() {
    let (world, store) = (World::new(), MemoryStore::new(10, 1 << 20));
    let route = routed(consent(&world, Http::new()));
    let service = keys_in(
        &store,
        service_fn(move |request| on_behalf_of("ann", route.clone().oneshot(request))),
    );
    let pay = || on_behalf_of("bob", service.clone().oneshot(keyed("k")));
    pay().await.unwrap();
    assert_eq!(store.purge("an").await.unwrap(), 0);
    assert_eq!(store.purge("ann").await.unwrap(), 1);
    assert_eq!(pay().await.unwrap_err().kind(), ErrorKind::ResultGone);
}

#[tokio::test(start_paused = true)]
async fn the_consent_is_stored_before_the_work_goes_on_and_so_guards_a_resolved_key() {
    let (world, store) = (World::new(), MemoryStore::new(10, 1 << 20));
    let route = routed(consent(&world, Http::new()));
    let hangs = service_fn(move |request| {
        let call = route.clone().oneshot(request);
        async { call.await.and(std::future::pending().await) }
    });
    let service = keys_in(&store, hangs);
    let pay = || on_behalf_of("ann", service.clone().oneshot(keyed("k")));
    let record = async || store.list(&Filter::default()).await.unwrap().remove(0);
    tokio::time::timeout(Duration::from_secs(1), pay())
        .await
        .unwrap_err();
    assert!(record().await.relied_on("ann"));

    tokio::time::sleep(Duration::from_secs(3600)).await;
    let result = Ending::response(&Response::new("paid"));
    assert!(store.resolve(&record().await, result).await.unwrap());
    pay().await.unwrap();
    world.withdraw();
    assert_eq!(denial(pay().await), "NoConsent");
}

#[tokio::test(start_paused = true)]
async fn work_that_relies_on_too_many_consents_leaves_no_result() {
    for (count, is_kept) in [(1_000, true), (1_001, false)] {
        let world = World::new();
        let subjects = Vec::from_iter((0..count).map(|n| &*n.to_string().leak()));
        *world.grants.lock().unwrap() = subjects.iter().map(|it| (*it, "api")).collect();
        let route = routed(consent(&world, Http::new()));
        let service = keys().layer(service_fn(move |_| {
            let each = |subject| on_behalf_of(subject, route.clone().oneshot(keyed("k")));
            let calls = futures_util::future::try_join_all(subjects.iter().copied().map(each));
            async { Ok::<_, Error>(calls.await?.remove(0)) }
        }));
        service.clone().oneshot(keyed("k")).await.unwrap();
        let repeat = service.oneshot(keyed("k")).await.map(drop);
        let gone = repeat.map_err(|error| error.kind()).err();
        assert_eq!(gone, (!is_kept).then_some(ErrorKind::ResultGone));
    }
}

/// A gate under this name that lets the listed subjects through, and notes what it is asked.
#[derive(Default)]
struct Members {
    name: &'static str,
    listed: Mutex<Vec<&'static str>>,
    asked: Mutex<Vec<Attempt>>,
}

impl Members {
    fn new(name: &'static str, listed: &[&'static str]) -> Arc<Self> {
        Arc::new(Self {
            name,
            listed: Mutex::new(listed.to_vec()),
            ..Self::default()
        })
    }
}

#[async_trait::async_trait]
impl Gate for Members {
    async fn check(&self, attempt: &Attempt) -> Result<Verdict, BoxError> {
        self.asked.lock().unwrap().push(attempt.clone());
        let subject = attempt.subject.as_deref().unwrap_or_default();
        Ok(match self.listed.lock().unwrap().contains(&subject) {
            true => Verdict::Allow,
            false => Verdict::Deny("no member".into()),
        })
    }

    fn name(&self) -> &str {
        self.name
    }
}

#[tokio::test(start_paused = true)]
async fn a_gate_inside_a_router_is_asked_the_same_before_each_replay() {
    let members = Members::new("club", &["ann"]);
    let route = routed(GovernanceLayer::new(Http::new()).gate(members.clone()));
    let service = keys().layer(route.map_request(|mut request: Request<Body>| {
        let declared = Declaration::new().dataset("sites").purpose("ads");
        request.extensions_mut().insert(declared);
        request
    }));
    let pay = || on_behalf_of("ann", service.clone().oneshot(keyed("k")));
    pay().await.unwrap();
    let repeat = pay().await.unwrap();
    assert!(repeat.headers().contains_key("idempotent-replayed"));

    let [mut first, again] = members.asked.lock().unwrap().clone().try_into().unwrap();
    assert_eq!((first.number, first.dataset.as_deref()), (1, Some("sites")));
    first.number = 0;
    assert_eq!(again, first);
    members.listed.lock().unwrap().clear();
    assert_eq!(denial(pay().await), "RuleDenied");
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_only_the_gate_of_the_same_name_answers_for_a_result() {
    let store = MemoryStore::new(10, 1 << 20);
    let pay = async |name, listed| {
        let governance = GovernanceLayer::new(Http::new()).gate(Members::new(name, listed));
        let service = keys_in(&store, routed(governance));
        on_behalf_of("ann", service.clone().oneshot(keyed("k"))).await
    };
    pay("staff", &["ann"]).await.unwrap();
    let _unrelated = GovernanceLayer::new(Http::new()).gate(Members::new("guests", &[]));
    pay("staff", &["ann"]).await.unwrap();
    assert_eq!(denial(pay("staff", &[]).await), "RuleDenied");
    assert_eq!(denial(pay("renamed", &["ann"]).await), "GateFailed");
}

#[tokio::test(start_paused = true)]
async fn a_gate_that_has_replaced_the_first_is_asked_too() {
    let guarded_by =
        |listed| routed(GovernanceLayer::new(Http::new()).gate(Members::new("swapped", listed)));
    let current = Arc::new(Mutex::new(guarded_by(&["ann"])));
    let router = current.clone();
    let service = keys().layer(service_fn(move |request| {
        router.lock().unwrap().clone().oneshot(request)
    }));
    let pay = || on_behalf_of("ann", service.clone().oneshot(keyed("k")));
    pay().await.unwrap();
    *current.lock().unwrap() = guarded_by(&[]);
    assert_eq!(denial(pay().await), "RuleDenied");
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_call_is_checked_again_even_if_its_policy_reads_like_the_handlers() {
    let (world, rules) = (World::new(), "governance.require = ['consent']");
    world.grants.lock().unwrap().push(("ann", "lake"));
    let lake = world.supply(Policies::parse("lake", rules).unwrap());
    let lake = lake.service("lake").unwrap().http_client();
    let handler = service_fn(move |_| lake.layer(service_fn(ok)).oneshot(keyed("other")));
    let service = keys().layer(world.service(rules).http_server().layer(handler));
    let pay = || on_behalf_of("ann", service.clone().oneshot(keyed("k")));
    assert_eq!(pay().await.unwrap().status(), 200);
    assert_eq!(pay().await.unwrap().status(), 200);
    world.grants.lock().unwrap().pop();
    assert_eq!(denial(pay().await), "NoConsent");
}
