//! Other people's services between our layers: what is seen through them, and what is assumed.

mod late_verdicts;

use std::io::{self, ErrorKind::ConnectionRefused, ErrorKind::ConnectionReset};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::task::yield_now;
use tokio::time::{advance, sleep, timeout};
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_ballast::breaker::CircuitBreaker;
use tower_ballast::{
    BoxError, CircuitBreakerLayer, Context, Effect, ErrorKind, FnProtocol, Repeat, RetryLayer,
    Stop, TimeoutLayer, vouch,
};

use crate::scripted::*;

type Asks = FnProtocol<Ask, u16>;
type Boxed = BoxCloneService<Ask, u16, BoxError>;

const LIMIT: Duration = Duration::from_millis(50);

fn boxed<S>(service: S) -> Boxed
where
    S: Service<Ask, Response = u16, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    BoxCloneService::new(service.map_err(Into::into))
}

fn retry(repeat: Repeat) -> RetryLayer<Asks> {
    RetryLayer::new(asks(repeat)).backoff(ms(1), ms(1))
}

async fn open_breaker() -> CircuitBreaker<Obedient, Asks> {
    let layer = CircuitBreakerLayer::new(asks(Repeat::Never))
        .failure_threshold(1)
        .recovery_timeout(secs(300));
    let breaker = layer.layer(obedient().0);
    breaker.clone().oneshot(status(500)).await.unwrap();
    breaker
}

/// When `primary` gives an error, charges a card elsewhere, which ends as `second` says.
fn fallback(primary: Boxed, second: Ask) -> (Boxed, Log<tokio::time::Instant>) {
    let (elsewhere, charges) = obedient();
    let service = primary.then(move |result: Result<u16, BoxError>| async move {
        match result {
            Ok(status) => Ok(status),
            Err(_) => elsewhere.oneshot(second).await.map_err(BoxError::from),
        }
    });
    (boxed(service), charges)
}

/// Calls `inner` at once, charges a card, and then passes on what `inner` gives.
fn charging(inner: Boxed) -> (Boxed, Log<()>) {
    let charges = Log::new();
    let log = charges.clone();
    let service = inner.map_future(move |future| {
        let log = log.clone();
        async move {
            log.push(());
            future.await
        }
    });
    (boxed(service), charges)
}

/// Lets other tasks run between getting its result and giving it.
fn yielding(inner: Boxed) -> Boxed {
    boxed(inner.then(|result: Result<u16, BoxError>| async move {
        yield_now().await;
        sleep(ms(5)).await;
        result
    }))
}

