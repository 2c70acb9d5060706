//! Limits and a waiting breaker as plain tower layers, and a call that goes first in their queue.

use std::io;
use std::time::Duration;

use futures_util::future::try_join_all;
use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::{
    BoxError, CircuitBreakerLayer, Context, FnProtocol, LimitLayer, Priority, RetryLayer,
    TimeoutLayer,
};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let backend = tower::service_fn(|order: &'static str| async move {
        println!("working on {order}");
        tokio::time::sleep(Duration::from_millis(100)).await;
        io::Result::Ok(())
    });

    let protocol = FnProtocol::new();
    let orders = ServiceBuilder::new()
        .layer(RetryLayer::new(protocol.clone()))
        .layer(CircuitBreakerLayer::new(protocol.clone()))
        .layer(LimitLayer::new(protocol).max_concurrency(2).max_rate(20.0))
        .layer(TimeoutLayer::new(Duration::from_secs(5)))
        .service(backend);

    let batch = try_join_all(["a", "b", "c", "d"].map(|order| orders.clone().oneshot(order)));
    let urgent = Context::current()
        .with_priority(Priority::High)
        .scope(orders.oneshot("the urgent order"));
    tokio::try_join!(biased; batch, urgent)?;
    Ok(())
}
