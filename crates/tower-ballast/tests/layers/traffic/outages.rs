//! The waiting breaker.

use tower_ballast::breaker::{BreakerState, Status};
use tower_ballast::{CircuitBreakerLayer, Effect, ErrorKind, Names, Repeat};

use super::rig::*;

const ONCE: &str = "adaptive = true\nretry.enabled = false\n";

fn adaptive(form: Form, script: impl Script) -> Caller {
    let breaker = CircuitBreakerLayer::new(numbers());
    form.caller(
        "adaptive = true",
        |limit| limit.waiting_breaker(breaker),
        script,
    )
}

fn down_until(end: Duration) -> impl Script {
    move |visit: &Visit| match visit.at < end {
        true => refused(),
        false => status(200).after(ms(20)),
    }
}

fn breaker(rig: &Rig) -> Status {
    rig.policies.breakers().summary().remove(0)
}

/// Like the GETs that opened the breaker, but not safe to repeat.
fn unsafe_get(target: &str) -> Request<Body> {
    let mut request = request("GET", target);
    request.extensions_mut().insert(Repeat::Never);
    request
}

/// Fails calls for a second, which opens the breaker.
async fn open(rig: &Rig) {
    together(21, ms(50), |n| rig.get(n)).await;
    assert_eq!(breaker(rig).state(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn a_restart_loses_next_to_no_call() {
    for form in CLIENTS {
        let caller = adaptive(form, down_until(secs(3)));
        let outcomes = together(160, ms(25), |n| caller.call(n)).await;
        assert!(count(&outcomes, "200") >= 158, "{form:?}: {outcomes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_busy_client_loses_next_to_no_call_before_the_breaker_opens() {
    // Calls a second, and how long a failure takes.
    for (rate, took) in [(200, ms(0)), (2_000, ms(1)), (1_000, ms(300))] {
        for form in CLIENTS {
            let caller = adaptive(form, move |visit: &Visit| match visit.at < secs(2) {
                true => status(503).after(took),
                false => status(200).after(ms(20)),
            });
            let outcomes = together(rate * 2, secs(1) / rate, |n| caller.call(n)).await;
            let lost = outcomes.len() - count(&outcomes, "200");
            assert!(lost <= 2, "{form:?} at {rate}: {lost}");
            let sent = caller.backend().millis();
            let in_outage = sent.iter().filter(|at| **at < 2_000).count();
            assert!(in_outage < outcomes.len() / 2, "{form:?} at {rate}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn posts_that_wait_out_a_restart_run_once_each() {
    let rig = Rig::new("adaptive = true", down_until(secs(2)));
    let outcomes = together(120, ms(25), |n| rig.post(n)).await;

    let ran = rig
        .backend
        .visits()
        .into_iter()
        .filter(|it| it.at >= secs(2));
    let mut ran = Vec::from_iter(ran.map(|visit| visit.target));
    assert_eq!(ran.len(), count(&outcomes, "200"));
    ran.sort();
    ran.dedup();
    assert!(
        ran.len() == count(&outcomes, "200") && ran.len() >= 118,
        "{outcomes:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_dead_backend_gets_a_probe_a_second_and_its_return_is_seen_at_once() {
    for form in CLIENTS {
        let caller = adaptive(form, down_until(secs(40)));
        let ended = together(450, ms(100), |n| timed(caller.call(n))).await;

        let sent = caller.backend().millis();
        let probes = sent.iter().filter(|at| (20_000..40_000).contains(*at));
        assert_eq!(probes.count(), 20, "{form:?}");
        let (after, longest) = (&ended[400..], ended[400..].iter().map(|it| it.1).max());
        assert!(
            after.iter().all(|(outcome, _)| outcome == "200"),
            "{form:?}"
        );
        assert!(longest < Some(secs(2)), "{form:?}: {longest:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_failures_a_flaky_backend_and_throttles_leave_it_closed() {
    type Case = (u32, Duration, fn(&Visit) -> Reply);
    let cases: [Case; 3] = [
        (99, ms(8), |_| status(500)),
        (200, ms(50), |visit| {
            status(if visit.number % 10 == 9 { 200 } else { 500 })
        }),
        (200, ms(50), |_| status(429)),
    ];
    for (calls, gap, script) in cases {
        let rig = Rig::new(&format!("{ONCE}limit.learn = false"), script);
        together(calls, gap, |n| rig.get(n)).await;
        assert_eq!(
            (breaker(&rig).state(), rig.backend.count()),
            (BreakerState::Closed, calls as usize)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_waits_for_one_attempts_time_and_a_second_and_is_then_refused_unsent() {
    for (more, patience) in [
        ("timeout.attempt = '3s'", secs(4)),
        ("limit.max_wait = '2s'", secs(2)),
    ] {
        let rig = Rig::new(&format!("{ONCE}{more}"), |_| status(500));
        open(&rig).await;
        // Safe calls are the probes, so the unsafe one is never sent.
        let probes = together(300, ms(20), |n| rig.get(n));
        let (_, (result, took)) = tokio::join!(probes, timed(rig.send(unsafe_get("pay"))));

        let error = result.unwrap_err();
        assert_eq!((error.kind(), took), (ErrorKind::BreakerOpen, patience));
        assert_eq!((error.effect(), error.attempts()), (Effect::NotApplied, 0));
        assert!(!rig.backend.targets().contains(&"/pay".to_owned()));
        let response = error.to_response();
        assert!(response.status() == 503 && response.headers().contains_key("retry-after"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_has_failed_and_then_waits_in_vain_gets_that_failure() {
    let rig = Rig::new("adaptive = true\ntimeout.attempt = '1s'", |_| status(502));
    let outcomes = together(200, ms(25), |n| rig.get(n)).await;

    let sent = rig.backend.targets();
    for (n, outcome) in outcomes.iter().enumerate() {
        let was_sent = sent.contains(&format!("/{n}"));
        assert_eq!(
            outcome,
            if was_sent { "502" } else { "BreakerOpen" },
            "call {n}"
        );
    }
    assert!(count(&outcomes, "BreakerOpen") > 100 && count(&outcomes, "502") > 20);
}

#[tokio::test(start_paused = true)]
async fn the_newest_call_probes_and_the_backlog_follows_at_a_bounded_rate() {
    let rig = Rig::new(ONCE, down_until(ms(1_001)));
    open(&rig).await;
    let outcomes = together(50, ms(1), |n| rig.get(format!("waited-{n}"))).await;

    assert_eq!(count(&outcomes, "200"), 50);
    assert_eq!(rig.backend.targets()[21], "/waited-49");
    assert!(
        rig.backend.most_at_work() <= 5,
        "{}",
        rig.backend.most_at_work()
    );
    assert_eq!(breaker(&rig).state(), BreakerState::Closed);
}

#[tokio::test(start_paused = true)]
async fn new_calls_do_not_wait_for_the_slow_reply_to_a_probe() {
    let rig = Rig::new(ONCE, |visit| match visit.at < secs(20) {
        true => refused(),
        false => status(200).after(secs(3)),
    });
    let ended = together(1_000, ms(25), |n| timed(rig.get(n))).await;
    let longest = ended[800..].iter().map(|(_, took)| *took).max();
    assert!(longest < Some(ms(4_200)), "{longest:?}");
    assert!(ended[850..].iter().all(|it| *it == ("200".into(), secs(3))));
}

#[tokio::test(start_paused = true)]
async fn a_call_is_not_lost_for_having_been_a_probe() {
    let rig = Rig::new(ONCE, down_until(secs(2)));
    open(&rig).await;
    rig.reload(
        "adaptive = true
         retry.max_attempts = 2
         retry.base_delay = '1ms'
         retry.budget = { burst = 0, ratio = 0, per_second = 0 }",
    );
    // Each failed probe comes back as the newest call, with no budget and one attempt left.
    let outcomes = together(30, ms(1), |n| rig.get(n)).await;

    assert_eq!(count(&outcomes, "200"), 30);
    assert!(rig.backend.count() > 21 + 30 + 5, "too few probes failed");
}

#[tokio::test(start_paused = true)]
async fn its_queue_is_bounded_and_dropped_calls_leave_it() {
    let rig = Rig::new(&format!("{ONCE}limit.max_waiting = 3"), |_| refused());
    open(&rig).await;
    let [oldest, waiting @ ..] = [0, 1, 2, 3].map(|n| tokio::spawn(rig.get(n)));
    assert_eq!(
        timed(async { oldest.await.unwrap() }).await,
        ("QueueFull".into(), ms(0))
    );
    assert_eq!(breaker(&rig).waiting(), 3);

    waiting.iter().for_each(|call| call.abort());
    sleep(ms(1)).await;
    assert_eq!(breaker(&rig).waiting(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_operators_order_ends_the_waiting() {
    let rig = Rig::new(ONCE, down_until(ms(1_001)));
    open(&rig).await;
    let order = async {
        sleep(ms(10)).await;
        rig.policy
            .breaker("default")
            .unwrap()
            .force_open(Names::new());
    };
    let (ended, _) = tokio::join!(together(3, ms(0), |n| timed(rig.get(n))), order);
    assert_eq!(ended, vec![("BreakerOpen".into(), ms(10)); 3]);
    assert_eq!(timed(rig.get(3)).await, ("BreakerOpen".into(), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn it_stays_open_through_a_reload_and_its_callers_keep_waiting() {
    let rig = Rig::new(ONCE, down_until(ms(1_001)));
    open(&rig).await;
    let waiting = tokio::spawn(rig.get(0));
    sleep(ms(1)).await;
    rig.reload(&format!("{ONCE}timeout.attempt = '7s'"));

    assert_eq!(
        (breaker(&rig).state(), breaker(&rig).waiting()),
        (BreakerState::Open, 1)
    );
    assert_eq!(waiting.await.unwrap(), "200");
}

#[tokio::test(start_paused = true)]
async fn a_files_own_on_open_keeps_the_breaker_that_refuses() {
    let rig = Rig::new(&format!("{ONCE}breaker.on_open = 'refuse'"), |_| refused());
    open(&rig).await;
    sleep(secs(60)).await;
    assert_eq!(timed(rig.get(0)).await, ("BreakerOpen".into(), ms(0)));
}

#[tokio::test(start_paused = true)]
async fn a_retry_keeps_its_failure_if_the_breaker_opens_while_it_waits_for_a_limit() {
    let toml = "adaptive = true\ntimeout.attempt = '1s'\nlimit.max_rate = 15";
    let rig = Rig::new(toml, |_| status(502));
    let outcomes = together(30, ms(1), |n| rig.get(n)).await;

    let sent = rig.backend.targets();
    for n in (0..30).filter(|n| sent.contains(&format!("/{n}"))) {
        assert_eq!(outcomes[n], "502", "call {n}");
    }
    assert_eq!(breaker(&rig).state(), BreakerState::Open);
}

#[tokio::test(start_paused = true)]
async fn a_safe_call_does_not_take_an_unsafe_ones_place_in_a_full_queue() {
    let rig = Rig::new(
        &format!("{ONCE}limit.max_waiting = 1"),
        down_until(ms(1_001)),
    );
    open(&rig).await;
    let (result, safe) = tokio::join!(biased; rig.send(unsafe_get("pay")), rig.get(1));
    assert_eq!([outcome(result).await, safe], ["200", "QueueFull"]);
}

#[tokio::test(start_paused = true)]
async fn the_good_heads_of_long_streams_keep_a_flaky_backends_breaker_closed() {
    let toml = format!("{ONCE}timeout.idle = '1h'");
    let rig = Rig::new(&toml, |visit| match visit.number % 2 {
        0 => status(200).body_after(secs(600)),
        _ => status(500),
    });
    let call = async |n| (rig.send(request("GET", n)).await, breaker(&rig).state());
    let replies = together(100, ms(50), call).await;
    assert!(replies.iter().all(|(_, it)| *it == BreakerState::Closed));
}
