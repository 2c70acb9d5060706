//! Limits on a server, and limits beside idempotency keys.

use super::rig::*;

const KEYED: &str = "idempotency.scope = 'none'\nlimit.max_concurrency = 1\n";

fn pay(key: u32) -> Request<Body> {
    with_header(request("POST", key), "idempotency-key", &format!("k{key}"))
}

#[tokio::test(start_paused = true)]
async fn a_server_sheds_after_a_quarter_of_a_second_and_says_that_nothing_happened() {
    let rig = Rig::new("limit.max_concurrency = 1", |_| status(200).after(secs(1)));
    // The limit is the server's, whatever its callers name it.
    let call = |n| {
        let request = Request::post(format!("http://name-{n}/")).body(Body::empty());
        timed(rig.serve(request.unwrap()))
    };
    let (shed, took) = together(2, ms(1), call).await.remove(1);

    let shed = shed.unwrap();
    assert_eq!(
        (shed.status().as_u16(), took, rig.backend.count()),
        (503, ms(250), 1)
    );
    assert_eq!(shed.headers()["ballast-effect"], "not-applied");
    assert_eq!(shed.headers()["retry-after"], "1");
}

#[tokio::test(start_paused = true)]
async fn a_client_sends_a_shed_post_again() {
    let server = Rig::new("limit.max_concurrency = 1", |_| status(201).after(secs(1)));
    let behind = server.clone();
    // As over a socket, only the response's status and headers come back.
    let handlers = tower::service_fn(move |request| {
        let served = tokio::spawn(behind.serve(request));
        async move {
            let mut response = served.await.unwrap()?;
            response.extensions_mut().clear();
            Ok::<_, tower_ballast::Error>(response)
        }
    });
    let client = crate::scripted::policy("").http_client().layer(handlers);
    let responses = together(2, ms(1), |n| client.clone().oneshot(request("POST", n))).await;

    let second = responses[1].as_ref().unwrap();
    assert_eq!(
        (second.status().as_u16(), report(second).attempts()),
        (201, 2)
    );
    assert_eq!(server.backend.targets(), ["/0", "/1"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_deadline_passes_in_the_queue_is_never_started() {
    for keyed in [false, true] {
        let toml = format!("{KEYED}limit.max_wait = '1m'");
        let rig = Rig::new(&toml, |_| status(200).after(secs(1)));
        let responses = together(3, ms(1), |n| {
            let request = if keyed { pay(n) } else { request("POST", n) };
            let time_left = if n == 1 { "900" } else { "5000" };
            rig.serve(with_header(request, "x-request-timeout-ms", time_left))
        })
        .await;

        let late = responses[1].as_ref().unwrap();
        assert_eq!(late.headers()["ballast-effect"], "not-applied");
        assert_eq!(rig.backend.targets(), ["/0", "/2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn keyed_work_does_not_wait_past_its_callers_deadline_to_begin() {
    for send in [Rig::send, Rig::serve] {
        let toml = "adaptive = true\nidempotency.scope = 'none'\nlimit.max_wait = '1m'
            retry.enabled = false\nbreaker.failure_threshold = 2";
        let rig = Rig::new(toml, |visit| {
            status(if visit.number < 2 { 500 } else { 201 })
        });
        // One path, so that all the calls are alike.
        let pay = |key| {
            with_header(
                request("POST", "pay"),
                "idempotency-key",
                &format!("k{key}"),
            )
        };
        together(2, secs(1), |n| send(&rig, pay(n))).await;

        // The breaker is open, and its first probe is due after this deadline.
        let hurried = tower_ballast::Context::current().with_timeout(ms(40));
        let refused = hurried.scope(send(&rig, pay(2))).await;
        assert_eq!(outcome(refused).await, "BreakerOpen");
        sleep(secs(60)).await;
        assert_eq!(rig.backend.count(), 2);
        assert_eq!(outcome(send(&rig, pay(2)).await).await, "201");
    }
}

#[tokio::test(start_paused = true)]
async fn a_shed_request_leaves_its_key_free() {
    for send in [Rig::send, Rig::serve] {
        let toml = format!("{KEYED}limit.max_wait = '100ms'");
        let rig = Rig::new(&toml, |_| status(201).after(secs(1)));
        let call = async |n| outcome(send(&rig, pay(n)).await).await;

        assert_eq!(
            together(2, ms(300), call).await,
            ["201", "ConcurrencyLimit"]
        );
        assert_eq!([call(1).await, call(1).await], ["201"; 2]);
        assert_eq!(rig.backend.targets(), ["/0", "/1"]);
        assert_eq!(
            rig.policy.limits()[0].in_flight(),
            0,
            "a replay kept its slot"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_asks_its_store_nothing_about_a_request_that_waits() {
    use tower_ballast::idempotency::{Filter, MemoryStore, Store};
    let store = MemoryStore::new(10, 1 << 20);
    let policies = tower_ballast::Policies::parse("test", KEYED).unwrap();
    let policies = policies.with_store(store.clone());
    let rig = Rig {
        policy: policies.service("test").unwrap(),
        policies,
        backend: Backend::new(|_| status(201).after(secs(1))),
    };
    let look = async {
        sleep(ms(100)).await;
        let claimed = store.list(&Filter::default()).await.unwrap().len();
        (claimed, rig.policy.limits()[0].waiting())
    };
    let (_, seen) = tokio::join!(together(3, ms(1), |n| rig.serve(pay(n))), look);
    assert_eq!(seen, (1, 2));
}

#[tokio::test(start_paused = true)]
async fn keyed_work_that_outlives_its_caller_keeps_its_slot() {
    for send in [Rig::send, Rig::serve] {
        let rig = Rig::new(KEYED, |_| status(201).after(secs(1)));
        together(30, ms(100), |n| timeout(ms(50), send(&rig, pay(n)))).await;
        sleep(secs(60)).await;

        assert!(rig.backend.count() >= 3);
        assert_eq!(rig.backend.most_at_work(), 1);
        assert_eq!(rig.policy.limits()[0].in_flight(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_throttle_of_one_caller_does_not_slow_the_others() {
    let rig = Rig::new("adaptive = true", |visit| match visit.at < secs(3) {
        true => status(429).retry_after(1),
        false => status(200),
    });
    together(30, ms(100), |n| rig.serve(request("GET", n))).await;
    sleep(ms(100)).await;
    together(100, ms(0), |n| rig.serve(request("GET", n))).await;
    assert_eq!(rig.backend.millis()[30..], [3_000; 100]);
}
