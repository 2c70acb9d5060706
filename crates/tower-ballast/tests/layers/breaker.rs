use std::io::{self, ErrorKind::ConnectionReset};

use tokio::time::sleep;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::breaker::{BreakerState, CircuitBreaker, KeyPart};
use tower_ballast::{
    CircuitBreakerLayer, Context, ErrorKind, EventKind, Events, FnProtocol, Names, Repeat,
    TimeoutLayer,
};

use crate::scripted::*;

type Asks = FnProtocol<Ask, u16>;

fn layer() -> CircuitBreakerLayer<Asks> {
    CircuitBreakerLayer::new(asks(Repeat::Safe)).recovery_timeout(secs(300))
}

async fn admits<S>(service: &S, ask: Ask) -> bool
where
    S: Service<Ask, Error = tower_ballast::Error> + Clone,
{
    let refused = |error: tower_ballast::Error| error.kind() == ErrorKind::BreakerOpen;
    !service.clone().oneshot(ask).await.is_err_and(refused)
}

/// A breaker that has opened and is due for its probes.
async fn due_for_probes(layer: &CircuitBreakerLayer<Asks>) -> CircuitBreaker<Obedient, Asks> {
    let service = layer.layer(obedient().0);
    while admits(&service, status(500)).await {}
    sleep(secs(300)).await;
    service
}

#[tokio::test(start_paused = true)]
async fn it_opens_on_failures_in_a_row_and_the_wait_that_it_advertises_is_exact() {
    let service = layer().layer(obedient().0);
    for code in [500, 500, 500, 500, 200, 500, 500, 500, 500, 500] {
        assert!(admits(&service, status(code)).await);
    }
    sleep(secs(100)).await;
    let refusal = service.clone().oneshot(status(200)).await.unwrap_err();
    assert_eq!(refusal.retry_after(), Some(secs(200)));
    assert!(admits(&service, status(200).at("another node")).await);

    sleep(secs(200) - ms(1)).await;
    assert!(!admits(&service, status(200)).await);
    sleep(ms(1)).await;
    assert!(admits(&service, status(500)).await);
    assert!(
        !admits(&service, status(200)).await,
        "a failed probe opens it again"
    );
}

#[tokio::test(start_paused = true)]
async fn it_opens_on_a_share_of_the_window_and_not_below_it() {
    let service = layer().failure_rate(0.5, 10).layer(obedient().0);
    for n in 0..300 {
        assert!(admits(&service, status([500, 200, 200][n % 3]).at("a third")).await);
    }
    for n in 0..9 {
        assert!(admits(&service, status([500, 200][n % 2]).at("half")).await);
    }
    assert!(!admits(&service, status(200).at("half")).await);
}

#[tokio::test(start_paused = true)]
async fn the_callers_errors_throttling_and_refusals_never_count() {
    let service = layer().layer(TimeoutLayer::new(secs(1)).layer(obedient().0));
    for code in [400, 404, 408, 429] {
        for _ in 0..20 {
            assert!(admits(&service, status(code)).await);
        }
    }
    for _ in 0..20 {
        assert!(
            Context::current()
                .with_timeout(ms(0))
                .scope(admits(&service, status(500)))
                .await
        );
    }
}

#[tokio::test(start_paused = true)]
async fn breakers_are_told_apart_by_the_chosen_names_only() {
    let protocol = FnProtocol::<[&str; 4], ()>::new().names(|[a, b, c, d]| {
        Names::new()
            .with_node(a)
            .with_transport(b)
            .with_stage(c)
            .with_operation(d)
    });
    let parts = [
        KeyPart::Node,
        KeyPart::Transport,
        KeyPart::Stage,
        KeyPart::Operation,
    ];
    for (keyed, part) in parts.into_iter().enumerate() {
        let layer = CircuitBreakerLayer::new(protocol.clone())
            .key([part])
            .recovery_timeout(secs(300))
            .failure_threshold(1);
        let service = layer.layer(service_fn(|_| async {
            Err(io::Error::from(ConnectionReset))
        }));
        service.clone().oneshot(["x"; 4]).await.unwrap_err();
        for changed in 0..4 {
            let mut names = ["x"; 4];
            names[changed] = "y";
            let kind = service.clone().oneshot(names).await.unwrap_err().kind();
            assert_eq!(
                kind == ErrorKind::BreakerOpen,
                changed != keyed,
                "{part:?} {names:?}"
            );
        }
    }
}

