//! Sets of endpoints: where they come from, and which one a call goes to.

use std::collections::BTreeSet;
use std::io::ErrorKind::ConnectionReset;

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tower::discover::Change;
use tower_ballast::{Effect, Endpoint, ErrorKind, FnProtocol, Names, Repeat, Stamp};

use super::rig::*;
use crate::scripted;

const THREE: &str = "adaptive = true\nendpoints.urls = ['http://a', 'http://b', 'http://c']\n";

fn endpoint(node: &str) -> Endpoint {
    format!("http://{node}").parse().unwrap()
}

fn a_is(bad: Reply) -> impl Script {
    move |visit: &Visit| match &*visit.node {
        "a" => bad.clone(),
        _ => status(200).after(ms(10)),
    }
}

/// The nodes that some calls made now reach.
async fn reached(rig: &Rig) -> String {
    let before = rig.backend.count();
    together(30, ms(0), |n| rig.get(n)).await;
    let nodes = BTreeSet::from_iter(rig.backend.nodes().split_off(before));
    Vec::from_iter(nodes).join(" ")
}

#[tokio::test(start_paused = true)]
async fn equal_endpoints_share_the_load() {
    let rig = Rig::new(THREE, |_| status(200).after(ms(100)));
    together(600, ms(5), |n| rig.get(n)).await;
    for node in ["a", "b", "c"] {
        assert!((160..240).contains(&rig.backend.count_at(node)), "{node}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_requests_target_follows_the_endpoints_path() {
    for (url, node, target) in [
        ("http://a:8080/v1/", "a:8080", "/v1/x?y=1"),
        ("HTTP://Api.Example:80", "Api.Example:80", "/x?y=1"),
        ("https://[::1]:8443", "[::1]:8443", "/x?y=1"),
    ] {
        let rig = Rig::new(&format!("endpoints.urls = ['{url}']"), |_| status(200));
        for uri in ["/x?y=1", "http://node/x?y=1"] {
            let request = Request::get(uri).header("authorization", "mine");
            rig.send(request.body(Body::empty()).unwrap())
                .await
                .unwrap();
            let visit = rig.backend.visits().pop().unwrap();
            assert_eq!((&*visit.node, &*visit.target), (node, target));
            assert_eq!(visit.headers["authorization"], "mine");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_is_dead_fails_fast_or_is_slow_costs_no_call_and_draws_few() {
    for bad in [refused(), status(500), status(200).after(secs(1))] {
        let rig = Rig::new(THREE, a_is(bad));
        let outcomes = together(600, ms(5), |n| rig.get(n)).await;
        assert_eq!(count(&outcomes, "200"), 600);
        assert!(
            rig.backend.count_at("a") <= 15,
            "{}",
            rig.backend.count_at("a")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_has_recovered_is_used_again() {
    let rig = Rig::new(THREE, |visit| {
        match visit.node == "a" && visit.at < secs(5) {
            true => status(500),
            false => status(200).after(ms(10)),
        }
    });
    together(1_500, ms(100), |n| rig.get(n)).await;
    let lately = &rig.backend.nodes()[1_200..];
    assert!(count(lately, "a") > 30, "{}", count(lately, "a"));
}

#[tokio::test(start_paused = true)]
async fn a_retry_goes_at_once_to_an_endpoint_not_yet_tried_and_sleeps_only_after_all() {
    let rig = Rig::new(THREE, |_| status(500));
    assert_eq!(rig.get(0).await, "500");
    let (nodes, sent) = (rig.backend.nodes(), rig.backend.millis());
    assert_eq!(BTreeSet::from_iter(&nodes[..3]).len(), 3);
    assert!(sent.len() == 5 && sent[2] == 0 && sent[3] > 0, "{sent:?}");
}

#[tokio::test(start_paused = true)]
async fn a_post_moves_on_only_while_nothing_has_happened() {
    for (answer, reaches) in [
        (refused(), 3),
        (status(429), 3),
        (status(503).retry_after(1), 3),
        (status(503), 1),
        (fault(ConnectionReset), 1),
        (status(200).after(FOREVER), 1),
    ] {
        let rig = Rig::new(THREE, move |_| answer.clone());
        rig.post(0).await;
        assert_eq!(BTreeSet::from_iter(rig.backend.nodes()).len(), reaches);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_lets_a_post_be_repeated_only_where_it_may_have_run() {
    let toml = format!(
        "{THREE}retry.upstream_honors_key = true\nfallback = [{{ urls = ['http://far'] }}]"
    );
    let rig = Rig::new(&toml, |visit| match visit.number {
        0 | 2 => refused(),
        1 => fault(ConnectionReset),
        _ => status(201),
    });
    // Not even when that endpoint has left the set.
    let leave = async {
        tokio::task::yield_now().await;
        rig.policy.set_endpoints([endpoint("new")]);
    };
    let (outcome, ()) = tokio::join!(biased; rig.post(0), leave);

    let (nodes, visits) = (rig.backend.nodes(), rig.backend.visits());
    assert_eq!((&*outcome, nodes.len()), ("201", 4));
    assert!(
        nodes[0] != nodes[1] && nodes[1..].iter().all(|it| *it == nodes[1]),
        "{nodes:?}"
    );
    assert_eq!(
        visits[1].headers["idempotency-key"],
        visits[3].headers["idempotency-key"]
    );
}

#[tokio::test(start_paused = true)]
async fn each_endpoint_has_its_own_limit_and_a_waiting_call_takes_whichever_is_free() {
    let toml = "endpoints.urls = ['http://a', 'http://b']\nlimit.max_concurrency = 1";
    let rig = Rig::new(toml, a_is(status(200).after(secs(5))));
    let outcomes = together(20, ms(0), |n| rig.get(n)).await;

    assert_eq!(
        (count(&outcomes, "200"), rig.backend.most_at_work()),
        (20, 2)
    );
    assert_eq!(rig.backend.count_at("a"), 1);
}

#[tokio::test(start_paused = true)]
async fn the_program_overrules_the_policy_and_an_endpoint_that_leaves_finishes_its_calls() {
    let rig = Rig::new("endpoints.urls = ['http://a']", |_| {
        status(200).after(secs(1))
    });
    let running = tokio::spawn(rig.get(0));
    sleep(ms(1)).await;
    rig.policy.set_endpoints(["x", "y"].map(endpoint));
    assert_eq!(reached(&rig).await, "x y");
    assert_eq!(running.await.unwrap(), "200");

    rig.reload(THREE);
    assert_eq!(reached(&rig).await, "x y");
}

#[tokio::test(start_paused = true)]
async fn a_reload_changes_the_set_or_else_keeps_what_is_known_of_it() {
    let rig = Rig::new(THREE, a_is(status(500)));
    assert_eq!(reached(&rig).await, "a b c");
    rig.reload(&format!("{THREE}retry.max_attempts = 4"));
    assert_eq!(reached(&rig).await, "b c");
    rig.reload("endpoints.urls = ['http://c', 'http://d']");
    assert_eq!(reached(&rig).await, "c d");
    rig.reload("");
    assert_eq!(reached(&rig).await, "node");
}

#[tokio::test(start_paused = true)]
async fn a_discover_adds_and_removes_endpoints_and_its_last_set_stays() {
    let rig = Rig::new("", |_| status(200).after(ms(10)));
    let (changes, mut changed) = mpsc::unbounded_channel();
    let discover = rig
        .policy
        .discover(stream::poll_fn(move |cx| changed.poll_recv(cx)));
    let discover = tokio::spawn(discover);
    let change = async |change| {
        changes.send(change).unwrap();
        sleep(ms(1)).await;
    };

    let early = tokio::spawn(rig.get(0));
    sleep(secs(1)).await;
    change(Ok(Change::Insert(1, endpoint("a")))).await;
    assert_eq!(early.await.unwrap(), "200");
    change(Ok(Change::Insert(2, endpoint("b")))).await;
    assert_eq!(reached(&rig).await, "a b");
    change(Ok(Change::Remove(1))).await;
    change(Err("the registry is gone")).await;
    assert_eq!(discover.await.unwrap(), Err("the registry is gone"));
    assert_eq!(reached(&rig).await, "b");
}

#[tokio::test(start_paused = true)]
async fn a_discover_may_begin_with_ten_thousand_endpoints() {
    let rig = Rig::new("", |_| status(200));
    let insert = |n: u32| Ok::<_, ()>(Change::Insert(n, endpoint(&format!("n{n}"))));
    let discover = rig.policy.discover(stream::iter(0..10_000).map(insert));
    discover.await.unwrap();
    assert!(reached(&rig).await.split(' ').count() > 25);
}

#[tokio::test(start_paused = true)]
async fn with_no_endpoint_a_bounded_number_of_calls_wait_briefly() {
    let rig = Rig::new("limit.max_waiting = 2\ntimeout.attempt = '2s'", |_| {
        status(200)
    });
    rig.policy.set_endpoints([]);
    let ended = together(3, ms(1), |n| timed(rig.post(n))).await;
    let expected = [("NoEndpoint", 3), ("NoEndpoint", 3), ("QueueFull", 0)];
    assert_eq!(
        ended,
        expected.map(|(code, time)| (code.to_owned(), secs(time)))
    );
    assert_eq!(rig.backend.count(), 0);
}

#[tokio::test]
async fn a_name_stands_for_its_addresses_and_stays_the_host() {
    let rig = Rig::new("endpoints.dns = 'http://localhost:8080/v1'", |_| {
        status(200)
    });
    let resolved = async {
        while rig.get("x").await == "200" && rig.backend.count_at("127.0.0.1:8080") == 0 {
            sleep(ms(5)).await;
        }
    };
    timeout(secs(30), resolved).await.unwrap();

    let visit = rig.backend.visits().pop().unwrap();
    assert_eq!((&*visit.node, &*visit.target), ("127.0.0.1:8080", "/v1/x"));
    assert_eq!(visit.headers["host"], "localhost:8080");
}

#[test]
fn a_key_does_not_let_a_post_be_repeated_at_a_name_that_is_not_resolved_yet() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_time()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    // The lookup waits behind this.
    let (_release, held) = std::sync::mpsc::channel::<()>();
    runtime.spawn_blocking(move || held.recv());

    let toml = "endpoints.dns = 'http://localhost:8080'
        retry = { upstream_honors_key = true, base_delay = '1ms' }";
    for (method, first, sent) in [
        ("POST", fault(ConnectionReset), 1),
        ("POST", refused(), 2),
        ("GET", fault(ConnectionReset), 2),
    ] {
        let nodes = runtime.block_on(async {
            let rig = Rig::new(toml, move |visit| match visit.number {
                0 => first.clone(),
                _ => status(200),
            });
            outcome(rig.send(request(method, 0)).await).await;
            rig.backend.nodes()
        });
        assert_eq!(nodes, vec!["localhost:8080"; sent], "{method}");
    }

    // This answer would let a known endpoint be asked again.
    let in_use = r#"{"error":{"code":"idempotency_key_in_use"}}"#;
    let answer = move |_| scripted::reply(409, &[("content-type", "application/json")], in_use);
    let sent = runtime.block_on(async {
        let (client, log) = scripted::client(toml, answer);
        client.oneshot(scripted::post("")).await.unwrap();
        log.count()
    });
    assert_eq!(sent, 1);
}

#[tokio::test(start_paused = true)]
async fn a_key_does_not_make_a_second_call_safe_where_it_could_reach_another_endpoint() {
    let keyed = "idempotency.scope = 'none'
        retry = { upstream_honors_key = true, max_attempts = 1 }\n";
    for (stated, is_given, is_spread) in
        [("", false, false), (THREE, false, true), ("", true, true)]
    {
        let rig = Rig::new(&format!("{keyed}{stated}"), |_| fault(ConnectionReset));
        if is_given {
            rig.policy.set_endpoints(["a", "b"].map(endpoint));
        }
        let pay = || rig.send(with_header(request("POST", 0), "idempotency-key", "k"));
        assert_eq!(pay().await.unwrap_err().is_outcome_unknown(), is_spread);
        assert_eq!(outcome(pay().await).await == "OutcomeUnknown", is_spread);
        assert_eq!(rig.backend.count(), if is_spread { 1 } else { 2 });
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_does_not_take_a_post_to_a_transport_that_could_reach_another_endpoint() {
    for (stated, sent) in [("", 2), (THREE, 1)] {
        let toml = format!("{stated}retry = {{ upstream_honors_key = true, max_attempts = 1 }}");
        let rig = Rig::new(&toml, |_| fault(ConnectionReset));
        let transports = ["first", "second"].map(|name| (name, rig.backend.service.clone()));
        let failover = rig
            .policy
            .failover(tower_ballast::http::Http::new(), transports);
        failover.oneshot(request("POST", 0)).await.unwrap_err();
        assert_eq!(rig.backend.count(), sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_does_not_let_a_layer_further_out_take_a_post_to_another_endpoint() {
    use tower_ballast::{RetryLayer, TimeoutLayer, http::Http};
    for answer in [fault(ConnectionReset), status(200).after(FOREVER)] {
        for (stated, sent) in [("", 2), (THREE, 1)] {
            let toml =
                format!("{stated}retry = {{ upstream_honors_key = true, max_attempts = 1 }}");
            let answer = answer.clone();
            let rig = Rig::new(&toml, move |_| answer.clone());
            let outer = RetryLayer::new(Http::new()).upstream_honors_key(true);
            let client = tower::ServiceBuilder::new()
                .layer(outer.max_attempts(2))
                .layer(TimeoutLayer::new(secs(1)))
                .layer(rig.policy.http_client())
                .service(rig.backend.service.clone());
            client.oneshot(request("POST", 0)).await.unwrap_err();
            assert_eq!(rig.backend.count(), sent);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_service_is_spread_if_its_protocol_takes_the_address() {
    let protocol = FnProtocol::<String, String>::new()
        .repeat(|_| Repeat::Safe)
        .names(|node| Names::new().with_node(node))
        .stamp(|node, stamp| {
            if let Stamp::Endpoint(endpoint) = stamp {
                endpoint.node().clone_into(node);
            }
        });
    let only_c = tower::service_fn(async |node: String| match &*node {
        "c" => Ok(node),
        _ => Err(std::io::Error::from(ConnectionReset)),
    });
    let service = scripted::policy(THREE).stack(protocol).layer(only_c);
    for _ in 0..10 {
        assert_eq!(service.clone().oneshot(String::new()).await.unwrap(), "c");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_cannot_be_addressed_is_refused_unsent() {
    let (call, mut runs) = (scripted::policy(THREE).call(), 0);
    let run = call.run(|| {
        runs += 1;
        async { std::io::Result::Ok(()) }
    });
    let error = run.await.unwrap_err();
    assert_eq!(
        (error.kind(), error.effect(), runs),
        (ErrorKind::Setup, Effect::NotApplied, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_ignores_endpoints_fallbacks_and_hedges() {
    let toml = format!("{THREE}hedge.after = '1ms'\nfallback = [{{ urls = ['http://far'] }}]");
    let rig = Rig::new(&toml, |_| status(500).after(secs(1)));
    rig.serve(request("GET", 0)).await.unwrap();
    assert_eq!(rig.backend.nodes(), ["node"]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_wait_for_an_endpoint_are_not_sent_there_once_it_has_left() {
    let policy = |node| format!("limit.max_concurrency = 1\nendpoints.urls = 'http://{node}'");
    let rig = Rig::new(&policy("a"), |_| status(200).after(secs(1)));
    let reload = async {
        sleep(ms(500)).await;
        rig.reload(&policy("b"));
    };
    let (outcomes, ()) = tokio::join!(together(4, ms(0), |n| rig.post(n)), reload);
    assert_eq!(outcomes, ["200"; 4]);
    assert_eq!(rig.backend.nodes(), ["a", "b", "b", "b"]);
}

const TWO: &str = "timeout.idle = '1h'\nendpoints.urls = ['http://a', 'http://b']\n";

#[tokio::test(start_paused = true)]
async fn long_streams_are_shared_with_an_endpoint_whose_heads_come_later() {
    for later in [ms(300), secs(1)] {
        let rig = Rig::new(TWO, move |visit| {
            let head = if visit.node == "a" { later } else { ms(1) };
            status(200).after(head).body_after(secs(600))
        });
        together(40, ms(500), |n| rig.get(n)).await;
        let count = rig.backend.count_at("a");
        assert!((16..=20).contains(&count), "{count} of 40");
    }
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_rejects_quickly_draws_no_more_than_its_share() {
    let rig = Rig::new(TWO, |visit| match &*visit.node {
        "a" => status(404),
        _ => status(200).after(ms(300)),
    });
    together(400, ms(50), |n| rig.get(n)).await;
    let count = rig.backend.count_at("a");
    assert!(count <= 230, "{count} of 400");
}
