//! Groups that stand in for a service, and what they are told.

use std::io::ErrorKind::ConnectionReset;

use super::rig::*;

const TWO_GROUPS: &str = "
    [[fallback]]
    urls = ['http://second/v2']
    remove = ['key']
    headers = { X-Api-Key = 'of the second', x-path = { env = 'PATH' } }
    [[fallback]]
    urls = ['http://third']
    forward_credentials = true
";

fn only(node: &'static str, others: Reply) -> impl Script {
    move |visit: &Visit| {
        if visit.node == node {
            status(200)
        } else {
            others.clone()
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_falls_back_in_order_and_at_once_with_no_retries_and_no_budget() {
    for toml in [
        "",
        "retry.enabled = false",
        "retry.budget = { burst = 1, ratio = 0 }",
    ] {
        for failing in [refused(), status(500), status(429).retry_after(3_600)] {
            let rig = Rig::new(&format!("{toml}{TWO_GROUPS}"), only("third", failing));
            assert_eq!(timed(rig.get(0)).await, ("200".into(), ms(0)), "{toml}");
            assert_eq!(rig.backend.nodes(), ["node", "second", "third"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_endpoint_of_a_group_is_tried_before_the_next_group() {
    let toml = format!("endpoints.urls = ['http://a', 'http://b']{TWO_GROUPS}");
    let rig = Rig::new(&toml, only("second", status(500)));
    assert_eq!(rig.get(0).await, "200");
    assert_eq!(rig.backend.nodes()[2..], ["second"]);
}

#[tokio::test(start_paused = true)]
async fn the_callers_own_error_and_work_that_may_have_happened_do_not_fall_back() {
    for (toml, method, answer) in [
        ("", "GET", status(404)),
        ("", "GET", status(401)),
        ("retry.never_retry = ['HTTP_500']", "GET", status(500)),
        ("", "POST", status(500)),
        ("", "POST", fault(ConnectionReset)),
        ("", "POST", status(200).after(FOREVER)),
        ("repeat = 'never'", "GET", status(500)),
        ("retry.upstream_honors_key = true", "POST", status(500)),
    ] {
        let rig = Rig::new(&format!("{toml}{TWO_GROUPS}"), only("second", answer));
        assert_ne!(outcome(rig.send(request(method, 0)).await).await, "200");
        assert_eq!(
            rig.backend.count_at("node"),
            rig.backend.count(),
            "{toml} {method}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallback_gets_its_own_headers_and_the_callers_credentials_only_if_allowed() {
    let secrets = [
        "authorization",
        "cookie",
        "x-api-key",
        "x-goog-api-key",
        "proxy-authorization",
    ];
    let mut request = request("POST", "chat?key=mine&keyword=k&API_KEY=mine&a=1");
    for name in secrets
        .into_iter()
        .chain(["host", "accept", "idempotency-key"])
    {
        request = with_header(request, name, "mine");
    }
    let mut marked = http::HeaderValue::from_static("mine");
    marked.set_sensitive(true);
    request.headers_mut().insert("x-tenant", marked);
    let rig = Rig::new(TWO_GROUPS, only("third", status(429)));
    rig.send(request).await.unwrap();

    let [first, second, third] = rig.backend.visits().try_into().unwrap();
    let callers = |visit: &Visit| {
        let mine = visit.headers.iter().filter(|(_, value)| *value == "mine");
        let mut names = Vec::from_iter(mine.map(|(name, _)| name.to_string()));
        names.sort();
        names
    };
    assert_eq!(second.target, "/v2/chat?keyword=k&a=1");
    assert_eq!(callers(&second), ["accept", "idempotency-key"]);
    assert_eq!(second.headers["x-api-key"], "of the second");
    assert_eq!(second.headers["x-path"], std::env::var("PATH").unwrap());

    assert_eq!((callers(&first).len(), callers(&third).len()), (9, 8));
    assert_eq!(third.target, first.target);
    assert!(!third.headers.contains_key("host") && !third.headers.contains_key("x-path"));
}

#[tokio::test(start_paused = true)]
async fn a_name_that_may_be_a_credential_skips_each_group_that_does_not_say_which_it_is() {
    for (ruling, arrival) in [
        ("", ("third", "/cache?key=7&token=t", true)),
        ("keep = ['key']", ("third", "/cache?key=7&token=t", true)),
        (
            "keep = ['key', 'X-Session']",
            ("second", "/cache?key=7", true),
        ),
        ("remove = ['key', 'x-session']", ("second", "/cache", false)),
    ] {
        let toml = format!(
            "[[fallback]]\nurls = 'http://second'\n{ruling}
             [[fallback]]\nurls = 'http://third'\nforward_credentials = true"
        );
        let rig = Rig::new(&toml, |visit| {
            status(if visit.node == "node" { 503 } else { 200 })
        });
        let request = with_header(request("DELETE", "cache?key=7&token=t"), "x-session", "s");
        let request = with_header(request, "x-partition-key", "p");
        rig.send(request).await.unwrap();

        let [_, visit] = rig.backend.visits().try_into().unwrap();
        let has_session = visit.headers.contains_key("x-session");
        assert_eq!(
            (&*visit.node, &*visit.target, has_session),
            arrival,
            "{ruling}"
        );
        assert_eq!(visit.headers["x-partition-key"], "p");
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_in_the_path_goes_only_to_a_group_that_says_what_it_is() {
    for (ruling, arrival) in [
        ("", None),
        ("remove = ['jsessionid']", Some("/cart;v=2/7?a=1")),
        (
            "keep = ['jsessionid']",
            Some("/cart;v=2;jsessionid=s/7?a=1"),
        ),
    ] {
        let toml = format!("[[fallback]]\nurls = 'http://second'\n{ruling}");
        let rig = Rig::new(&toml, only("second", status(503)));
        let sent = request("GET", "cart;v=2;jsessionid=s/7?a=1");
        rig.send(sent).await.unwrap();

        let visits = rig.backend.visits();
        let arrived = visits.iter().find(|visit| visit.node == "second");
        assert_eq!(arrived.map(|visit| &*visit.target), arrival, "{ruling}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_comes_back_from_a_fallback_brings_none_of_its_headers() {
    let rig = Rig::new(TWO_GROUPS, |visit| {
        status(if visit.number < 3 { 500 } else { 200 })
    });
    let request = with_header(request("GET", 0), "authorization", "mine");
    rig.send(request).await.unwrap();

    let last = rig.backend.visits().pop().unwrap();
    assert_eq!((last.number, &*last.node, &*last.target), (3, "node", "/0"));
    assert_eq!(last.headers["authorization"], "mine");
    assert!(!last.headers.contains_key("x-api-key"));
}

#[tokio::test(start_paused = true)]
async fn a_throttled_provider_is_left_alone_for_as_long_as_it_asks() {
    let rig = Rig::new(TWO_GROUPS, |visit| match visit.number {
        0 => status(429).retry_after(30),
        _ => status(200),
    });
    together(3, secs(20), |_| rig.post("chat")).await;
    assert_eq!(rig.backend.nodes(), ["node", "second", "second", "node"]);
}

#[tokio::test(start_paused = true)]
async fn nobody_waits_for_an_open_breaker_while_a_fallback_is_well_and_calls_return_after() {
    let rig = Rig::new(&format!("adaptive = true{TWO_GROUPS}"), |visit| {
        let is_down = visit.node == "node" && visit.at < secs(20);
        if is_down { refused() } else { status(200) }
    });
    let ended = together(600, ms(50), |n| timed(rig.post(n))).await;

    assert_eq!(ended, vec![("200".into(), ms(0)); 600]);
    let visits = rig.backend.visits();
    let probes = visits
        .iter()
        .filter(|it| it.node == "node" && it.at < secs(20));
    assert!(probes.count() < 70);
    assert!(
        visits
            .iter()
            .all(|it| it.node == "node" || it.at < secs(21))
    );
}

#[tokio::test(start_paused = true)]
async fn a_keyed_call_is_claimed_once_for_all_groups() {
    let toml = format!("idempotency.scope = 'none'{TWO_GROUPS}");
    let rig = Rig::new(&toml, only("second", refused()));
    for _ in 0..2 {
        let request = with_header(request("POST", 0), "idempotency-key", "k");
        assert_eq!(outcome(rig.send(request).await).await, "200");
    }
    assert_eq!(rig.backend.nodes(), ["node", "second"]);
}

#[tokio::test(start_paused = true)]
async fn credentials_that_a_reload_revokes_stay_behind_even_for_a_call_that_has_begun() {
    let policy = |forward| {
        format!("fallback = [{{ urls = 'http://second', forward_credentials = {forward} }}]")
    };
    let rig = Rig::new(&policy(true), only("second", status(503).after(secs(3))));
    let call = tokio::spawn(rig.send(with_header(
        request("GET", "?api%5Fkey=mine"),
        "authorization",
        "mine",
    )));
    sleep(secs(1)).await;
    rig.reload(&policy(false));
    call.await.unwrap().unwrap();

    let [_, second] = rig.backend.visits().try_into().unwrap();
    assert!(!second.headers.contains_key("authorization") && !second.target.contains("mine"));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_may_be_another_path_on_the_same_node() {
    let policy = "endpoints.urls = 'http://node/a'\nfallback = [{ urls = 'http://node/b' }]";
    let rig = Rig::new(policy, |visit| {
        status(if visit.target == "/b/0" { 200 } else { 503 })
    });
    assert_eq!(rig.get(0).await, "200");
    assert_eq!(rig.backend.targets(), ["/a/0", "/b/0"]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_waits_briefly_for_its_own_rate_though_it_came_while_the_fallback_was_busy() {
    let toml = "limit.max_rate = 10\n[[fallback]]\nurls = ['http://second']";
    let rig = Rig::new(toml, |visit| {
        status(if visit.number == 0 { 500 } else { 200 })
    });
    assert_eq!(rig.get(0).await, "200");
    assert_eq!(count(&together(8, ms(0), |n| rig.get(n)).await, "200"), 8);
    assert_eq!(rig.backend.count_at("second"), 1);
}
