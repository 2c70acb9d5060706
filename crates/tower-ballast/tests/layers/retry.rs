use std::io::{self, ErrorKind::*};

use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::{
    CircuitBreakerLayer, Context, Effect, ErrorKind, EventKind, Events, Repeat, RetryLayer, Stamp,
    Stop,
};

use crate::backend;
use crate::scripted::*;

#[tokio::test(start_paused = true)]
async fn a_retry_needs_a_transient_failure_and_either_safety_or_no_effect() {
    for (repeat, kind, attempts, stop) in [
        (Repeat::Safe, ConnectionReset, 5, Stop::Attempts),
        (Repeat::Safe, ConnectionRefused, 5, Stop::Attempts),
        (Repeat::Never, ConnectionRefused, 5, Stop::Attempts),
        (Repeat::Never, ConnectionReset, 1, Stop::UnsafeToRepeat),
        (Repeat::Safe, PermissionDenied, 1, Stop::Permanent),
    ] {
        let (backend, log) = obedient();
        let retry = RetryLayer::new(asks(repeat)).layer(backend);
        let error = retry.oneshot(fault(kind)).await.unwrap_err();
        assert_eq!(
            (error.attempts(), error.stop()),
            (attempts, Some(stop)),
            "{repeat:?} {kind}"
        );
        assert_eq!(log.count(), attempts as usize);
        assert_eq!(error.is_outcome_unknown(), stop == Stop::UnsafeToRepeat);
    }
}

#[tokio::test(start_paused = true)]
async fn when_retries_end_the_caller_has_the_original_error_the_attempts_and_the_reason() {
    let retry = RetryLayer::new(asks(Repeat::Safe))
        .max_attempts(3)
        .layer(obedient().0);
    let error = retry.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    let slept = error.report().waited();
    assert_eq!(
        format!("{error:#}"),
        format!(
            "a: the service failed (ConnectionRefusedError, 3 attempts; no attempts are left; not applied; \
             took {slept:.1?}, waited {slept:.1?}): connection refused"
        )
    );
    assert!(std::error::Error::source(&error).unwrap().is::<io::Error>());
    assert!(error.into_source().unwrap().downcast::<io::Error>().is_ok());
}

#[tokio::test(start_paused = true)]
async fn once_an_attempt_is_unknown_the_call_is() {
    let (client, _) = client("", |n| {
        backend::fault(if n == 0 {
            BrokenPipe
        } else {
            ConnectionRefused
        })
    });
    let error = client.oneshot(get()).await.unwrap_err();
    assert_eq!(
        (error.failure().effect(), error.effect()),
        (Effect::NotApplied, Effect::Unknown)
    );
}

