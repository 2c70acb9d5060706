//! reqwest, alone and under each crate at the settings that its documentation recommends.
//!
//! All retry an error, a 5xx and a 429. A 429 counts against no breaker.

use std::io;
use std::time::Duration;

use http::Response;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast_clients::reqwest::SendThrough;

use super::rig::{Client, Kind, boxed, head, plain, policy, reqwest_client};

/// The client for a URL, and for a rate if it is stated. `None` if the crate has no use for one.
pub(super) type Subject = fn(String, Option<u32>) -> Option<Client>;

pub(super) const ALL: [(&str, Subject); 4] = [
    ("tower-ballast", our_subject),
    ("reqwest", |url, rate| rate.is_none().then(|| plain(url))),
    ("tower-resilience", tower_resilience),
    ("seatbelt", seatbelt),
];

fn our_subject(url: String, rate: Option<u32>) -> Option<Client> {
    let limit = rate.map(|rate| format!("limit.max_rate = {rate}"));
    Some(ours(url, &limit.unwrap_or_default()))
}

pub(super) fn ours(url: String, more: &str) -> Client {
    let policy = policy(&format!("preset = 'http-api'\n{more}"));
    let client = reqwest_client();
    let call = move |kind: Kind| kind.get(&client, &url).send_through(&policy).into_future();
    boxed(service_fn(call).map_response(head))
}

fn is_down(result: &io::Result<Response<()>>) -> bool {
    result
        .as_ref()
        .map_or(true, |head| head.status().is_server_error())
}

/// Its presets for most uses. The rate limiter waits, where its preset would refuse after 100 ms.
fn tower_resilience(url: String, rate: Option<u32>) -> Option<Client> {
    use tower_resilience_circuitbreaker::CircuitBreakerLayer;
    use tower_resilience_ratelimiter::RateLimiterLayer;
    use tower_resilience_retry::RetryLayer;
    use tower_resilience_timelimiter::TimeLimiterLayer;

    let mut client = boxed(TimeLimiterLayer::standard().build().layer(plain(url)));
    if let Some(rate) = rate {
        let limiter = RateLimiterLayer::per_second(rate as usize).backpressure();
        client = boxed(limiter.build().expect("a valid limit").layer(client));
    }
    let breaker = CircuitBreakerLayer::standard().failure_classifier(is_down);
    let client = boxed(breaker.build().expect("a valid breaker").layer(client));
    let retry = RetryLayer::exponential_backoff()
        .retry_on(|_: &io::Error| true)
        .retry_on_response(|head: &Response<()>| {
            head.status().is_server_error() || head.status() == 429
        });
    Some(boxed(retry.build().layer(client)))
}

/// Its defaults, in the order that it recommends. A retry waits for `Retry-After`.
fn seatbelt(url: String, rate: Option<u32>) -> Option<Client> {
    use seatbelt::{
        RecoveryInfo, ResilienceContext, breaker::Breaker, retry::Retry, timeout::Timeout,
    };

    fn if_down(result: &io::Result<Response<()>>) -> RecoveryInfo {
        match is_down(result) {
            true => RecoveryInfo::retry(),
            false => RecoveryInfo::never(),
        }
    }

    fn hint(result: &io::Result<Response<()>>) -> Option<RecoveryInfo> {
        let seconds = result.as_ref().ok()?.headers().get("retry-after")?;
        let wait = Duration::from_secs(seconds.to_str().ok()?.parse().ok()?);
        Some(RecoveryInfo::retry().delay(wait))
    }

    let context = ResilienceContext::new(tick::Clock::new_tokio());
    let retry = Retry::layer("retry", &context)
        .clone_input()
        .recovery_with(|result, _| hint(result).unwrap_or_else(|| if_down(result)));
    let breaker = Breaker::layer("breaker", &context)
        .recovery_with(|result, _| if_down(result))
        .rejected_input_error(|_, _| io::Error::other("open"));
    let timeout = Timeout::layer("attempt", &context)
        .timeout(Duration::from_secs(5))
        .timeout_error(|_| io::ErrorKind::TimedOut.into());
    let client = boxed(breaker.layer(boxed(timeout.layer(plain(url)))));
    rate.is_none().then(|| boxed(retry.layer(client)))
}
