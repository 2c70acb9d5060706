//! Each crate's client: a total timeout around five attempts, which retries any 5xx and no local refusal.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use tower::retry::budget::{Budget, TpsBudget};
use tower::{Layer, ServiceBuilder, ServiceExt, service_fn};

use super::rig::{Http, boxed, get};

const ATTEMPTS: u32 = 5;
const MARK: &str = "x-should-retry";

#[derive(Clone, Copy)]
pub(super) struct Setup {
    /// The first sleep, which then doubles.
    pub(super) backoff: Duration,
    pub(super) total: Duration,
    /// The crate's default budget, if it has one. Ours cannot be left out.
    pub(super) budget: bool,
    pub(super) breaker: bool,
    /// A peer's hop tells its caller that it has given up. Ours always does.
    pub(super) marks: bool,
}

#[derive(Clone, Copy)]
pub(super) struct Subject {
    /// `None` if the crate lacks a part.
    pub(super) client: fn(Setup, Http) -> Option<Http>,
    /// A handler that makes one call with the client, and relays the response.
    pub(super) server: fn(Setup, Http) -> Http,
}

pub(super) const ALL: [(&str, Subject); 4] = [
    (
        "tower-ballast",
        Subject {
            client: our_client,
            server: our_server,
        },
    ),
    ("tower", peer(tower)),
    ("tower-resilience", peer(tower_resilience)),
    ("seatbelt", peer(seatbelt)),
];

const fn peer(client: fn(Setup, Http) -> Option<Http>) -> Subject {
    Subject {
        client,
        server: peer_server,
    }
}

fn policy(toml: &str) -> tower_ballast::ServicePolicy {
    let policy = tower_ballast::Policies::parse("hop", toml).and_then(|all| all.service("hop"));
    policy.expect("a valid policy")
}

fn our_client(setup: Setup, next: Http) -> Option<Http> {
    let Setup {
        backoff,
        total,
        breaker,
        ..
    } = setup;
    let toml = format!(
        "retry = {{ max_attempts = {ATTEMPTS}, base_delay = '{backoff:?}' }}
         timeout = {{ attempt = '{total:?}', total = '{total:?}' }}
         breaker.enabled = {breaker}"
    );
    Some(boxed(
        policy(&toml)
            .http_client()
            .layer(tower_ballast::http::plain(next)),
    ))
}

fn our_server(_: Setup, client: Http) -> Http {
    let handler = service_fn(move |_| client.clone().oneshot(get()));
    boxed(policy("").http_server().layer(handler))
}

fn peer_server(setup: Setup, client: Http) -> Http {
    let handler = client.map_request(|_| get());
    boxed(handler.map_response(move |mut response: Response<String>| {
        if setup.marks && is_failure(&response) {
            response
                .headers_mut()
                .insert(MARK, HeaderValue::from_static("false"));
        }
        response
    }))
}

fn is_failure(response: &Response<String>) -> bool {
    response.status().is_server_error()
}

fn should_retry(response: &Response<String>) -> bool {
    is_failure(response) && !response.headers().contains_key(MARK)
}

/// As in the documentation of `tower::retry::budget`, with a count and a sleep.
#[derive(Clone)]
struct TowerPolicy {
    budget: Option<Arc<TpsBudget>>,
    retries: u32,
    backoff: Duration,
}

impl<E> tower::retry::Policy<Request<String>, Response<String>, E> for TowerPolicy {
    type Future = tokio::time::Sleep;

    fn retry(
        &mut self,
        _: &mut Request<String>,
        result: &mut Result<Response<String>, E>,
    ) -> Option<Self::Future> {
        let response = result.as_ref().ok()?;
        if let (false, Some(budget)) = (is_failure(response), &self.budget) {
            budget.deposit();
        }
        let sleep = self.backoff * 2u32.pow(self.retries);
        self.retries += 1;
        let retries = should_retry(response)
            && self.retries < ATTEMPTS
            && self.budget.as_ref().is_none_or(|budget| budget.withdraw());
        retries.then(|| tokio::time::sleep(sleep))
    }

    fn clone_request(&mut self, request: &Request<String>) -> Option<Request<String>> {
        Some(request.clone())
    }
}

fn tower(setup: Setup, next: Http) -> Option<Http> {
    let policy = TowerPolicy {
        budget: setup.budget.then(Arc::default),
        retries: 0,
        backoff: setup.backoff,
    };
    let layers = ServiceBuilder::new().timeout(setup.total).retry(policy);
    (!setup.breaker).then(|| boxed(layers.service(next)))
}

fn tower_resilience(setup: Setup, mut next: Http) -> Option<Http> {
    use tower_resilience_circuitbreaker::CircuitBreakerLayer;
    use tower_resilience_retry::{RetryBudgetBuilder, RetryLayer};
    use tower_resilience_timelimiter::TimeLimiterLayer;

    if setup.breaker {
        let breaker = CircuitBreakerLayer::builder()
            .failure_classifier(|result: &io::Result<_>| result.as_ref().map_or(true, is_failure))
            .build();
        next = boxed(breaker.expect("a valid breaker").layer(next));
    }
    let mut retry = RetryLayer::builder()
        .max_attempts(ATTEMPTS as usize)
        .exponential_backoff(setup.backoff)
        .retry_on(|_: &io::Error| false)
        .retry_on_response(should_retry);
    if setup.budget {
        let budget = RetryBudgetBuilder::new().token_bucket().build();
        retry = retry.budget(budget.expect("a valid budget"));
    }
    let total = TimeLimiterLayer::builder().timeout_duration(setup.total);
    Some(boxed((total.build(), retry.build()).layer(next)))
}

fn seatbelt(setup: Setup, mut next: Http) -> Option<Http> {
    use seatbelt::{
        RecoveryInfo, ResilienceContext, breaker::Breaker, retry::Retry, timeout::Timeout,
    };

    fn retry_if(
        test: fn(&Response<String>) -> bool,
        result: &io::Result<Response<String>>,
    ) -> RecoveryInfo {
        match result {
            Ok(response) if test(response) => RecoveryInfo::retry(),
            _ => RecoveryInfo::never(),
        }
    }

    let context = ResilienceContext::new(tick::Clock::new_tokio());
    if setup.breaker {
        let breaker = Breaker::layer("breaker", &context)
            .recovery_with(|result, _| retry_if(is_failure, result))
            .rejected_input_error(|_, _| io::Error::other("open"));
        next = boxed(breaker.layer(next));
    }
    let retry = Retry::layer("retry", &context)
        .clone_input()
        .recovery_with(|result, _| retry_if(should_retry, result))
        .max_retry_attempts(ATTEMPTS - 1)
        .base_delay(setup.backoff);
    let total = Timeout::layer("total", &context)
        .timeout(setup.total)
        .timeout_error(|_| io::ErrorKind::TimedOut.into());
    Some(boxed((total, retry).layer(next)))
}