#[tokio::test(start_paused = true)]
async fn a_thousand_clones_do_not_retry_in_step() {
    let (backend, log) = obedient();
    let layer = RetryLayer::new(asks(Repeat::Safe))
        .max_attempts(2)
        .backoff(secs(1), secs(1));
    let service = layer
        .budget_ratio(1.0)
        .budget_per_second(0.0)
        .budget_burst(1_000)
        .seed(3)
        .layer(backend);
    let start = Instant::now();
    futures_util::future::join_all((0..1_000).map(|_| service.clone().oneshot(status(503)))).await;

    let mut tenths = [0; 10];
    for retried in &log.all()[1_000..] {
        tenths[((*retried - start).as_millis() as usize / 100).min(9)] += 1;
    }
    assert!(
        tenths.iter().all(|count| (60..=140).contains(count)),
        "{tenths:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_stays_within_the_budget_and_retries_resume_after_it() {
    let (backend, log) = obedient();
    let service = RetryLayer::new(asks(Repeat::Safe)).seed(12).layer(backend);
    let start = Instant::now();
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..6_000 {
        calls.spawn(service.clone().oneshot(status(503)));
        sleep(ms(100)).await;
    }
    calls.join_all().await;
    let retries = (log.count() - 6_000) as f64;
    let allowed = 100.0 + 0.2 * 6_000.0 + start.elapsed().as_secs_f64();
    assert!(
        retries <= allowed && retries > allowed * 0.95,
        "{retries} of {allowed}"
    );

    for _ in 0..20 {
        service.clone().oneshot(status(200)).await.unwrap();
    }
    assert_eq!(
        service
            .oneshot(fault(BrokenPipe))
            .await
            .unwrap_err()
            .attempts(),
        5
    );
}

#[tokio::test(start_paused = true)]
async fn each_node_has_its_own_budget() {
    let service = RetryLayer::new(asks(Repeat::Safe))
        .budget_ratio(0.0)
        .budget_per_second(0.0)
        .budget_burst(2)
        .layer(obedient().0);
    for (node, attempts) in [("a", 3), ("a", 1), ("b", 3)] {
        let error = service
            .clone()
            .oneshot(fault(BrokenPipe).at(node))
            .await
            .unwrap_err();
        assert_eq!(
            (error.attempts(), error.stop()),
            (attempts, Some(Stop::Budget))
        );
        sleep(secs(60)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_breaker_refusal_is_not_retried_and_spends_no_budget() {
    let (backend, log) = obedient();
    let retry = RetryLayer::new(asks(Repeat::Safe))
        .budget_ratio(0.0)
        .budget_per_second(0.0)
        .budget_burst(4);
    let breaker = CircuitBreakerLayer::new(asks(Repeat::Safe))
        .failure_threshold(1)
        .recovery_timeout(secs(300));
    let service = retry.layer(breaker.layer(backend.clone()));

    // The first call's own failure opens the breaker, which refuses its retry.
    let error = service
        .clone()
        .oneshot(fault(ConnectionReset))
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.attempts()),
        (ErrorKind::BreakerOpen, 1)
    );
    assert_eq!(error.effect(), Effect::Unknown);
    assert_eq!(
        error.downcast_ref::<io::Error>().unwrap().kind(),
        ConnectionReset
    );
    for _ in 0..50 {
        let error = service.clone().oneshot(status(200)).await.unwrap_err();
        assert_eq!((error.attempts(), error.stop()), (0, Some(Stop::Refused)));
    }
    assert_eq!(log.count(), 1);

    let with_the_same_budget = retry.layer(backend).oneshot(fault(ConnectionReset));
    assert_eq!(with_the_same_budget.await.unwrap_err().attempts(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_sleep_that_would_pass_the_deadline_is_not_taken() {
    let retry = RetryLayer::new(asks(Repeat::Safe))
        .backoff(secs(1_000), secs(1_000))
        .seed(1);
    let start = Instant::now();
    let call = retry.layer(obedient().0).oneshot(fault(BrokenPipe));
    let error = Context::current()
        .with_timeout(secs(1))
        .scope(call)
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.stop()),
        (ErrorKind::Service, Some(Stop::Deadline))
    );
    assert_eq!(start.elapsed(), ms(0));
}

#[tokio::test(start_paused = true)]
async fn stacked_retry_layers_do_not_multiply() {
    let retry = || RetryLayer::new(asks(Repeat::Safe));
    for ask in [status(503), fault(BrokenPipe)] {
        let (backend, log) = obedient();
        let _ = retry()
            .layer(retry().layer(retry().layer(backend)))
            .oneshot(ask)
            .await;
        assert_eq!(log.count(), 5);
    }

    let (backend, log) = obedient();
    let nested = retry().layer(backend);
    let handler = service_fn(move |ask| nested.clone().oneshot(ask));
    let error = retry()
        .layer(handler)
        .oneshot(fault(ConnectionRefused))
        .await
        .unwrap_err();
    assert_eq!((log.count(), error.stop()), (5, Some(Stop::Exhausted)));
    assert_eq!(
        error.effect(),
        Effect::Unknown,
        "the code around a nested call may have done work"
    );
}

#[tokio::test(start_paused = true)]
async fn a_policy_adds_to_the_catalog_and_takes_from_it() {
    for (toml, code, attempts) in [
        ("", 425, 1),
        ("", 501, 1),
        ("retry.also_retry = ['http_425']", 425, 5),
        ("retry.never_retry = ['HTTP_5*']", 503, 1),
        ("retry.only_retry = ['HTTP_429']", 503, 1),
        ("retry.only_retry = ['HTTP_429']", 429, 5),
        ("retry.enabled = false", 503, 1),
        ("repeat = 'never'", 503, 1),
    ] {
        let (backend, log) = obedient();
        policy(toml)
            .stack(asks(Repeat::Safe))
            .layer(backend)
            .oneshot(status(code))
            .await
            .unwrap();
        assert_eq!(log.count(), attempts, "{toml} {code}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_stamped_and_announced() {
    let stamps = Log::new();
    let stamped = stamps.clone();
    let protocol = asks(Repeat::Safe).stamp(move |_, stamp| {
        if let Stamp::Attempt(number) = stamp {
            stamped.push(number);
        }
    });
    let events = Events::new("stock");
    let mut heard = events.subscribe();
    let layers =
        ServiceBuilder::new().layer(RetryLayer::new(protocol).max_attempts(3).events(events));
    layers
        .service(obedient().0)
        .oneshot(status(503))
        .await
        .unwrap();

    assert_eq!(stamps.all(), [1, 2, 3]);
    let told = std::iter::from_fn(|| heard.try_recv()).filter_map(|event| match event.kind() {
        EventKind::Retrying { attempt, .. } => Some(format!("{} {attempt}", event.service())),
        EventKind::Failed { report, .. } => Some(format!("failed {}", report.attempts())),
        _ => None,
    });
    assert_eq!(told.collect::<Vec<_>>(), ["stock 1", "stock 2", "failed 3"]);
}