/// A call asks the breaker when it is first polled.
fn started<F: Future + Unpin>(mut call: F) -> F {
    futures_util::FutureExt::now_or_never(&mut call);
    call
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_is_dropped_panics_or_hangs_frees_its_slot() {
    let layer = layer().half_open_max_calls(1).success_threshold(10);
    let mut service = due_for_probes(&layer).await;

    let dropped = started(
        service
            .ready()
            .await
            .unwrap()
            .call(status(200).after(secs(1))),
    );
    assert!(!admits(&service, status(200)).await);
    drop(dropped);
    assert!(admits(&service, status(200)).await);

    let panics = service_fn(|ask: Ask| async move { io::Result::Ok(ask.answer.unwrap()) });
    let task = tokio::spawn(layer.layer(panics).oneshot(fault(ConnectionReset)));
    assert!(task.await.unwrap_err().is_panic());
    assert!(admits(&service, status(200)).await);

    let _hung = started(
        service
            .ready()
            .await
            .unwrap()
            .call(status(200).after(FOREVER)),
    );
    assert!(!admits(&service, status(200)).await);
    sleep(secs(300)).await;
    assert!(admits(&service, status(200)).await);
}

#[tokio::test(start_paused = true)]
async fn half_open_admits_exactly_its_probes_and_a_late_result_changes_nothing() {
    let events = Events::new("test");
    let mut heard = events.subscribe();
    let layer = layer().events(events);
    let (backend, log) = obedient();
    let mut service = layer.layer(backend);
    let late = [200, 200, 500].map(|code| started(service.call(status(code).after(secs(1)))));
    due_for_probes(&layer).await;

    let calls = (0..100).map(|_| started(service.call(status(200).after(secs(1)))));
    let mut probes: Vec<_> = calls.collect();
    assert_eq!(log.count(), 3 + 3);
    futures_util::future::join_all(late).await;
    assert!(
        !admits(&service, status(200)).await,
        "still half-open, with its slots taken"
    );

    probes.truncate(3);
    futures_util::future::join_all(probes).await;
    let states = std::iter::from_fn(|| heard.try_recv()).filter_map(|event| match event.kind() {
        EventKind::Breaker { state, .. } => Some(*state),
        _ => None,
    });
    let expected = [
        BreakerState::Open,
        BreakerState::HalfOpen,
        BreakerState::Closed,
    ];
    assert_eq!(states.collect::<Vec<_>>(), expected);
}

#[tokio::test(start_paused = true)]
async fn an_impatient_caller_cannot_open_it_and_a_hung_backend_cannot_escape() {
    let hung = status(200).after(FOREVER);
    for (patience, opens) in [(ms(4_999), false), (secs(5), true)] {
        let stack = || {
            policy("retry.enabled = false\nbreaker.on_open = 'refuse'")
                .stack(asks(Repeat::Safe))
                .layer(obedient().0)
        };
        let (by_deadline, by_hanging_up) = (stack(), stack());
        for _ in 0..5 {
            let call = by_deadline.clone().oneshot(hung.clone());
            Context::current()
                .with_timeout(patience)
                .scope(call)
                .await
                .unwrap_err();
            let call = by_hanging_up.clone().oneshot(hung.clone());
            tokio::time::timeout(patience, call).await.unwrap_err();
        }
        assert_eq!(admits(&by_deadline, status(200)).await, !opens);
        assert_eq!(admits(&by_hanging_up, status(200)).await, !opens);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_obeys_a_short_deadline_is_not_blamed_for_it() {
    let service = layer().layer(obedient().0);
    for _ in 0..20 {
        assert!(
            Context::current()
                .with_timeout(ms(10))
                .scope(admits(&service, status(504)))
                .await
        );
    }
    for _ in 0..5 {
        assert!(admits(&service, status(504)).await);
    }
    assert!(!admits(&service, status(200)).await);
}

#[tokio::test(start_paused = true)]
async fn a_full_timeout_counts_however_short_it_is() {
    let timeout = TimeoutLayer::new(ms(50));
    let above = timeout.layer(layer().layer(obedient().0));
    let below = layer().layer(timeout.layer(obedient().0));
    for _ in 0..5 {
        assert!(admits(&above, status(200).after(FOREVER)).await);
        assert!(admits(&below, status(200).after(FOREVER)).await);
    }
    assert!(!admits(&above, status(200)).await && !admits(&below, status(200)).await);
}

#[tokio::test(start_paused = true)]
async fn with_no_settings_it_holds_calls_through_a_short_outage() {
    let began = tokio::time::Instant::now();
    let backend = service_fn(move |()| async move {
        match began.elapsed() < secs(3) {
            true => Err(io::Error::from(ConnectionReset)),
            false => Ok(()),
        }
    });
    let service = CircuitBreakerLayer::new(FnProtocol::new()).layer(backend);
    let mut calls = Vec::new();
    for _ in 0..160 {
        calls.push(tokio::spawn(service.clone().oneshot(())));
        sleep(ms(25)).await;
    }
    let results = futures_util::future::try_join_all(calls).await.unwrap();
    let lost = Vec::from_iter(results.into_iter().filter_map(Result::err));

    // The first second opens it, and then only its probes are lost.
    assert!((41..65).contains(&lost.len()), "{}", lost.len());
    assert!(lost.iter().all(|it| it.kind() == ErrorKind::Service));
}

#[test]
fn changes_from_several_threads_are_heard_in_the_order_that_they_were_made() {
    let events = Events::new("test");
    let mut heard = events.subscribe();
    let breaker = layer().events(events).breaker();
    let node = Names::new().with_node("node");
    std::thread::scope(|threads| {
        for _ in 0..4 {
            threads.spawn(|| {
                for _ in 0..100 {
                    breaker.force_open(node);
                    breaker.reset(node);
                }
            });
        }
    });
    let states = std::iter::from_fn(|| heard.try_recv()).filter_map(|event| match event.kind() {
        EventKind::Breaker { state, .. } => Some(*state),
        _ => None,
    });
    let states = Vec::from_iter(states);
    assert!(!states.is_empty());
    for pair in states.chunks(2) {
        assert_eq!(pair, [BreakerState::Open, BreakerState::Closed]);
    }
}
