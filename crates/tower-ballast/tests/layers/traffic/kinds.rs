//! Trouble in one kind of call leaves the others alone.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use tower::{ServiceBuilder, service_fn};
use tower_ballast::breaker::BreakerState;
use tower_ballast::{CircuitBreakerLayer, LimitLayer, RetryLayer};

use super::rig::*;

const LATENCY: Duration = Duration::from_millis(20);

/// Fails each request that has `bad` in its target or in a header.
fn bad_ones_get(failure: Reply) -> impl Script {
    move |visit: &Visit| {
        let is_bad = format!("{} {:?}", visit.target, visit.headers).contains("bad");
        if is_bad {
            failure.clone()
        } else {
            status(200).after(LATENCY)
        }
    }
}

/// A request of `kind`, which differs from those of other kinds in just one way.
type Make = fn(kind: &str, number: u32) -> Request<Body>;

const WAYS: [Make; 4] = [
    |kind, n| with_header(request("GET", format!("items/{n}")), "authorization", kind),
    |kind, n| request("GET", format!("items?key={kind}&page={n}")),
    |kind, n| request("GET", format!("v1/{kind}/{n}")),
    |kind, n| with_header(request("POST", kind), "x-job", &n.to_string()),
];

#[tokio::test(start_paused = true)]
async fn a_healthy_kind_is_served_at_once_beside_two_that_are_throttled_failing_or_hanging() {
    let faults = [
        status(429).retry_after(1),
        status(500),
        status(200).after(FOREVER),
    ];
    for (fault, make) in faults
        .into_iter()
        .flat_map(|it| WAYS.map(|way| (it.clone(), way)))
    {
        let rig = Rig::new(
            "timeout = { attempt = '1s', total = '5s' }",
            bad_ones_get(fault),
        );
        let call = async |kind, n| outcome(rig.send(make(kind, n)).await).await;
        let noise = together(600, ms(25), |n| call(["bad-1", "bad-2"][n as usize % 2], n));
        let healthy = async {
            sleep(secs(4)).await;
            together(3, secs(4), |n| timed(call("good", n))).await
        };
        let (_, healthy) = tokio::join!(noise, healthy);

        assert_eq!(healthy, vec![("200".to_owned(), LATENCY); 3]);
        // The others were held back, or this would show nothing.
        assert!(rig.backend.count() < 900, "{}", rig.backend.count());
    }
}

#[tokio::test(start_paused = true)]
async fn a_throttled_tenant_sends_nobody_else_to_the_fallback() {
    let script = |visit: &Visit| match &*visit.node {
        "node" => bad_ones_get(status(429).retry_after(60))(visit),
        _ => status(200),
    };
    let rig = Rig::new("[[fallback]]\nurls = ['http://spare']", script);
    for target in ["bad", "good", "bad", "good"] {
        assert_eq!(rig.get(target).await, "200");
    }
    assert_eq!(
        rig.backend.nodes(),
        ["node", "spare", "node", "spare", "node"]
    );
}

#[tokio::test(start_paused = true)]
async fn layers_by_hand_tell_kinds_apart_and_ask_for_traits_only_in_trouble() {
    for code in [429, 500] {
        let asked = Arc::new(AtomicUsize::new(0));
        let counter = asked.clone();
        let protocol = numbers().traits(move |tenant, traits| {
            counter.fetch_add(1, SeqCst);
            traits.add("tenant", tenant.to_be_bytes());
        });
        let backend =
            move |tenant| async move { std::io::Result::Ok([200, code][tenant as usize]) };
        let service = ServiceBuilder::new()
            .layer(RetryLayer::new(protocol.clone()).seed(7))
            .layer(CircuitBreakerLayer::new(protocol.clone()))
            .layer(LimitLayer::new(protocol))
            .service(service_fn(backend));
        let call = async |tenant: u32| service.clone().oneshot(tenant).await.ok();

        together(100, ms(10), |_| call(0)).await;
        assert_eq!(asked.load(SeqCst), 0);

        let healthy = together(4, secs(3), |_| timed(call(0)));
        let (_, healthy) = tokio::join!(together(400, ms(25), |_| call(1)), healthy);
        assert_eq!(healthy, [(Some(200), ms(0)); 4]);

        sleep(secs(300)).await;
        assert!(asked.swap(0, SeqCst) > 0);
        call(0).await;
        assert_eq!(asked.load(SeqCst), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_route_that_recovers_while_another_still_fails_is_soon_let_through() {
    let script = |visit: &Visit| match visit.target == "/orders" && visit.at >= secs(10) {
        true => status(200),
        false => status(500),
    };
    let rig = Rig::new("", script);
    let reports = together(800, ms(50), |_| rig.get("report"));
    let (_, orders) = tokio::join!(reports, together(80, ms(500), |_| rig.post("orders")));
    assert_eq!(count(&orders[40..], "200"), 40, "{orders:?}");
}

#[tokio::test(start_paused = true)]
async fn a_healthy_route_does_not_close_the_breaker_while_another_still_fails() {
    let rig = Rig::new("", bad_ones_get(status(500)));
    let state = || rig.policies.breakers().summary()[0].state();
    let healthy = async {
        sleep(secs(4)).await;
        together(5, secs(2), async |_| (rig.get("good").await, state())).await
    };
    let (_, healthy) = tokio::join!(together(600, ms(25), |_| rig.get("bad")), healthy);
    assert_eq!(healthy, vec![("200".to_owned(), BreakerState::Open); 5]);

    sleep(secs(5)).await;
    rig.get("good").await;
    assert_eq!(state(), BreakerState::Closed);
}

#[tokio::test(start_paused = true)]
async fn a_model_that_is_loading_holds_no_call_to_another() {
    let loading = || crate::backend::reply(503, &[], r#"{"error":{"message":"Loading model"}}"#);
    // A reply's body is sent only once, so each visit needs its own.
    let script = move |visit: &Visit| bad_ones_get(loading())(visit);
    let rig = Rig::new("warmup.max = '20s'", script);
    let healthy = async {
        sleep(secs(2)).await;
        together(30, ms(300), |_| timed(rig.get("good"))).await
    };
    let (_, healthy) = tokio::join!(together(10, ms(10), |_| rig.get("bad")), healthy);
    assert_eq!(healthy, vec![("200".to_owned(), LATENCY); 30]);
    // Nor do those calls end the wait of the others, which send one probe a second.
    let is_probe = |it: &Visit| it.target == "/bad" && (secs(2)..secs(12)).contains(&it.at);
    let probes = rig.backend.visits().into_iter().filter(is_probe).count();
    assert!(probes <= 10, "{probes}");
}
