//! Stated limits, and the queue before them.

use tower_ballast::http::Http;
use tower_ballast::{Context, Effect, ErrorKind, LimitLayer, Priority};

use super::rig::*;

const ONE_SLOT: &str = "[limit]\nmax_concurrency = 1\nmax_wait = '1m'\n";

fn takes_a_second(_: &Visit) -> Reply {
    status(200).after(secs(1))
}

fn one_slot(form: Form, max_waiting: usize) -> Caller {
    let toml = format!("{ONE_SLOT}max_waiting = {max_waiting}");
    let by_hand = |limit: LimitLayer<_>| limit.max_concurrency(1).max_waiting(max_waiting);
    form.caller(&toml, by_hand, takes_a_second)
}

async fn call_with(caller: &Caller, n: u32, priority: Priority) -> String {
    let context = Context::current().with_priority(priority);
    context.scope(async { caller.call(n).await }).await
}

#[tokio::test(start_paused = true)]
async fn calls_beyond_the_concurrency_limit_take_turns_in_order() {
    for form in all_forms() {
        let toml = "limit = { max_concurrency = 4, max_wait = '1m' }";
        let caller = form.caller(toml, |limit| limit.max_concurrency(4), takes_a_second);
        let (outcomes, took) = timed(together(24, ms(1), |n| caller.call(n))).await;

        assert_eq!(count(&outcomes, "200"), 24, "{form:?}");
        assert_eq!(caller.backend().most_at_work(), 4, "{form:?}");
        assert_eq!(took, ms(6_003), "{form:?} left a slot idle");
        let in_order = Vec::from_iter((0..24).map(|n| format!("/{n}")));
        assert_eq!(caller.backend().targets(), in_order, "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_held_until_the_body_has_ended() {
    let streams = |_: &Visit| status(200).body_after(secs(1));
    for form in [Form::HttpClient, Form::HttpServer] {
        let toml = "limit = { max_concurrency = 4, max_wait = '1m' }";
        let caller = form.caller(toml, |limit| limit, streams);
        let outcomes = together(24, ms(0), |n| caller.call(n)).await;
        let most = caller.backend().most_at_work();
        assert_eq!((count(&outcomes, "200"), most), (24, 4), "{form:?}");
    }

    let backend = Backend::new(streams);
    let limit = LimitLayer::new(Http::new()).max_concurrency(4);
    let by_hand = limit.layer(backend.service.clone());
    let call = async |n| outcome(by_hand.clone().oneshot(request("GET", n)).await).await;
    let outcomes = together(24, ms(0), call).await;
    assert_eq!((count(&outcomes, "200"), backend.most_at_work()), (24, 4));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_is_dropped_frees_its_slot() {
    let rig = Rig::new(ONE_SLOT, |_| status(200).body_after(FOREVER));
    let unread = rig.send(request("GET", 0)).await.unwrap();
    let drop_later = async {
        sleep(secs(2)).await;
        drop(unread);
    };
    let (second, ()) = tokio::join!(rig.send(request("GET", 1)), drop_later);
    assert_eq!(second.unwrap().status(), 200);
    assert_eq!(rig.backend.millis(), [0, 2_000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_holds_no_slot_while_it_sleeps_before_a_retry() {
    let rig = Rig::new(ONE_SLOT, |visit| match visit.number {
        0 => status(503).retry_after(5),
        _ => status(200),
    });
    assert_eq!(together(2, ms(10), |n| rig.get(n)).await, ["200"; 2]);
    assert_eq!(rig.backend.targets(), ["/0", "/1", "/0"]);
}

#[tokio::test(start_paused = true)]
async fn each_node_has_limits_of_its_own_and_so_has_an_operation_that_states_others() {
    let operations = "[operations.export]\nmatch = { path = '/export' }\nlimit.max_concurrency = 2\n\
                      [operations.same]\nmatch = { path = '/same' }\ntimeout.attempt = '3s'";
    let rig = Rig::new(&format!("{ONE_SLOT}{operations}"), takes_a_second);
    let uris = ["a/", "b/", "a/export", "a/export", "a/export", "a/same"];
    together(6, ms(0), |n| {
        let request = Request::get(format!("http://{}", uris[n as usize]));
        rig.send(request.body(Body::empty()).unwrap())
    })
    .await;
    assert_eq!(rig.backend.millis(), [0, 0, 0, 0, 1_000, 1_000]);
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_spread_evenly_at_the_stated_rate() {
    for form in all_forms() {
        let toml = "limit = { max_rate = '1200/min', max_wait = '1m' }";
        let caller = form.caller(toml, |limit| limit.max_rate(20.0), |_| status(200));
        // A quiet time saves nothing up.
        caller.call(0).await;
        sleep(secs(5)).await;
        let outcomes = together(50, ms(0), |n| caller.call(n)).await;

        assert_eq!(count(&outcomes, "200"), 50, "{form:?}");
        let evenly = Vec::from_iter((0..50).map(|n| 5_000 + n * 50));
        assert_eq!(caller.backend().millis()[1..], evenly, "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_rate_finer_than_the_timers_is_still_reached() {
    let rig = Rig::new("limit.max_rate = 4000", |_| status(200));
    let (_, took) = timed(together(1_000, ms(0), |n| rig.get(n))).await;
    assert!((ms(249)..=ms(252)).contains(&took), "{took:?}");
}

#[tokio::test(start_paused = true)]
async fn retries_keep_the_rate_too() {
    let toml = "limit.max_rate = 1\nretry.base_delay = '1ms'";
    let rig = Rig::new(toml, |_| status(500));
    assert_eq!(rig.get(0).await, "500");
    assert_eq!(rig.backend.millis(), [0, 1_000, 2_000, 3_000, 4_000]);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_waits_in_vain_is_told_which_limit_it_met() {
    for form in all_forms() {
        let toml = "limit = { max_concurrency = 1, max_wait = '100ms' }";
        let by_hand = |limit: LimitLayer<_>| limit.max_concurrency(1).max_wait(ms(100));
        let caller = form.caller(toml, by_hand, takes_a_second);
        let second = together(2, ms(1), |n| timed(caller.call(n))).await.pop();
        assert_eq!(
            second,
            Some(("ConcurrencyLimit".into(), ms(100))),
            "{form:?}"
        );

        let toml = "limit = { max_rate = 1, max_wait = '0s' }";
        let by_hand = |limit: LimitLayer<_>| limit.max_rate(1.0).max_wait(ms(0));
        let caller = form.caller(toml, by_hand, takes_a_second);
        let second = together(2, ms(1), |n| timed(caller.call(n))).await.pop();
        assert_eq!(second, Some(("RateLimit".into(), ms(0))), "{form:?}");
        assert_eq!(caller.backend().count(), 1, "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_while_an_attempt_would_still_have_time() {
    for (timeouts, patience) in [
        ("total = '8s', attempt = '5s'", secs(6)),
        ("total = '1m', attempt = '5s'", secs(55)),
    ] {
        let toml = format!("limit.max_rate = '1/h'\ntimeout = {{ {timeouts} }}");
        let rig = Rig::new(&toml, |_| status(200));
        rig.get(0).await;
        let (result, took) = timed(rig.send(request("POST", 1))).await;
        let error = result.unwrap_err();

        assert_eq!((error.kind(), took), (ErrorKind::Overloaded, patience));
        assert_eq!((error.effect(), error.attempts()), (Effect::NotApplied, 0));
        assert!(error.retry_after().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_waits_in_vain_leaves_the_real_failure() {
    let toml = "limit = { max_rate = '1/h', max_wait = '1s' }";
    for form in [Form::HttpClient, Form::PlainService, Form::Closure] {
        for (answer, real) in [(status(502), "502"), (refused(), "ConnectionRefusedError")] {
            let caller = form.caller(toml, |limit| limit, move |_| answer.clone());
            assert_eq!(caller.call(0).await, real, "{form:?}");
            assert_eq!(caller.backend().count(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_higher_priority_overtakes_the_calls_before_it() {
    use Priority::{High, Low, Normal};
    for form in all_forms() {
        let (caller, priorities) = (one_slot(form, 10), [Low, Low, Normal, High, Normal, High]);
        together(6, ms(1), |n| call_with(&caller, n, priorities[n as usize])).await;
        let order = ["/0", "/3", "/5", "/2", "/4", "/1"];
        assert_eq!(caller.backend().targets(), order, "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_context_overrules_the_header_and_that_the_policy() {
    let urgent = "[operations.urgent]\nmatch = { path = '/urgent/*' }\npriority = 'high'";
    let calls = [
        ("first", "", None),
        ("urgent/demoted", "low", None),
        ("unknown-word", "highest", None),
        ("urgent/plain", "", None),
        ("promoted", " HIGH ", None),
        ("overruled", "high", Some(Priority::Low)),
    ];
    for (header, order) in [
        ("priority_header = 'X-Priority'", [0, 3, 4, 2, 1, 5]),
        // A caller cannot promote itself unless the policy allows it.
        ("", [0, 1, 3, 2, 4, 5]),
    ] {
        for send in [Rig::send, Rig::serve] {
            let rig = Rig::new(&format!("{ONE_SLOT}{header}\n{urgent}"), takes_a_second);
            together(6, ms(1), |n| {
                let (target, asked, priority) = calls[n as usize];
                let request = with_header(request("GET", target), "x-priority", asked);
                let context = priority
                    .into_iter()
                    .fold(Context::current(), Context::with_priority);
                context.scope(async { send(&rig, request).await.map(drop) })
            })
            .await;
            let expected = order.map(|n| format!("/{}", calls[n].0));
            assert_eq!(rig.backend.targets(), expected, "{header}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_unless_a_lower_priority_can_make_room() {
    use Priority::{High, Low, Normal};
    for form in all_forms() {
        let (caller, priorities) = (one_slot(form, 2), [Normal, Low, Normal, Low, High, Normal]);
        let call = |n| timed(call_with(&caller, n, priorities[n as usize]));
        let ended = together(6, ms(10), call).await;

        let full_after = |time| ("QueueFull".to_owned(), ms(time));
        let turned_away = [&ended[1], &ended[3], &ended[5]].map(Clone::clone);
        assert_eq!(turned_away, [30, 0, 0].map(full_after), "{form:?}");
        assert_eq!(caller.backend().targets(), ["/0", "/4", "/2"], "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_are_dropped_leave_nothing_behind() {
    for form in all_forms() {
        let caller = one_slot(form, 10);
        let calls = [0, 1, 2, 3].map(|n| tokio::spawn(caller.call(n)));
        sleep(ms(100)).await;
        assert_eq!(caller.held(), (1, 3), "{form:?}");

        // The second is woken for the slot of the first, and is dropped before it can take it.
        calls[..3].iter().for_each(|call| call.abort());
        let [.., last] = calls;
        assert_eq!(last.await.unwrap(), "200", "{form:?}");
        assert_eq!(caller.backend().millis(), [0, 100], "{form:?}");
        assert_eq!(caller.held(), (0, 0), "{form:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiting_call_holds_no_readiness_of_the_inner_service() {
    let rig = Rig::new("limit.max_rate = '1/min'\ntimeout.total = '2m'", |_| {
        status(200)
    });
    let inner = tower::limit::ConcurrencyLimit::new(rig.backend.service.clone(), 1);
    let client = rig.policy.http_client().layer(inner);
    together(3, ms(1), |n| {
        let uri = ["http://a/", "http://a/", "http://b/"][n as usize];
        client
            .clone()
            .oneshot(Request::get(uri).body(Body::empty()).unwrap())
    })
    .await;
    assert_eq!(rig.backend.nodes(), ["a", "b", "a"]);
}

#[tokio::test(start_paused = true)]
async fn slots_and_places_survive_a_reload() {
    for form in [Form::HttpClient, Form::HttpServer] {
        let caller = one_slot(form, 10);
        together(4, ms(10), async |n| {
            caller
                .rig
                .reload(&format!("retry.max_attempts = {}\n{ONE_SLOT}", n + 1));
            caller.call(n).await
        })
        .await;
        assert_eq!(
            caller.backend().millis(),
            [0, 1_000, 2_000, 3_000],
            "{form:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_a_reload_raises_holds_for_the_calls_that_wait() {
    let rig = Rig::new(ONE_SLOT, takes_a_second);
    let reload = async {
        sleep(ms(500)).await;
        rig.reload("limit.max_concurrency = 4");
    };
    tokio::join!(together(5, ms(0), |n| rig.get(n)), reload);
    assert_eq!(rig.backend.millis(), [0, 500, 500, 500, 1_000]);

    let rig = Rig::new("limit.max_rate = '1/h'", |_| status(200));
    rig.get(0).await;
    rig.reload("limit.max_rate = 10");
    assert_eq!(together(2, ms(0), |n| rig.get(n)).await, ["200"; 2]);
    assert_eq!(rig.backend.millis(), [0, 100, 200]);
}
