use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::{BoxError, Context, Effect, ErrorKind, Repeat, RetryLayer, Stop, TimeoutLayer};

use crate::backend;
use crate::scripted::*;

#[tokio::test(start_paused = true)]
async fn a_deadline_only_shortens() {
    for (callers, ends_after) in [(secs(2), secs(2)), (secs(60), secs(5))] {
        let start = Instant::now();
        let call = TimeoutLayer::new(secs(5))
            .layer(obedient().0)
            .oneshot(status(200).after(FOREVER));
        let context = Context::current()
            .with_timeout(callers)
            .with_timeout(secs(600));
        assert_eq!(
            context.scope(call).await.unwrap_err().kind(),
            ErrorKind::Timeout
        );
        assert_eq!(start.elapsed(), ends_after);
    }
}

#[tokio::test(start_paused = true)]
async fn an_expired_call_is_not_sent() {
    let (backend, log) = obedient();
    let call = TimeoutLayer::new(secs(5))
        .layer(backend)
        .oneshot(status(200));
    let error = Context::current()
        .with_deadline(Instant::now())
        .scope(call)
        .await
        .unwrap_err();
    assert_eq!(
        (error.kind(), error.effect()),
        (ErrorKind::Timeout, Effect::NotApplied)
    );
    assert_eq!((error.attempts(), log.count()), (0, 0));
}

#[tokio::test(start_paused = true)]
async fn the_longest_limit_does_not_overflow() {
    let service = TimeoutLayer::new(std::time::Duration::MAX).layer(obedient().0);
    assert_eq!(
        service.oneshot(status(200).after(FOREVER)).await.unwrap(),
        200
    );
}

#[tokio::test(start_paused = true)]
async fn the_context_reaches_inner_code_and_crosses_a_spawn_by_scope() {
    let handler = service_fn(|()| async {
        tokio::task::yield_now().await;
        let read = || async { Context::current() };
        let (carried, bare) = (
            tokio::spawn(Context::current().scope(read())),
            tokio::spawn(read()),
        );
        Ok::<_, BoxError>((carried.await?, bare.await?))
    });
    let call = TimeoutLayer::new(secs(5)).layer(handler).oneshot(());
    let context = Context::current()
        .with_run_id("run-1")
        .with_subject("subject-7");
    let (carried, bare) = context.scope(call).await.unwrap();

    assert_eq!(carried.deadline(), Some(Instant::now() + secs(5)));
    assert_eq!(
        (carried.run_id(), carried.subject()),
        (Some("run-1"), Some("subject-7"))
    );
    assert_eq!((bare.deadline(), bare.run_id()), (None, None));
    assert_eq!(Context::current().deadline(), None);
}

#[tokio::test(start_paused = true)]
async fn a_total_timeout_reports_the_attempts_below_it() {
    let retry = RetryLayer::new(asks(Repeat::Safe)).backoff(ms(0), ms(0));
    let service = TimeoutLayer::new(ms(2_500)).layer(retry.layer(obedient().0));
    let error = service
        .oneshot(status(429).after(secs(1)))
        .await
        .unwrap_err();
    assert_eq!((error.attempts(), error.stop()), (3, Some(Stop::Deadline)));
    assert_eq!(
        error.effect(),
        Effect::Unknown,
        "the third attempt was in flight"
    );
}

#[tokio::test]
async fn an_inner_future_that_is_always_busy_still_times_out() {
    let busy = service_fn(|()| async {
        loop {
            tokio::task::coop::consume_budget().await;
        }
    });
    let result: Result<(), _> = TimeoutLayer::new(ms(5))
        .layer(busy.map_err(|e: BoxError| e))
        .oneshot(())
        .await;
    assert_eq!(result.unwrap_err().kind(), ErrorKind::Timeout);
}

