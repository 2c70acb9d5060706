//! How long a response asks its caller to wait.

use std::time::{Duration, SystemTime};

use http::HeaderMap;
use http::header::{DATE, RETRY_AFTER};

use super::headers::text;

pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    let millis = |name| number(text(headers, name)?, 1e3);
    let retry_after = || {
        let value = text(headers, RETRY_AFTER)?;
        number(value, 1.0).or_else(|| Some(until(httpdate::parse_http_date(value).ok()?, headers)))
    };
    millis("retry-after-ms")
        .or_else(retry_after)
        .or_else(|| millis("x-amz-retry-after"))
}

/// A plain decimal number of units. One too large to hold is the longest wait, not no wait.
pub(super) fn number(text: &str, per_second: f64) -> Option<Duration> {
    let plain = text
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.');
    let count: f64 = plain.then(|| text.parse().ok())??;
    Some(Duration::try_from_secs_f64(count / per_second).unwrap_or(Duration::MAX))
}

/// The time until a date, by the server's own clock where it gives one.
pub(super) fn until(then: SystemTime, headers: &HeaderMap) -> Duration {
    let servers_now = text(headers, DATE).and_then(|now| httpdate::parse_http_date(now).ok());
    then.duration_since(servers_now.unwrap_or_else(SystemTime::now))
        .unwrap_or_default()
}
