//! Limits that are learned from throttles and timeouts.

use std::sync::Mutex;

use super::rig::*;

/// Accepts so many requests in each second, and throttles the rest.
fn allowing(per_second: u32) -> impl Script {
    let counted = Mutex::new((0, 0));
    move |visit: &Visit| {
        let (second, used) = &mut *counted.lock().unwrap();
        if std::mem::replace(second, visit.at.as_secs()) != *second {
            *used = 0;
        }
        *used += 1;
        match *used <= per_second {
            true => status(200).after(ms(5)),
            false => status(429).retry_after(1),
        }
    }
}

/// Serves 50 requests a second, in order, and goes on with those whose callers have left.
fn one_worker() -> impl Script {
    let free_at = Mutex::new(Duration::ZERO);
    move |visit: &Visit| {
        let mut free_at = free_at.lock().unwrap();
        *free_at = visit.at.max(*free_at) + ms(20);
        status(200).after(*free_at - visit.at)
    }
}

#[tokio::test(start_paused = true)]
async fn a_healthy_backend_gets_no_limit_however_slow_or_busy() {
    for form in CLIENTS {
        let slow = |visit: &Visit| status(200).after(ms(visit.number as u64 * 20));
        let caller = form.caller("adaptive = true", |limit| limit.learn(true), slow);
        together(300, ms(0), |n| caller.call(n)).await;
        assert_eq!(
            (caller.backend().millis(), caller.limits()),
            (vec![0; 300], vec![])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_against_an_unstated_rate_loses_next_to_nothing() {
    for form in CLIENTS {
        let caller = form.caller("adaptive = true", |limit| limit.learn(true), allowing(20));
        let (outcomes, took) = timed(together(100, ms(5), |n| caller.call(n))).await;

        assert!(count(&outcomes, "200") >= 99, "{form:?}: {outcomes:?}");
        assert!(took < secs(10), "{form:?}: {took:?}");
        // Without a pace, the 80 that were throttled would all come back together.
        let sent = caller.backend().count();
        assert!(sent < 230, "{form:?}: {sent}");
    }
}

#[tokio::test(start_paused = true)]
async fn paced_retries_need_no_budget() {
    let toml = "adaptive = true\nretry.budget = { burst = 1, ratio = 0, per_second = 0 }";
    let rig = Rig::new(toml, allowing(20));
    let outcomes = together(150, ms(5), |n| rig.post(n)).await;
    assert!(count(&outcomes, "200") >= 148, "{outcomes:?}");
}

#[tokio::test(start_paused = true)]
async fn a_learned_rate_settles_near_the_real_one_outlives_a_reload_and_ends_with_the_throttles() {
    let rig = Rig::new("adaptive = true", allowing(20));
    let look = async {
        sleep(secs(15)).await;
        rig.reload("adaptive = true\nretry.max_attempts = 6");
        rig.policy.limits()[0].rate().unwrap()
    };
    let (outcomes, rate) = tokio::join!(together(500, ms(25), |n| rig.get(n)), look);
    assert!((15.0..50.0).contains(&rate), "{rate}");
    assert!(count(&outcomes, "200") >= 495, "{outcomes:?}");

    sleep(secs(60)).await;
    assert_eq!(timed(together(15, ms(0), |n| rig.get(n))).await.1, ms(5));
}

#[tokio::test(start_paused = true)]
async fn throttles_that_come_at_random_lose_no_calls() {
    let one_in_five = |visit: &Visit| {
        status(if visit.number.is_multiple_of(5) {
            429
        } else {
            200
        })
    };
    let rig = Rig::new("adaptive = true", one_in_five);
    let outcomes = together(1_200, ms(50), |n| rig.get(n)).await;
    assert!(
        count(&outcomes, "200") >= 1_190,
        "{}",
        count(&outcomes, "200")
    );
}

#[tokio::test(start_paused = true)]
async fn a_few_stray_throttles_do_not_hold_a_later_burst() {
    for (strays, later) in [(1, secs(4)), (10, secs(2)), (10, secs(8))] {
        let rig = Rig::new("", move |visit| {
            status(if visit.number < strays { 429 } else { 200 })
        });
        together(strays as u32, ms(0), |n| rig.get(n)).await;
        sleep(later).await;
        let (outcomes, took) = timed(together(100, ms(0), |n| rig.get(n))).await;
        assert_eq!((count(&outcomes, "200"), took), (100, ms(0)));
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_learned_rate_the_quota_goes_to_calls_that_are_still_prompt() {
    for form in CLIENTS {
        let caller = form.caller("", |limit| limit, allowing(20));
        let ended = together(1_200, ms(25), |n| timed(caller.call(n))).await;
        let prompt = ended
            .iter()
            .filter(|(outcome, took)| outcome == "200" && *took < secs(3));
        let prompt = prompt.count();
        assert!(prompt >= 570, "{form:?}: {prompt} of a possible 600");
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_learned_rate_no_worker_of_a_fixed_pool_starves() {
    let rig = Rig::new("timeout.total = '40s'", allowing(20));
    let began = Instant::now();
    let worker = async |_| {
        let mut outcomes = Vec::new();
        while began.elapsed() < secs(120) {
            outcomes.push(rig.get("item").await);
        }
        outcomes
    };
    let outcomes = together(60, ms(10), worker).await;
    let fewest = outcomes.iter().map(|it| count(it, "200")).min();
    let outcomes = outcomes.concat();
    let served = count(&outcomes, "200");
    assert!(served >= 2_200 && fewest >= Some(1), "{served}, {fewest:?}");
    // A rescued call can still be throttled until its attempts or its time run out.
    assert!(
        served * 100 >= outcomes.len() * 98,
        "{served} of {}",
        outcomes.len()
    );
}

#[tokio::test(start_paused = true)]
async fn open_streams_do_not_fill_a_learned_concurrency() {
    let worker = one_worker();
    let rig = Rig::new(
        "timeout = { attempt = '1s', idle = '1h' }",
        move |visit| match &*visit.target {
            "/events" => worker(visit).body_after(secs(600)),
            _ => worker(visit),
        },
    );
    served_at_the_end(|n| rig.get(n)).await;
    assert!(rig.policy.limits()[0].concurrency() < Some(40));

    let streams = together(40, ms(20), |_| rig.send(request("GET", "events"))).await;
    assert!(streams.iter().all(Result::is_ok));
    assert_eq!(timed(rig.get(0)).await, ("200".to_owned(), ms(20)));
}

/// Sends twice what [`one_worker`] can serve, for 30 s. Gives the successes among the last 10 s of calls.
async fn served_at_the_end<F: Future<Output = String>>(call: impl Fn(u32) -> F) -> usize {
    count(&together(3_000, ms(10), call).await[2_000..], "200")
}

#[tokio::test(start_paused = true)]
async fn a_learned_concurrency_keeps_an_overloaded_backend_useful_and_is_then_lifted() {
    let toml = "timeout.attempt = '1s'\nretry.enabled = false\nbreaker.enabled = false\n";
    let unlimited = Rig::new(toml, one_worker());
    assert_eq!(served_at_the_end(|n| unlimited.get(n)).await, 0);

    let rig = Rig::new("adaptive = true\ntimeout.attempt = '1s'", one_worker());
    let served = served_at_the_end(|n| rig.get(n)).await;
    assert!(served >= 450, "{served} of a possible 500");
    assert!(rig.policy.limits()[0].concurrency().is_some());

    sleep(secs(60)).await;
    assert!(
        rig.policy
            .limits()
            .iter()
            .all(|it| it.concurrency().is_none())
    );
}

#[tokio::test(start_paused = true)]
async fn a_server_learns_its_limit_from_callers_that_hang_up() {
    // At five times its capacity, what has queued before the cut takes several timeouts to drain.
    for times in [2, 5] {
        let rig = Rig::new("adaptive = true", one_worker());
        let call = async |n| match timeout(secs(1), rig.serve(request("GET", n))).await {
            Ok(result) => outcome(result).await,
            Err(_) => "hung up".to_owned(),
        };
        let outcomes = together(1_000 * times, ms(20) / times, call).await;
        let served = count(&outcomes[outcomes.len() / 2..], "200");
        assert!(
            served >= 450,
            "{served} of a possible 500, at {times} times"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_seldom_calls_does_not_retry_timeouts_afresh_each_time() {
    let rig = Rig::new("timeout.attempt = '1s'", |_| status(200).after(FOREVER));
    together(10, secs(100), |n| rig.get(n)).await;
    assert_eq!(rig.backend.count(), 10 + 2);
}

#[tokio::test(start_paused = true)]
async fn a_few_requests_that_hang_are_no_overload() {
    let rig = Rig::new("adaptive = true\ntimeout.attempt = '1s'", |visit| {
        status(200).after(if visit.number.is_multiple_of(10) {
            FOREVER
        } else {
            ms(20)
        })
    });
    together(1_000, ms(10), async |n| {
        assert!(
            rig.policy
                .limits()
                .iter()
                .all(|it| it.concurrency().is_none())
        );
        rig.get(n).await
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn a_server_with_several_slow_workers_stays_useful_at_twice_its_capacity() {
    for (workers, work) in [(5, ms(100)), (2, ms(40)), (20, ms(200))] {
        let free_at = Mutex::new(vec![Duration::ZERO; workers]);
        let rig = Rig::new("adaptive = true", move |visit| {
            let mut free_at = free_at.lock().unwrap();
            let worker = free_at.iter_mut().min().unwrap();
            *worker = visit.at.max(*worker) + work;
            status(200).after(*worker - visit.at)
        });
        let gap = work / workers as u32 / 2;
        let calls = secs(30).div_duration_f64(gap) as u32;
        let call = async |n| {
            let response = timeout(secs(1), rig.serve(request("GET", n))).await;
            response.is_ok_and(|response| response.unwrap().status() == 200)
        };
        let served = together(calls, gap, call)
            .await
            .into_iter()
            .filter(|ok| *ok)
            .count();
        assert!(
            served * 100 >= calls as usize / 2 * 90,
            "{served} of {calls}, by {workers} workers"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_makes_one_call_at_a_time_waits_only_as_long_as_it_is_told() {
    let rig = Rig::new("", |visit| match visit.number % 3 {
        2 => status(200),
        _ => status(429).retry_after(3),
    });
    for n in 0..20 {
        let (outcome, took) = timed(rig.get(n)).await;
        assert!(outcome == "200" && took < secs(10), "{n}: {took:?}");
        sleep(secs(4)).await;
    }
}
