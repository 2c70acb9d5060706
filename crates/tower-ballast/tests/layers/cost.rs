use std::convert::Infallible;
use std::task::Poll;

use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn};
use tower_ballast::{CircuitBreakerLayer, Repeat, RetryLayer, TimeoutLayer};

use crate::scripted::*;

/// Allocations in 100 successful calls that each wait once, once tables and the runtime's queues exist.
fn allocations<S: Service<Ask, Response = u16, Error: std::fmt::Debug>>(mut service: S) -> u64 {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .build()
        .unwrap();
    let mut make_calls = async || {
        for _ in 0..100 {
            let answer = service.ready().await.unwrap().call(status(200)).await;
            assert_eq!(answer.unwrap(), 200);
        }
    };
    runtime.block_on(make_calls());
    // Pinned here, because a debug build of tokio would box a future of this size.
    let counted = std::pin::pin!(make_calls());
    allocation_counter::measure(|| runtime.block_on(counted)).count_total
}

#[test]
fn a_successful_call_allocates_nothing() {
    let backend = service_fn(|_: Ask| async {
        // tokio's own `yield_now` allocates its queue of deferred wakers.
        let mut waited = false;
        std::future::poll_fn(|cx| {
            cx.waker().wake_by_ref();
            if std::mem::replace(&mut waited, true) {
                Poll::Ready(())
            } else {
                Poll::Pending
            }
        })
        .await;
        Ok::<_, Infallible>(200)
    });
    let by_hand = ServiceBuilder::new()
        .layer(RetryLayer::new(asks(Repeat::Safe)))
        .layer(CircuitBreakerLayer::new(asks(Repeat::Safe)))
        .layer(TimeoutLayer::new(secs(60)));

    assert_eq!(allocations(by_hand.service(backend)), 0);
    assert_eq!(
        allocations(policy("").stack(asks(Repeat::Safe)).layer(backend)),
        0
    );
    assert!(
        allocations(obedient().0) >= 100,
        "the counter sees a service that boxes"
    );
}
