//! The same job done with other crates: retry with a budget, a breaker and a timeout.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use failsafe::futures::CircuitBreaker as _;
use recloser::AsyncRecloser;
use tower::retry::budget::{Budget, TpsBudget};
use tower::retry::{Policy, RetryLayer};
use tower::{Service, ServiceBuilder};

use crate::harness::{Backend, Stack};
use crate::http_get::{Gets, HttpBackend};

pub(crate) const TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const ATTEMPTS: usize = 5;

#[derive(Clone)]
struct Budgeted {
    budget: Arc<TpsBudget>,
    retries_left: usize,
}

impl<Req: Clone, Res, E> Policy<Req, Res, E> for Budgeted {
    type Future = std::future::Ready<()>;

    fn retry(&mut self, _: &mut Req, result: &mut Result<Res, E>) -> Option<Self::Future> {
        if result.is_ok() {
            self.budget.deposit();
            return None;
        }
        self.retries_left = self.retries_left.checked_sub(1)?;
        self.budget.withdraw().then(|| std::future::ready(()))
    }

    fn clone_request(&mut self, request: &Req) -> Option<Req> {
        Some(request.clone())
    }
}

fn tower_retry() -> RetryLayer<Budgeted> {
    RetryLayer::new(Budgeted {
        budget: Arc::default(),
        retries_left: ATTEMPTS - 1,
    })
}

/// Makes a service of a breaker that wraps futures.
#[derive(Clone)]
struct Guarded<S, B, G> {
    inner: S,
    breaker: B,
    guard: G,
}

impl<S, B, G, F, E, Req> Service<Req> for Guarded<S, B, G>
where
    S: Service<Req>,
    G: Fn(&B, S::Future) -> F,
    F: Future<Output = Result<S::Response, E>>,
{
    type Response = S::Response;
    type Error = E;
    type Future = F;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), E>> {
        // The backend is always ready, and neither breaker has a conversion for its errors.
        self.inner.poll_ready(cx).map(|_| Ok(()))
    }

    fn call(&mut self, request: Req) -> F {
        (self.guard)(&self.breaker, self.inner.call(request))
    }
}

/// A macro, because the type cannot be named for both kinds of request.
macro_rules! with_recloser {
    ($backend:expr) => {{
        let breaker = AsyncRecloser::from(recloser::Recloser::default());
        ServiceBuilder::new()
            .layer(tower_retry())
            .layer_fn(|inner| Guarded {
                inner,
                breaker: breaker.clone(),
                guard: |breaker: &AsyncRecloser, attempt| breaker.call(attempt),
            })
            .timeout(TIMEOUT)
            .service($backend)
    }};
}

pub(crate) fn with_recloser(backend: Backend) -> impl Stack {
    with_recloser!(backend)
}

pub(crate) fn http_with_recloser(backend: Backend) -> impl Stack {
    Gets(with_recloser!(HttpBackend(backend)))
}

pub(crate) fn with_failsafe(backend: Backend) -> impl Stack {
    let breaker = failsafe::Config::new().build();
    ServiceBuilder::new()
        .layer(tower_retry())
        .layer_fn(|inner| Guarded {
            inner,
            breaker: breaker.clone(),
            guard: |breaker: &failsafe::StateMachine<_, _>, attempt| breaker.call(attempt),
        })
        .timeout(TIMEOUT)
        .service(backend)
}

pub(crate) fn tower_resilience(backend: Backend) -> impl Stack {
    use tower_resilience_circuitbreaker::CircuitBreakerLayer;
    use tower_resilience_retry::{RetryBudgetBuilder, RetryLayer};
    use tower_resilience_timelimiter::TimeLimiterLayer;

    let budget = RetryBudgetBuilder::new()
        .token_bucket()
        .build()
        .expect("a valid budget");
    ServiceBuilder::new()
        .layer(
            RetryLayer::builder()
                .max_attempts(ATTEMPTS)
                .budget(budget)
                .build(),
        )
        .layer(
            CircuitBreakerLayer::builder()
                .build()
                .expect("a valid breaker"),
        )
        .layer(
            TimeLimiterLayer::builder()
                .timeout_duration(TIMEOUT)
                .build(),
        )
        .service(backend)
}
