//! Retry, breaker and timeout as plain tower layers, with no policy file.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use tower::{ServiceBuilder, ServiceExt};
use tower_ballast::{BoxError, CircuitBreakerLayer, FnProtocol, Repeat, RetryLayer, TimeoutLayer};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    // Stands for a backend whose connection breaks on the first two calls.
    let calls = Arc::new(AtomicU32::new(0));
    let backend = tower::service_fn(move |item: String| {
        std::future::ready(match calls.fetch_add(1, Ordering::Relaxed) + 1 {
            1 | 2 => Err(io::Error::from(io::ErrorKind::ConnectionReset)),
            attempt => Ok(format!("{item} is in stock, says attempt {attempt}")),
        })
    });

    let protocol = FnProtocol::new().repeat(|_| Repeat::Safe);
    let stock = ServiceBuilder::new()
        .layer(RetryLayer::new(protocol.clone()).max_attempts(3))
        .layer(CircuitBreakerLayer::new(protocol))
        .layer(TimeoutLayer::new(Duration::from_secs(5)))
        .service(backend);

    println!("{}", stock.oneshot("rope".to_owned()).await?);
    Ok(())
}
