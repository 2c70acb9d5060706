//! A second attempt beside a slow one.

use tower_ballast::Repeat;

use super::rig::*;
use crate::scripted::{drip, pieces};

const HEDGE: &str = "hedge.after = '100ms'\n";

fn first_is_slow(visit: &Visit) -> Reply {
    status(200).after(if visit.number == 0 { secs(2) } else { ms(10) })
}

#[tokio::test(start_paused = true)]
async fn a_slow_safe_call_is_answered_by_its_hedge_and_the_loser_is_dropped() {
    for form in [Form::HttpClient, Form::PlainService] {
        let toml = format!("{HEDGE}limit.max_concurrency = 5");
        let caller = form.caller(&toml, |limit| limit, first_is_slow);
        assert_eq!(
            timed(caller.call(0)).await,
            ("200".into(), ms(110)),
            "{form:?}"
        );
        assert_eq!(caller.backend().millis(), [0, 100]);
        assert_eq!((caller.backend().at_work(), caller.held()), (0, (0, 0)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_attempt_may_still_win_and_a_hedge_that_fails_is_ignored() {
    for hedge in [
        status(200).after(FOREVER),
        status(500),
        status(404),
        refused(),
    ] {
        let rig = Rig::new(HEDGE, move |visit| match visit.number {
            0 => status(200).after(secs(1)),
            _ => hedge.clone(),
        });
        let response = rig.send(request("GET", 0)).await.unwrap();
        assert_eq!(response.into_body().bytes(10).await.unwrap(), "0");
        assert_eq!((rig.backend.count(), rig.backend.at_work()), (2, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_request_that_is_safe_anywhere_is_hedged() {
    let marked = |method, repeat: Repeat| {
        let mut request = request(method, 0);
        request.extensions_mut().insert(repeat);
        request
    };
    let streamed = request("PUT", 0).map(|_| drip(pieces(2, 10), ms(1)));
    for (toml, request, sent) in [
        ("", request("POST", 0), 1),
        ("retry.upstream_honors_key = true", request("POST", 0), 1),
        ("repeat = 'never'", request("GET", 0), 1),
        ("", marked("GET", Repeat::Never), 1),
        ("", marked("POST", Repeat::Safe), 2),
        ("http.replay_limit = '10B'", streamed, 1),
    ] {
        let (rig, method) = (
            Rig::new(&format!("{HEDGE}{toml}"), first_is_slow),
            request.method().clone(),
        );
        rig.send(request).await.unwrap();
        assert_eq!(rig.backend.count(), sent, "{toml} {method}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_goes_to_another_endpoint_but_never_to_a_fallback() {
    let fallback = "fallback = [{ urls = ['http://far'] }]\n";
    let rig = Rig::new(
        &format!("{HEDGE}{fallback}endpoints.urls = ['http://a', 'http://b']"),
        first_is_slow,
    );
    rig.get(0).await;
    assert_eq!(
        [rig.backend.count_at("a"), rig.backend.count_at("b")],
        [1, 1]
    );

    let rig = Rig::new(&format!("{HEDGE}{fallback}"), first_is_slow);
    rig.get(0).await;
    assert_eq!(rig.backend.nodes(), ["node", "node"]);
}

#[tokio::test(start_paused = true)]
async fn a_tenth_of_calls_is_hedged_at_most_and_the_budget_pays() {
    let no_income = "retry.budget = { burst = 3, ratio = 0, per_second = 0 }";
    for (toml, hedges) in [("", 40..=60), (no_income, 3..=3)] {
        let rig = Rig::new(&format!("{HEDGE}{toml}"), |_| status(200).after(ms(300)));
        together(500, ms(20), |n| rig.get(n)).await;
        assert!(
            hedges.contains(&(rig.backend.count() - 500)),
            "{}",
            rig.backend.count()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn no_hedge_is_sent_past_a_limit_or_to_a_node_that_throttles() {
    for limit in ["max_concurrency = 1", "max_rate = 1"] {
        let rig = Rig::new(&format!("{HEDGE}limit.{limit}"), first_is_slow);
        rig.get(0).await;
        assert_eq!(rig.backend.count(), 1, "{limit}");
    }

    let toml = format!("{HEDGE}adaptive = true\nretry.enabled = false");
    let rig = Rig::new(&toml, |visit| match visit.number {
        0 => status(429),
        _ => status(200).after(ms(500)),
    });
    together(2, ms(10), |n| rig.get(n)).await;
    assert_eq!(rig.backend.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn by_default_a_hedge_follows_the_95th_percentile() {
    let rig = Rig::new("[hedge]", |visit| match &*visit.target {
        "/slow" => status(200).after(secs(1)),
        _ => status(200).after(ms(40)),
    });
    // There is no percentile yet.
    rig.get("slow").await;
    together(99, ms(1), |n| rig.get(n)).await;
    assert_eq!(
        rig.backend
            .targets()
            .iter()
            .filter(|it| *it == "/slow")
            .count(),
        1
    );

    rig.get("slow").await;
    let &[.., first, hedge] = &rig.backend.millis()[..] else {
        unreachable!()
    };
    assert_eq!(hedge - first, 40);
}

#[tokio::test(start_paused = true)]
async fn a_hedged_call_that_is_dropped_frees_both_slots() {
    let rig = Rig::new(&format!("{HEDGE}limit.max_concurrency = 2"), |_| {
        status(200).after(FOREVER)
    });
    timeout(secs(1), rig.get(0)).await.unwrap_err();
    assert_eq!((rig.backend.count(), rig.backend.at_work()), (2, 0));
    assert_eq!(rig.policy.limits()[0].in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_loses_to_its_hedge_does_not_count_against_the_breaker() {
    let toml = "hedge.after = '6s'\nbreaker.failure_threshold = 1";
    let rig = Rig::new(toml, |visit| {
        status(200).after(if visit.number == 0 { FOREVER } else { ms(1) })
    });
    assert_eq!([rig.get(0).await, rig.get(1).await], ["200"; 2]);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_costs_its_call_no_retry() {
    let rig = Rig::new(
        &format!("{HEDGE}retry.max_attempts = 2"),
        |visit| match visit.number {
            0 => status(503).after(ms(200)),
            1 => status(503).after(ms(200)),
            _ => status(200),
        },
    );
    assert_eq!(rig.get(0).await, "200");
    assert_eq!(rig.backend.count(), 3);
}
