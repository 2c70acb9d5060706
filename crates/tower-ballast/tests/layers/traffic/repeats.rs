//! Retries, hedges, reloads and outer layers all ask one rule about what may be sent again.

use std::io::ErrorKind::ConnectionReset;

use bytes::Bytes;
use tower::limit::ConcurrencyLimit;
use tower::{ServiceBuilder, service_fn};
use tower_ballast::http::Http;
use tower_ballast::{
    Context, Effect, ErrorKind, Event, EventKind, Events, LimitLayer, Repeat, RetryLayer, Stop,
    Subscription,
};

use super::rig::*;
use crate::backend;
use crate::scripted::{self, drip, joined, pieces, post, reply};

const TWO_REPLICAS: &str = "endpoints.urls = ['http://a', 'http://b']\n";

fn heard(events: &mut Subscription) -> impl Iterator<Item = Event> {
    std::iter::from_fn(|| events.try_recv())
}

#[tokio::test(start_paused = true)]
async fn an_outer_retry_never_takes_a_key_to_a_second_replica() {
    for stop in [
        "retry.never_retry = ['ConnectionResetError']",
        "retry.max_attempts = 1",
        "repeat = 'never'",
    ] {
        let rig = Rig::new(&format!("{TWO_REPLICAS}{stop}"), |_| fault(ConnectionReset));
        let client = ServiceBuilder::new()
            .layer(RetryLayer::new(Http::new()).upstream_honors_key(true))
            .layer(rig.policy.http_client())
            .service(rig.backend.service.clone());
        client.oneshot(request("POST", "pay")).await.unwrap_err();
        assert_eq!(rig.backend.count(), 1, "{stop}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_stops_a_retry_that_is_asleep() {
    for (before, after, stop) in [
        ("repeat = 'safe'", "repeat = 'never'", Stop::UnsafeToRepeat),
        ("repeat = 'safe'", "", Stop::UnsafeToRepeat),
        ("retry.upstream_honors_key = true", "", Stop::UnsafeToRepeat),
        (
            "repeat = 'safe'",
            "repeat = 'safe'\nretry.max_attempts = 1",
            Stop::Attempts,
        ),
        (
            "repeat = 'safe'",
            "repeat = 'safe'\nretry.never_retry = ['HTTP_500']",
            Stop::Permanent,
        ),
    ] {
        let rig = Rig::new(before, |_| status(500).retry_after(3));
        let (response, ()) = tokio::join!(rig.send(request("POST", "pay")), async {
            sleep(secs(1)).await;
            rig.reload(after);
        });
        let response = response.unwrap();
        assert_eq!(
            (rig.backend.count(), response.status().as_u16()),
            (1, 500),
            "{after}"
        );
        assert_eq!(report(&response).stop(), Some(stop), "{after}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reload_that_leaves_only_the_key_keeps_the_work_from_a_new_endpoint() {
    let keyed = |url| format!("retry.upstream_honors_key = true\nendpoints.urls = ['{url}']\n");
    let rig = Rig::new(&(keyed("http://a") + "repeat = 'safe'"), |_| {
        status(500).retry_after(3)
    });
    let pay = with_header(request("POST", "pay"), "idempotency-key", "k");
    let (_, ()) = tokio::join!(rig.send(pay), async {
        sleep(secs(1)).await;
        rig.reload(&keyed("http://b"));
    });
    assert_eq!(rig.backend.nodes(), ["a"]);
}

#[tokio::test(start_paused = true)]
async fn a_reload_stops_a_hedge_that_is_not_yet_due() {
    let rig = Rig::new("repeat = 'safe'\nhedge.after = '2s'", |_| {
        status(200).after(secs(3))
    });
    let (outcome, ()) = tokio::join!(rig.post("pay"), async {
        sleep(secs(1)).await;
        rig.reload("repeat = 'never'\nhedge.after = '2s'");
    });
    assert_eq!((outcome.as_str(), rig.backend.count()), ("200", 1));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_in_flight_outlives_a_failed_last_attempt() {
    let toml = "retry.max_attempts = 1\nhedge.after = '300ms'";
    let rig = Rig::new(toml, |visit| match visit.number {
        0 => status(503).after(secs(1)),
        _ => status(200).after(secs(1)),
    });
    assert_eq!(timed(rig.get("")).await, ("200".to_owned(), ms(1_300)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_was_hedged_counts_both_attempts_whichever_wins() {
    for first_takes in [ms(400), secs(2)] {
        let rig = Rig::new("hedge.after = '300ms'", move |visit| match visit.number {
            0 => status(200).after(first_takes),
            _ => status(200).after(ms(500)),
        });
        let response = rig.send(request("GET", "")).await.unwrap();
        assert_eq!(report(&response).attempts(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_sends_the_whole_of_a_recorded_body() {
    let toml = "repeat = 'safe'\nhedge.after = '200ms'";
    let (client, log) = scripted::client(toml, |index| match index {
        0 => backend::hang(),
        _ => reply(200, &[], ""),
    });
    let body = drip(pieces(4, 10_000), ms(1));
    assert_eq!(client.oneshot(post(body)).await.unwrap().status(), 200);
    let bodies: Vec<Bytes> = log.all().into_iter().map(|seen| seen.body).collect();
    assert_eq!(bodies, vec![joined(pieces(4, 10_000)); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_limit_layer_stops_waiting_for_readiness_at_the_deadline_and_frees_its_slot() {
    let slow = service_fn(|_: u32| async {
        sleep(secs(1)).await;
        std::io::Result::Ok(200)
    });
    let (backend, limit) = (
        ConcurrencyLimit::new(slow, 2),
        LimitLayer::new(numbers()).max_concurrency(1),
    );
    let service = limit.layer(backend.clone());
    let first = service.clone().oneshot(0);
    let second = async {
        sleep(ms(10)).await;
        let call = service.clone().oneshot(1);
        timed(Context::current().with_timeout(secs(3)).scope(call)).await
    };
    // It takes each of the backend's permits as soon as that is free, and keeps both.
    let intruder = async {
        sleep(ms(20)).await;
        let take = || backend.clone().ready_oneshot();
        (take().await.unwrap(), take().await.unwrap())
    };
    let (first, (second, took), _permit) = tokio::join!(biased; first, second, intruder);
    first.unwrap();
    let error = second.unwrap_err();
    assert_eq!((error.effect(), took), (Effect::NotApplied, secs(3)));
    assert_eq!(limit.limits()[0].in_flight(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_marked_unsafe_is_not_the_probe_while_a_safe_one_waits() {
    for by_hand in [false, true] {
        let rig = Rig::new("retry.max_attempts = 1", |visit| {
            match visit.at <= secs(1) {
                true => status(500),
                false => status(200),
            }
        });
        let breaker = tower_ballast::CircuitBreakerLayer::new(Http::new()).failure_threshold(20);
        let by_hand = by_hand.then(|| {
            ServiceBuilder::new()
                .layer(LimitLayer::new(Http::new()).waiting_breaker(breaker))
                .layer(Http::new().adapter())
                .service(rig.backend.service.clone())
        });
        let send = async |request| match by_hand.clone() {
            Some(service) => service.oneshot(request).await.unwrap(),
            None => rig.send(request).await.unwrap(),
        };
        together(21, ms(50), |n| send(request("GET", n))).await;

        let mut marked = request("GET", "marked");
        marked.extensions_mut().insert(Repeat::Never);
        // Otherwise the newest call would be the probe.
        tokio::join!(biased; send(request("GET", "safe")), send(marked));
        assert_eq!(rig.backend.targets()[21..], ["/safe", "/marked"]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_retry_is_announced_that_an_open_breaker_will_refuse() {
    let toml = "breaker = { failure_threshold = 2, recovery_timeout = '5m' }";
    let rig = Rig::new(toml, |_| status(500));
    let mut events = rig.policies.subscribe();
    assert_eq!(rig.get("").await, "500");
    let retries = heard(&mut events).filter(|it| matches!(it.kind(), EventKind::Retrying { .. }));
    assert_eq!((rig.backend.count(), retries.count()), (2, 1));
}

#[tokio::test(start_paused = true)]
async fn a_post_whose_caller_hangs_up_is_reported_as_unknown() {
    let rig = Rig::new("", |_| status(200).after(secs(5)));
    let mut events = rig.policies.subscribe();
    timeout(secs(1), rig.post("pay")).await.unwrap_err();
    timeout(secs(1), rig.get("read")).await.unwrap_err();
    let reports = heard(&mut events).filter_map(|event| match event.kind() {
        EventKind::Failed { report, .. } => Some((report.effect(), report.stop())),
        _ => None,
    });
    let reports: Vec<_> = reports.collect();
    assert_eq!(reports, [(Effect::Unknown, Some(Stop::Cancelled))]);
}

#[tokio::test(start_paused = true)]
async fn keyed_work_does_not_begin_after_its_callers_deadline_and_frees_its_key() {
    let toml = "idempotency.scope = 'none'\nlimit.max_concurrency = 1";
    let rig = Rig::new(toml, |_| status(200).after(secs(2)));
    let pay = || with_header(request("POST", "pay"), "idempotency-key", "k");
    let late = Context::current().with_timeout(secs(1));
    let (_, late) = tokio::join!(biased; rig.get("first"), late.scope(rig.send(pay())));
    let kind = late.unwrap_err().kind();
    assert!(matches!(kind, ErrorKind::Overloaded | ErrorKind::Timeout));
    sleep(secs(10)).await;
    assert_eq!(rig.backend.targets(), ["/first"]);

    assert_eq!(rig.send(pay()).await.unwrap().status(), 200);
    assert_eq!(rig.backend.targets(), ["/first", "/pay"]);
}

#[tokio::test(start_paused = true)]
async fn one_name_serves_every_layer_built_by_hand() {
    let events = Events::new("stock");
    let mut subscription = events.subscribe();
    let layers = ServiceBuilder::new()
        .layer(RetryLayer::new(numbers()).max_attempts(2))
        .layer(tower_ballast::TimeoutLayer::new(secs(1)));
    let hung = service_fn(|_: u32| std::future::pending::<std::io::Result<u16>>());
    let service = tower_ballast::named(events, layers).layer(hung);
    service.oneshot(0).await.unwrap_err();
    let names = heard(&mut subscription).filter_map(|event| match event.kind() {
        EventKind::Retrying { .. } => Some(format!("{} retry", event.service())),
        EventKind::TimedOut { .. } => Some(format!("{} timeout", event.service())),
        _ => None,
    });
    let names: Vec<_> = names.collect();
    assert_eq!(names, ["stock timeout", "stock retry", "stock timeout"]);
}

#[tokio::test(start_paused = true)]
async fn a_path_that_could_mean_two_operations_keeps_the_safeguards_of_both() {
    let policy = "
        operations.once = { match.path = '/once/**', repeat = 'never' }
        operations.keyed = { match.path = '/keyed/**', idempotency.scope = 'none' }
        operations.home = { match.path = '/home/**', governance = { restricted = ['a'], audit = 'none' } }";
    for (method, path, expected, attempts) in [
        ("PUT", "keyed/a", "503", 5),
        ("PUT", "home/a", "503", 5),
        ("PUT", "keyed/../once/a", "503", 1),
        ("PUT", "once/../home/a", "503", 1),
        ("PUT", "keyed/../home/a", "AmbiguousPath", 0),
        // Keys mean nothing to a GET.
        ("GET", "keyed/../home/a", "503", 5),
    ] {
        let rig = Rig::new(policy, |_| status(503));
        let ended = outcome(rig.send(request(method, path)).await).await;
        assert_eq!(
            (&*ended, rig.backend.count()),
            (expected, attempts),
            "{path}"
        );
    }
}
