//! seatbelt's retry, breaker and timeout, in the order that it recommends. It has no retry budget.

use std::hint::black_box;
use std::io;
use std::ops::Range;

use layered::Stack as _;
use seatbelt::breaker::{Breaker, BreakerLayer};
use seatbelt::retry::{Retry, RetryLayer};
use seatbelt::timeout::{Timeout, TimeoutLayer};
use seatbelt::{RecoveryInfo, ResilienceContext};
use tower::ServiceBuilder;

use crate::harness::{Backend, Stack};
use crate::peers::{ATTEMPTS, TIMEOUT};

type Out = io::Result<u64>;

fn layers() -> (
    RetryLayer<u64, Out>,
    BreakerLayer<u64, Out>,
    TimeoutLayer<u64, Out>,
) {
    let context = ResilienceContext::new(tick::Clock::new_tokio());
    (
        Retry::layer("retry", &context)
            .clone_input()
            .recovery_with(|result, _| recovery(result))
            .max_retry_attempts(ATTEMPTS as u32 - 1),
        Breaker::layer("breaker", &context)
            .recovery_with(|result, _| recovery(result))
            .rejected_input_error(|_, _| io::ErrorKind::ResourceBusy.into()),
        Timeout::layer("timeout", &context)
            .timeout(TIMEOUT)
            .timeout_error(|_| io::ErrorKind::TimedOut.into()),
    )
}

fn recovery(result: &Out) -> RecoveryInfo {
    match result {
        Ok(_) => RecoveryInfo::never(),
        Err(_) => RecoveryInfo::retry(),
    }
}

pub(crate) fn as_tower_layers(backend: Backend) -> impl Stack {
    let (retry, breaker, timeout) = layers();
    ServiceBuilder::new()
        .layer(retry)
        .layer(breaker)
        .layer(timeout)
        .service(backend)
}

/// Through `layered::Service`, which its docs lead with, and which boxes no future.
pub(crate) fn native(backend: Backend) -> impl Stack {
    let (retry, breaker, timeout) = layers();
    Native((retry, breaker, timeout, backend).into_service())
}

#[derive(Clone)]
struct Native<S>(S);

impl<S: layered::Service<u64, Out = Out> + Clone + 'static> Stack for Native<S> {
    async fn call_each(self, requests: Range<u64>) {
        for request in requests {
            let answer = self.0.execute(black_box(request)).await;
            assert!(answer.is_ok_and(|answer| answer == request));
        }
    }
}

impl layered::Service<u64> for Backend {
    type Out = Out;

    fn execute(&self, request: u64) -> impl Future<Output = Out> + Send {
        self.answer(request)
    }
}
