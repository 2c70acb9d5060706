//! The built-in values that depend on `adaptive`, and on which breaker a policy chooses.

use super::breakers::OnOpen;
use super::source::Source;
use super::values::{Value, Values};

/// Only the timed breaker has a use for these, so to state one is to choose that breaker.
pub(super) const TIMING_KEYS: [&str; 4] = [
    "breaker.recovery_timeout",
    "breaker.recovery_jitter",
    "breaker.half_open_max_calls",
    "breaker.success_threshold",
];

/// Five failures in a row are common in a backend that is only flaky.
const WAITING_THRESHOLD: u64 = 20;

/// Fills in those of them that no source gave. A key of `defaults` counts even where a preset hides it.
pub(super) fn complete(values: &mut Values, defaults: &Values) {
    let refuse = || Value::Text("refuse".to_owned());
    let is_stated = |path: &&str| {
        let mut entries = values.entry(path).into_iter().chain(defaults.entry(path));
        entries.any(|it| it.source.is_written())
    };
    match values.get("adaptive") {
        Some(false) => {
            let why = "adaptive = false";
            derive(values, "breaker.on_open", refuse(), why);
            derive(values, "limit.learn", Value::Flag(false), why);
            derive(values, "http.resume", Value::Flag(false), why);
        }
        None if TIMING_KEYS.iter().any(is_stated) => {
            derive(values, "breaker.on_open", refuse(), "a stated timing key");
        }
        _ => {}
    }
    if values.get("breaker.on_open") != Some(OnOpen::Refuse) {
        let threshold = Value::Count(WAITING_THRESHOLD);
        let why = "built-in, for a waiting breaker";
        derive(values, "breaker.failure_threshold", threshold, why);
    }
}

fn derive(values: &mut Values, path: &str, value: Value, why: &'static str) {
    if values.entry(path).is_none() {
        values.set(path, value, Source::Derived(why));
    }
}