#[tokio::test(start_paused = true)]
async fn a_fallback_between_two_retry_layers_charges_once() {
    for attempts in [1, 2, 5] {
        let primary = boxed(
            retry(Repeat::Never)
                .max_attempts(attempts)
                .layer(obedient().0),
        );
        let (fallback, charges) = fallback(primary, fault(ConnectionReset));
        let service = retry(Repeat::Never).layer(fallback);
        let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
        assert_eq!((charges.count(), error.effect()), (1, Effect::Unknown));
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_stack_a_nested_refusal_says_nothing_of_the_work_before_it() {
    let second_stack = policy("").stack(asks(Repeat::Never)).layer(obedient().0);
    for nested in [boxed(open_breaker().await), boxed(second_stack)] {
        let (inner, charges) = charging(nested);
        let stack = policy("").stack(asks(Repeat::Never)).layer(inner);
        let error = stack.oneshot(fault(ConnectionRefused)).await.unwrap_err();
        assert_eq!((charges.count(), error.effect()), (1, Effect::Unknown));
    }
}

/// How many of eight calls reach a hung backend, each having first waited `queued` for its turn.
async fn sent_to_a_hung_backend(queued: Duration, slow_after: Duration, caller: Duration) -> usize {
    let (backend, log) = obedient();
    let limited = ConcurrencyLimit::new(backend, 1);
    let breaker = CircuitBreakerLayer::new(asks(Repeat::Safe))
        .slow_after(slow_after)
        .recovery_timeout(secs(300));
    let retry = retry(Repeat::Safe).wait_for_ready(true);
    let mut service = TimeoutLayer::new(LIMIT).layer(retry.layer(breaker.layer(limited.clone())));
    for _ in 0..8 {
        let turn = limited.clone().ready_oneshot().await.unwrap();
        let queue = async {
            // As on a real clock, which never reads the same twice.
            advance(Duration::from_micros(1)).await;
            sleep(queued).await;
            drop(turn);
        };
        let call = async {
            service
                .ready()
                .await?
                .call(status(200).after(FOREVER))
                .await
        };
        let call = Context::current().with_timeout(caller).scope(call);
        let (result, ()) = tokio::join!(biased; call, queue);
        result.unwrap_err();
    }
    log.count()
}

#[tokio::test(start_paused = true)]
async fn a_hung_backend_opens_the_breaker_though_the_clock_moves_between_the_layers() {
    assert_eq!(sent_to_a_hung_backend(ms(0), secs(10), FOREVER).await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_attempt_counts_after_nine_tenths_of_the_limit_or_once_it_is_slow() {
    assert_eq!(sent_to_a_hung_backend(ms(2), secs(10), FOREVER).await, 5);
    assert_eq!(sent_to_a_hung_backend(ms(30), ms(10), FOREVER).await, 5);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_had_little_of_the_limit_is_no_evidence() {
    assert_eq!(sent_to_a_hung_backend(ms(10), secs(10), FOREVER).await, 8);
    assert_eq!(sent_to_a_hung_backend(ms(0), secs(10), ms(20)).await, 8);
}

#[tokio::test(start_paused = true)]
async fn hanging_up_just_before_the_deadline_is_no_timeout() {
    let (backend, log) = obedient();
    let breaker = CircuitBreakerLayer::new(asks(Repeat::Safe))
        .slow_after(secs(10))
        .recovery_timeout(secs(300));
    let service = TimeoutLayer::new(LIMIT).layer(breaker.layer(backend));
    for _ in 0..8 {
        let call = service.clone().oneshot(status(200).after(FOREVER));
        timeout(LIMIT - ms(2), call).await.unwrap_err();
    }
    assert_eq!(log.count(), 8);
}

async fn attempts_of_four_calls_across_a_yield() -> usize {
    let (backend, log) = obedient();
    let inner = yielding(boxed(retry(Repeat::Safe).layer(backend)));
    let service = retry(Repeat::Safe).layer(inner);
    let calls = (0..4).map(|_| tokio::spawn(service.clone().oneshot(status(503))));
    for result in join_all(calls).await {
        assert_eq!(result.unwrap().unwrap(), 503);
    }
    log.count()
}

#[tokio::test(start_paused = true)]
async fn retries_do_not_multiply_across_a_service_that_yields() {
    assert_eq!(attempts_of_four_calls_across_a_yield().await, 4 * 5);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn retries_do_not_multiply_when_tasks_change_threads() {
    assert_eq!(attempts_of_four_calls_across_a_yield().await, 4 * 5);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_does_not_vouch_for_a_fallback_that_hangs() {
    let primary = boxed(retry(Repeat::Never).layer(obedient().0));
    let (fallback, charges) = fallback(primary, status(200).after(FOREVER));
    let service = TimeoutLayer::new(secs(1)).layer(fallback);
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!(
        (charges.count(), error.kind(), error.effect()),
        (1, ErrorKind::Timeout, Effect::Unknown)
    );
}

#[tokio::test(start_paused = true)]
async fn middleware_that_is_vouched_for_keeps_the_whole_account() {
    let (backend, log) = obedient();
    let inner = yielding(boxed(retry(Repeat::Never).layer(backend)));
    let service = retry(Repeat::Never).layer(TimeoutLayer::new(secs(1)).layer(vouch(inner)));
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((log.count(), error.attempts()), (5, 5));
    assert_eq!(
        (error.effect(), error.stop()),
        (Effect::NotApplied, Some(Stop::Exhausted))
    );
}

#[tokio::test(start_paused = true)]
async fn another_call_that_gives_up_within_an_attempt_leaves_nothing_behind() {
    let (backend, log) = obedient();
    let aside = retry(Repeat::Safe).layer(obedient().0);
    let inner = backend.then(move |result: io::Result<u16>| async move {
        assert_eq!(aside.oneshot(status(503)).await.unwrap(), 503);
        result
    });
    let service = retry(Repeat::Safe).layer(inner);
    assert_eq!(service.oneshot(status(503)).await.unwrap(), 503);
    assert_eq!(log.count(), 5);
}

#[tokio::test(start_paused = true)]
async fn a_changed_ending_is_unknown_however_harmless_it_looks() {
    for second in [fault(ConnectionRefused), status(429)] {
        let primaries = [
            boxed(retry(Repeat::Never).max_attempts(1).layer(obedient().0)),
            boxed(TimeoutLayer::new(secs(1)).layer(obedient().0)),
            boxed(
                CircuitBreakerLayer::new(asks(Repeat::Never))
                    .recovery_timeout(secs(300))
                    .layer(obedient().0),
            ),
        ];
        for (index, primary) in primaries.into_iter().enumerate() {
            // The primary may have done the work, and only the second backend's refusal comes up.
            let (fallback, sent) = fallback(primary, second.clone());
            let service = retry(Repeat::Never).layer(fallback);
            let result = service.oneshot(fault(ConnectionReset)).await;
            assert_eq!(sent.count(), 1, "primary {index}, then {second:?}");
            assert_eq!(
                result.map_err(|error| error.effect()),
                second.answer.map_err(|_| Effect::Unknown)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_sent_nothing_says_so_at_the_deadline() {
    let limited = ConcurrencyLimit::new(obedient().0, 1);
    let _holds_the_permit = limited.clone().ready_oneshot().await.unwrap();
    let waiting = boxed(retry(Repeat::Never).wait_for_ready(true).layer(limited));
    let service = TimeoutLayer::new(LIMIT).layer(vouch(waiting));
    let error = service.oneshot(status(200)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.effect(), error.attempts()),
        (ErrorKind::Timeout, Effect::NotApplied, 0)
    );
}

#[tokio::test(start_paused = true)]
async fn a_stack_believes_only_our_own_layers_directly_below_it() {
    async fn effect<S>(inner: S) -> Effect
    where
        S: Service<Ask, Response = u16, Error: Into<BoxError> + 'static, Future: Send>,
        S: Clone + Send + 'static,
    {
        let stack = policy("").stack(asks(Repeat::Never)).layer(inner);
        stack.oneshot(status(200)).await.unwrap_err().effect()
    }

    let (open, timeout) = (open_breaker().await, TimeoutLayer::new(secs(1)));
    assert_eq!(effect(open.clone()).await, Effect::NotApplied);
    assert_eq!(
        effect(timeout.layer(open.clone())).await,
        Effect::NotApplied
    );
    let charging = charging(boxed(open.clone())).0;
    assert_eq!(effect(timeout.layer(charging)).await, Effect::Unknown);
    assert_eq!(effect(boxed(open)).await, Effect::Unknown);
}

#[tokio::test(start_paused = true)]
async fn a_layer_that_is_readied_during_a_call_is_somebodys_client() {
    let (mut client, charges) = charging(boxed(TimeoutLayer::new(secs(1)).layer(obedient().0)));
    let handler = service_fn(move |ask| {
        let ready = client.ready().now_or_never();
        ready.unwrap().unwrap().call(ask)
    });
    let service = retry(Repeat::Never).layer(handler);
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((charges.count(), error.effect()), (1, Effect::Unknown));
}

#[tokio::test(start_paused = true)]
async fn middleware_that_does_work_and_passes_our_error_on_runs_once() {
    let (inner, charges) = charging(boxed(TimeoutLayer::new(secs(1)).layer(obedient().0)));
    let service = retry(Repeat::Never).layer(inner);
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((charges.count(), error.effect()), (1, Effect::Unknown));
}

#[tokio::test(start_paused = true)]
async fn vouching_for_one_layer_says_nothing_of_the_middleware_below_it() {
    let limit = || vouch(tower::limit::ConcurrencyLimitLayer::new(1));
    let (backend, log) = obedient();
    let ours = TimeoutLayer::new(secs(1)).layer(backend);
    let service = retry(Repeat::Never).layer(limit().layer(ours.clone()));
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((log.count(), error.effect()), (5, Effect::NotApplied));

    let (inner, charges) = charging(boxed(ours));
    let service = retry(Repeat::Never).layer(limit().layer(inner));
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((charges.count(), error.effect()), (1, Effect::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_services_own_refused_connection_proves_nothing() {
    let (backend, log) = obedient();
    let service = RetryLayer::new(Asks::new()).layer(backend);
    let error = service.oneshot(fault(ConnectionRefused)).await.unwrap_err();
    assert_eq!((log.count(), error.effect()), (1, Effect::Unknown));
}

#[tokio::test(start_paused = true)]
async fn work_that_goes_on_in_another_task_is_unknown_and_not_repeated() {
    let hand_overs: [fn(Boxed) -> Boxed; 2] = [
        |inner| boxed(Buffer::new(inner, 1)),
        |inner| boxed(inner.map_future(|future| tokio::spawn(future).map(Result::unwrap))),
    ];
    for hand_over in hand_overs {
        let (backend, log) = obedient();
        let inner = hand_over(boxed(retry(Repeat::Never).layer(backend)));
        let service = retry(Repeat::Never).layer(TimeoutLayer::new(LIMIT).layer(inner));
        let error = service
            .oneshot(status(200).after(secs(1)))
            .await
            .unwrap_err();
        sleep(secs(10)).await;
        assert_eq!((log.count(), error.effect()), (1, Effect::Unknown));
    }
}
