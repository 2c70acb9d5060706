//! Each crate's breaker, set to open after five failures and to allow one probe, where it can be.

use std::io;
use std::time::Duration;

use tower::{Layer, ServiceExt, service_fn};

use super::rig::{Ask, Guarded, boxed};

pub(super) type Breaker = fn(Guarded) -> Guarded;

pub(super) const ALL: [(&str, Breaker); 5] = [
    ("tower-ballast", ours),
    ("tower-resilience", tower_resilience),
    ("seatbelt", seatbelt),
    ("failsafe", failsafe),
    ("recloser", recloser),
];

const FAILURES: u32 = 5;
pub(super) const RECOVERY: Duration = Duration::from_secs(2);
pub(super) const TIMEOUT: Duration = Duration::from_millis(40);
/// For the breakers that can count a call by how long it has run.
const SLOW: Duration = Duration::from_millis(20);

fn ours(inner: Guarded) -> Guarded {
    let layer = tower_ballast::CircuitBreakerLayer::new(tower_ballast::FnProtocol::new())
        .failure_threshold(FAILURES)
        .recovery_timeout(RECOVERY)
        .half_open_max_calls(1)
        .success_threshold(1)
        .slow_after(SLOW);
    boxed(layer.layer(inner))
}

fn tower_resilience(inner: Guarded) -> Guarded {
    let layer = tower_resilience_circuitbreaker::CircuitBreakerLayer::builder()
        .sliding_window_size(FAILURES as usize)
        .wait_duration_in_open(RECOVERY)
        .permitted_calls_in_half_open(1)
        .slow_call_duration_threshold(SLOW)
        .build();
    boxed(layer.expect("a valid breaker").layer(inner))
}

fn seatbelt(inner: Guarded) -> Guarded {
    use seatbelt::breaker::{Breaker, HalfOpenMode};
    use seatbelt::{RecoveryInfo, ResilienceContext};

    let context = ResilienceContext::new(tick::Clock::new_tokio());
    let layer = Breaker::layer("breaker", &context)
        .recovery_with(|result: &io::Result<()>, _| match result {
            Ok(()) => RecoveryInfo::never(),
            Err(_) => RecoveryInfo::retry(),
        })
        .rejected_input_error(|_: Ask, _| io::Error::other("open"))
        .min_throughput(FAILURES)
        .break_duration(RECOVERY)
        .half_open_mode(HalfOpenMode::quick());
    boxed(layer.layer(inner))
}

fn failsafe(inner: Guarded) -> Guarded {
    use failsafe::futures::CircuitBreaker;
    use failsafe::{Config, backoff, failure_policy};

    let policy = failure_policy::consecutive_failures(FAILURES, backoff::constant(RECOVERY));
    let breaker = Config::new().failure_policy(policy).build();
    boxed(service_fn(move |ask| {
        breaker.call(inner.clone().oneshot(ask))
    }))
}

/// `half_open_len` stays at 10: it is the number of results that are judged, and limits no calls.
fn recloser(inner: Guarded) -> Guarded {
    let breaker = recloser::Recloser::custom()
        .closed_len(FAILURES as usize)
        .open_wait(RECOVERY)
        .build();
    let breaker = recloser::AsyncRecloser::from(breaker);
    boxed(service_fn(move |ask| {
        breaker.call(inner.clone().oneshot(ask))
    }))
}
