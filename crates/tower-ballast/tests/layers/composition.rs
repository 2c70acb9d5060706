//! The layers as tower citizens: readiness, shared state, order and `Send`.

use std::cell::Cell;
use std::io::{self, ErrorKind::ConnectionRefused};
use std::rc::Rc;
use std::task::{Context, Poll};

use tokio::time::Instant;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneService;
use tower::{Layer, Service, ServiceBuilder, ServiceExt, buffer::Buffer};
use tower_ballast::{
    BoxError, CircuitBreakerLayer, Effect, Error, ErrorKind, FnProtocol, Repeat, RetryLayer, Stop,
    TimeoutLayer, vouch,
};

use crate::scripted::*;

type Boxed = BoxCloneService<Ask, u16, BoxError>;

fn boxed<S>(service: S) -> Boxed
where
    S: Service<Ask, Response = u16, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static,
{
    BoxCloneService::new(service.map_err(Into::into))
}

/// Wraps `inner` in the layers that `order` names by their initials, outermost first.
fn stacked(order: &str, inner: Boxed) -> Boxed {
    order
        .chars()
        .rev()
        .fold(inner, |inner, initial| match (initial, vouch(inner)) {
            ('r', inner) => boxed(
                RetryLayer::new(asks(Repeat::Safe))
                    .backoff(ms(1), ms(1))
                    .layer(inner),
            ),
            ('t', inner) => boxed(TimeoutLayer::new(secs(5)).layer(inner)),
            (_, inner) => boxed(
                CircuitBreakerLayer::new(asks(Repeat::Safe))
                    .recovery_timeout(secs(300))
                    .layer(inner),
            ),
        })
}

const ORDERS: [&str; 6] = ["rtb", "rbt", "trb", "tbr", "brt", "btr"];

async fn error_of(service: &Boxed, ask: Ask) -> Error {
    *service
        .clone()
        .oneshot(ask)
        .await
        .unwrap_err()
        .downcast()
        .unwrap()
}

