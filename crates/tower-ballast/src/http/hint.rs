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

/// The time until a rate limit with nothing remaining is lifted. Servers send these fields with
/// every reply, so they do not show that this request was turned away.
pub(super) fn quota_reset(headers: &HeaderMap) -> Option<Duration> {
    let fields = headers.get_all("ratelimit").iter();
    let limits = fields.flat_map(|field| field.to_str().unwrap_or_default().split(','));
    let listed = limits.filter_map(|limit| {
        let parameter = |name| limit.split(';').find_map(|p| p.trim().strip_prefix(name));
        Some((parameter("r=")?, parameter("t=")?))
    });
    let separate = ["ratelimit", "x-ratelimit", "x-rate-limit"]
        .into_iter()
        .filter_map(|family| {
            let field = |name| text(headers, format!("{family}-{name}"));
            Some((field("remaining")?, field("reset")?))
        });
    let spent = listed
        .chain(separate)
        .filter(|(remaining, _)| *remaining == "0");
    let waits = spent.filter_map(|(_, reset)| {
        let reset = number(reset, 1.0)?;
        // Some servers give a Unix time, in seconds or in milliseconds.
        let since_epoch = match reset.as_secs() {
            ..1_000_000_000 => return Some(reset),
            1_000_000_000..1_000_000_000_000 => reset,
            _ => reset / 1_000,
        };
        Some(until(
            SystemTime::UNIX_EPOCH.checked_add(since_epoch)?,
            headers,
        ))
    });
    waits.max()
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
fn until(then: SystemTime, headers: &HeaderMap) -> Duration {
    let servers_now = text(headers, DATE).and_then(|now| httpdate::parse_http_date(now).ok());
    then.duration_since(servers_now.unwrap_or_else(SystemTime::now))
        .unwrap_or_default()
}