#[tokio::test(start_paused = true)]
async fn each_attempt_tells_the_backend_the_time_that_it_has() {
    let toml = "timeout = { attempt = '100ms', total = '250ms' }\nretry.base_delay = '0s'";
    for (content_type, header, expected) in [
        ("text/plain", "x-request-timeout-ms", ["100", "100", "50"]),
        ("application/grpc", "grpc-timeout", ["100m", "100m", "50m"]),
    ] {
        let (client, log) = client(toml, |_| backend::hang());
        let mut request = with_header(get(), "content-type", content_type);
        request.extensions_mut().insert(Repeat::Safe);
        let error = client.oneshot(request).await.unwrap_err();
        let told: Vec<_> = log
            .all()
            .iter()
            .map(|seen| seen.headers[header].clone())
            .collect();
        assert_eq!(told, expected);
        assert_eq!((error.attempts(), error.stop()), (3, Some(Stop::Deadline)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_deadline_on_the_request_is_obeyed_and_kept_up_to_date() {
    let toml = "timeout = { attempt = '100ms', headers = ['x-budget'] }\nretry.base_delay = '0s'";
    let (client, log) = client(toml, |_| backend::hang());
    client
        .oneshot(with_header(get(), "connect-timeout-ms", "130"))
        .await
        .unwrap_err();
    for name in ["connect-timeout-ms", "x-budget"] {
        let told: Vec<_> = log
            .all()
            .iter()
            .map(|seen| seen.headers[name].clone())
            .collect();
        assert_eq!(
            told,
            ["100", "27"],
            "a tenth of the rest is kept for answering"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_dripping_body_fails_at_the_attempts_deadline() {
    let (client, _) = client("", |_| reply(200, &[], drip(pieces(600, 1), secs(1))));
    let start = Instant::now();
    let error = client
        .oneshot(get())
        .await
        .unwrap()
        .into_body()
        .bytes(1_000)
        .await
        .unwrap_err();
    assert_eq!(
        error.downcast::<tower_ballast::Error>().unwrap().kind(),
        ErrorKind::Timeout
    );
    assert_eq!(start.elapsed(), secs(10));
}

#[tokio::test(start_paused = true)]
async fn with_idle_a_healthy_stream_outlives_both_limits_and_a_silent_one_fails() {
    let (client, log) = client("timeout.idle = '30s'", |n| {
        reply(200, &[], drip(pieces(600, 1), secs([1, 31][n])))
    });
    let healthy = client.clone().oneshot(get()).await.unwrap().into_body();
    assert_eq!(healthy.bytes(1_000).await.unwrap().len(), 600);
    assert!(!log.all()[0].headers.contains_key("x-request-timeout-ms"));

    let start = Instant::now();
    let error = client
        .oneshot(get())
        .await
        .unwrap()
        .into_body()
        .bytes(1_000)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("silent for 30.0s"), "{error}");
    assert_eq!(start.elapsed(), secs(30));
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_wakes_after_the_deadline_is_not_sent() {
    let (backend, log) = obedient();
    let retry = RetryLayer::new(asks(Repeat::Never)).seed(1).layer(backend);
    let stack = TimeoutLayer::new(secs(1)).layer(retry);
    let mut call = Box::pin(stack.oneshot(status(429)));
    assert!(futures_util::FutureExt::now_or_never(&mut call).is_none());

    // A busy runtime comes back to the task late.
    tokio::time::advance(secs(2)).await;
    let error = call.await.unwrap_err();
    assert_eq!((log.count(), error.kind()), (1, ErrorKind::Timeout));
    assert_eq!(
        (error.effect(), error.stop()),
        (Effect::NotApplied, Some(Stop::Deadline))
    );
}

#[tokio::test(start_paused = true)]
async fn keyed_work_that_never_becomes_ready_frees_its_key() {
    use tower_ballast::idempotency::{JsonCodec, MemoryStore, Scope};

    let permits = std::sync::Arc::new(tokio::sync::Semaphore::new(0));
    let backend = service_fn(|_: String| async { std::io::Result::Ok(7) });
    let limited = tower::limit::ConcurrencyLimit::with_semaphore(backend, permits.clone());
    let protocol = tower_ballast::FnProtocol::<String, u8>::new();
    let retry = RetryLayer::new(protocol.clone())
        .wait_for_ready(true)
        .layer(limited);
    let (store, codec) = (
        MemoryStore::new(10, 1_000),
        JsonCodec::new(|key: &String| Some(key)),
    );
    let keys = tower_ballast::IdempotencyLayer::new("test", Scope::None, store, protocol, codec);
    let stack = keys.total(secs(1)).layer(retry);

    let start = Instant::now();
    let error = stack.clone().oneshot("key".to_owned()).await.unwrap_err();
    assert_eq!(
        (error.effect(), start.elapsed()),
        (Effect::NotApplied, secs(1))
    );
    permits.add_permits(1);
    assert_eq!(stack.oneshot("key".to_owned()).await.unwrap(), 7);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_governance_allows_after_the_deadline_is_not_sent() {
    let (backend, log) = obedient();
    let governed = tower_ballast::GovernanceLayer::new(asks(Repeat::Never)).layer(backend);
    let mut stack = TimeoutLayer::new(secs(1)).layer(governed);
    let call = tower::Service::call(stack.ready().await.unwrap(), status(200));

    tokio::time::advance(secs(2)).await;
    let error = call.await.unwrap_err();
    assert_eq!((log.count(), error.effect()), (0, Effect::NotApplied));
}

/// On a real clock, because calls on a paused one share no tick.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn calls_that_share_a_tick_each_end_at_their_own_limit() {
    let call = async |limit, takes| {
        let (service, began) = (TimeoutLayer::new(limit).layer(obedient().0), Instant::now());
        let result = tokio::spawn(service.oneshot(status(200).after(takes))).await;
        let result = result.unwrap().map_err(|error| error.kind());
        assert!(began.elapsed() >= limit.min(takes));
        result
    };
    let results = tokio::join!(
        call(ms(20), FOREVER),
        call(ms(1_300), FOREVER),
        call(FOREVER, ms(20)),
        call(FOREVER, ms(1_300)),
    );
    let timed_out = Err(ErrorKind::Timeout);
    assert_eq!(results, (timed_out, timed_out, Ok(200), Ok(200)));
}

#[test]
fn a_call_never_waits_for_the_tick_of_a_runtime_that_is_no_longer_driven() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap()
    };
    let call = async |takes| {
        let service = TimeoutLayer::new(ms(1_100)).layer(obedient().0);
        service.oneshot(status(200).after(takes)).await
    };
    let (idle, driven) = (runtime(), runtime());
    idle.block_on(call(ms(1))).unwrap();
    // The backend's own answer would wake the call, and be taken.
    let error = driven.block_on(call(secs(20))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}

#[tokio::test]
async fn a_tasks_later_calls_end_at_their_limits_before_and_after_a_tick() {
    let calls = async {
        let call = |takes| {
            let service = TimeoutLayer::new(ms(1_100)).layer(obedient().0);
            service.oneshot(status(200).after(takes))
        };
        for _ in 0..2 {
            call(ms(1)).await.unwrap();
            assert_eq!(call(secs(20)).await.unwrap_err().kind(), ErrorKind::Timeout);
        }
    };
    tokio::spawn(calls).await.unwrap();
}

#[tokio::test]
async fn a_call_that_moves_to_another_task_still_ends_at_its_limit() {
    let service = TimeoutLayer::new(ms(1_100)).layer(obedient().0);
    let mut call = Box::pin(service.oneshot(status(200).after(secs(20))));
    assert!(futures_util::FutureExt::now_or_never(&mut call).is_none());
    let error = tokio::spawn(call).await.unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
}