// Both of these panic on a `call` that does not follow its own `poll_ready`, and would wait for
// ever on a leaked permit.
#[tokio::test(start_paused = true)]
async fn each_layer_works_over_buffer_and_over_a_concurrency_limit() {
    for order in ["r", "t", "b"].into_iter().chain(ORDERS) {
        let limits: [fn(Obedient) -> Boxed; 2] = [
            |inner| boxed(Buffer::new(inner, 1)),
            |inner| boxed(ConcurrencyLimit::new(inner, 1)),
        ];
        for limit in limits {
            let (backend, log) = obedient();
            let service = stacked(order, limit(backend));
            let calls = (0..8).map(|n| {
                service
                    .clone()
                    .oneshot(status([429, 200][n % 2]).after(ms(5)))
            });
            let all = tokio::time::timeout(secs(60), futures_util::future::join_all(calls));
            assert!(all.await.unwrap().iter().all(Result::is_ok), "{order}");
            assert_eq!(
                log.count(),
                if order.contains('r') { 24 } else { 8 },
                "{order}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_gives_back_the_permit_that_readiness_took() {
    let limited = ConcurrencyLimit::new(obedient().0, 1);
    let is_free = async || {
        tokio::time::timeout(secs(1), limited.clone().ready_oneshot())
            .await
            .is_ok()
    };

    let layer = CircuitBreakerLayer::new(asks(Repeat::Safe))
        .failure_threshold(1)
        .recovery_timeout(secs(300));
    let mut breaker = layer.layer(limited.clone());
    breaker
        .ready()
        .await
        .unwrap()
        .call(status(500))
        .await
        .unwrap();
    let refusal = breaker
        .ready()
        .await
        .unwrap()
        .call(status(200))
        .await
        .unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::BreakerOpen);
    assert!(is_free().await);

    let mut timeout = TimeoutLayer::new(ms(0)).layer(limited.clone());
    timeout
        .ready()
        .await
        .unwrap()
        .call(status(200))
        .await
        .unwrap_err();
    assert!(is_free().await);
}

#[tokio::test(start_paused = true)]
async fn load_shedding_above_the_stack_sees_backpressure() {
    let service = ServiceBuilder::new()
        .load_shed()
        .layer(policy("").stack(asks(Repeat::Safe)))
        .concurrency_limit(1)
        .service(obedient().0);
    let slow = || service.clone().oneshot(status(200).after(secs(1)));
    let (first, second) = tokio::join!(biased; slow(), slow());
    assert_eq!(first.unwrap(), 200);
    assert!(
        second
            .unwrap_err()
            .is::<tower::load_shed::error::Overloaded>()
    );
}

#[tokio::test(start_paused = true)]
async fn waiting_for_readiness_inside_times_out_without_touching_the_breaker() {
    let toml = "timeout = { attempt = '1s', total = '3s', wait_for_ready = true }
        breaker = { on_open = 'refuse', failure_threshold = 1, slow_after = '0s' }";
    let (backend, log) = obedient();
    let limited = ConcurrencyLimit::new(backend, 1);
    let service = policy(toml)
        .stack(asks(Repeat::Never))
        .layer(limited.clone());
    let holds_the_permit = limited.ready_oneshot().await.unwrap();

    let start = Instant::now();
    let error = service.clone().oneshot(status(200)).await.unwrap_err();
    assert_eq!(
        (error.kind(), error.effect()),
        (ErrorKind::Timeout, Effect::NotApplied)
    );
    assert_eq!(
        (error.attempts(), log.count(), start.elapsed()),
        (0, 0, secs(3))
    );

    drop(holds_the_permit);
    assert_eq!(service.oneshot(status(200)).await.unwrap(), 200);
}

#[tokio::test(start_paused = true)]
async fn one_layer_applied_eight_times_has_one_breaker_and_one_budget() {
    let (backend, log) = obedient();
    let breaker = CircuitBreakerLayer::new(asks(Repeat::Safe)).recovery_timeout(secs(300));
    for _ in 0..8 {
        let _ = breaker
            .clone()
            .layer(backend.clone())
            .oneshot(status(500))
            .await;
    }
    assert_eq!(log.count(), 5);

    let (backend, log) = obedient();
    let retry = RetryLayer::new(asks(Repeat::Safe))
        .budget_ratio(0.0)
        .budget_per_second(0.0)
        .budget_burst(6);
    for _ in 0..8 {
        retry
            .clone()
            .layer(backend.clone())
            .oneshot(status(500))
            .await
            .unwrap();
    }
    assert_eq!(log.count(), 8 + 6);
}

#[tokio::test(start_paused = true)]
async fn in_any_order_a_failure_keeps_its_cause_and_effect() {
    for order in ORDERS {
        let (backend, log) = obedient();
        let error = error_of(&stacked(order, boxed(backend)), fault(ConnectionRefused)).await;
        assert_eq!((error.attempts(), log.count()), (5, 5), "{order}");
        assert_eq!(
            (error.effect(), error.stop()),
            (Effect::NotApplied, Some(Stop::Attempts))
        );
        assert_eq!(
            error.downcast_ref::<io::Error>().unwrap().kind(),
            ConnectionRefused
        );
    }
}

#[tokio::test(start_paused = true)]
async fn in_any_order_a_hung_backend_opens_the_breaker() {
    for order in ORDERS {
        let service = stacked(order, boxed(obedient().0));
        for _ in 0..5 {
            error_of(&service, status(200).after(FOREVER)).await;
        }
        assert_eq!(
            error_of(&service, status(200)).await.kind(),
            ErrorKind::BreakerOpen,
            "{order}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_cannot_become_ready_is_not_retried() {
    #[derive(Clone)]
    struct Closed;
    impl Service<Ask> for Closed {
        type Response = u16;
        type Error = io::Error;
        type Future = std::future::Ready<io::Result<u16>>;
        fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
            Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()))
        }
        fn call(&mut self, _: Ask) -> Self::Future {
            panic!("called though not ready")
        }
    }

    for toml in ["", "timeout.wait_for_ready = true"] {
        let service = policy(toml).stack(asks(Repeat::Safe)).layer(Closed);
        let error = service.oneshot(status(200)).await.unwrap_err();
        assert_eq!((error.effect(), error.attempts()), (Effect::NotApplied, 0));
        assert!(error.downcast_ref::<io::Error>().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_not_send_works_on_a_local_set() {
    let calls = Rc::new(Cell::new(0));
    let counter = calls.clone();
    let service = ServiceBuilder::new()
        .layer(RetryLayer::new(FnProtocol::new().repeat(|_| Repeat::Safe)).local())
        .layer(CircuitBreakerLayer::new(FnProtocol::new()))
        .layer(TimeoutLayer::new(secs(1)))
        .service_fn(move |request: Rc<str>| {
            let first = counter.replace(counter.get() + 1) == 0;
            async move {
                if first {
                    Err(io::Error::from(ConnectionRefused))
                } else {
                    Ok(request)
                }
            }
        });
    let local = tokio::task::LocalSet::new();
    let answer = local
        .run_until(local.spawn_local(service.oneshot("hi".into())))
        .await;
    assert_eq!((&*answer.unwrap().unwrap(), calls.get()), ("hi", 2));
}

#[tokio::test(start_paused = true)]
async fn every_assembled_form_can_be_awaited_in_a_spawned_task() {
    let task = tokio::spawn(async {
        let service = policy("");
        let mut generic = service.stack(asks(Repeat::Safe)).layer(boxed(obedient().0));
        let http = service
            .http_client()
            .layer(upstream(|_| reply(204, &[], "")).0);
        let server = service
            .http_server()
            .layer(upstream(|_| reply(202, &[], "")).0);
        let borrowed = String::from("seven");
        let closure = service.call().classifier(|_| None);
        (
            generic
                .ready()
                .await
                .unwrap()
                .call(status(200))
                .await
                .unwrap(),
            http.oneshot(get()).await.unwrap().status().as_u16(),
            server.oneshot(get()).await.unwrap().status().as_u16(),
            closure
                .run(|| async { Ok::<_, BoxError>(borrowed.len()) })
                .await
                .unwrap(),
        )
    });
    assert_eq!(task.await.unwrap(), (200, 204, 202, 5));
}

#[tokio::test(start_paused = true)]
async fn hanging_up_on_a_retry_layer_does_not_block_the_key_below_it() {
    use tower_ballast::idempotency::{JsonCodec, MemoryStore, Scope};
    use tower_ballast::{Failure, IdempotencyLayer};

    let (backend, log) = obedient();
    let backend = backend.map_request(|_: String| status(429).after(ms(10)));
    let protocol = FnProtocol::<String, u16>::new()
        .classify(|result| result.ok().map(|_| Failure::from_code("HTTP_429")));
    let (store, codec) = (
        MemoryStore::new(10, 1_000),
        JsonCodec::new(|key: &String| Some(key)),
    );
    let keys = IdempotencyLayer::new("test", Scope::None, store, protocol.clone(), codec);
    let stack = RetryLayer::new(protocol)
        .max_attempts(1)
        .layer(keys.layer(backend));

    let hung_up = tokio::time::timeout(ms(1), stack.clone().oneshot("key".to_owned())).await;
    assert!(hung_up.is_err());
    tokio::time::sleep(secs(1)).await;
    assert_eq!(stack.oneshot("key".to_owned()).await.unwrap(), 429);
    assert_eq!(log.count(), 2);
}
