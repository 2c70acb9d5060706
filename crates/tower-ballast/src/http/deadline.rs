//! Deadline headers, in and out.

use std::sync::OnceLock;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::headers::{CONNECT_TIMEOUT, ENVOY_TIMEOUT, GRPC_TIMEOUT, REQUEST_TIMEOUT, is_grpc};

static KNOWN: [&HeaderName; 4] = [
    &REQUEST_TIMEOUT,
    &CONNECT_TIMEOUT,
    &ENVOY_TIMEOUT,
    &GRPC_TIMEOUT,
];

/// gRPC allows eight digits.
const GRPC_MAX: u128 = 99_999_999;
/// Connect allows ten.
const MILLIS_MAX: u128 = 9_999_999_999;
const GRPC_UNITS: [(&str, Duration); 6] = [
    ("m", Duration::from_millis(1)),
    ("S", Duration::from_secs(1)),
    ("M", Duration::from_secs(60)),
    ("H", Duration::from_secs(3_600)),
    ("u", Duration::from_micros(1)),
    ("n", Duration::from_nanos(1)),
];

/// Most requests have none, and one pass costs less than hashing four names.
fn has_any(headers: &HeaderMap) -> bool {
    // Literals, which the compiler tells apart by their lengths.
    headers.keys().any(|name| {
        matches!(
            name.as_str(),
            "x-request-timeout-ms"
                | "connect-timeout-ms"
                | "x-envoy-expected-rq-timeout-ms"
                | "grpc-timeout"
        )
    })
}

/// The shortest time that any well-formed deadline header allows.
pub(super) fn read(headers: &HeaderMap) -> Option<Duration> {
    if !has_any(headers) {
        return None;
    }
    let values = |name| {
        headers
            .get_all(name)
            .iter()
            .filter_map(|value| value.to_str().ok())
    };
    let millis = |name| values(name).filter_map(digits).map(Duration::from_millis);
    // To Envoy, zero is no limit.
    let envoy = millis(&ENVOY_TIMEOUT).filter(|left| !left.is_zero());
    let grpc = values(&GRPC_TIMEOUT).filter_map(parse_grpc);
    millis(&REQUEST_TIMEOUT)
        .chain(millis(&CONNECT_TIMEOUT))
        .chain(envoy)
        .chain(grpc)
        .min()
}

/// Writes the time left under the `wanted` names, or as `grpc-timeout` on gRPC. A deadline header
/// that is already there is brought up to date too.
pub(super) fn write(headers: &mut HeaderMap, wanted: &[HeaderName], left: Duration) {
    if has_any(headers) {
        for name in KNOWN {
            if let Some(stale) = headers.get_mut(name) {
                *stale = format(name, left);
            }
        }
    }
    let grpc = std::slice::from_ref(&GRPC_TIMEOUT);
    for name in if is_grpc(headers) && !wanted.is_empty() {
        grpc
    } else {
        wanted
    } {
        // Fails only when the map is full, and then the request goes without.
        let _ = headers.try_insert(name, format(name, left));
    }
}

/// Rounds down, so that the deadline only shortens, but not to zero, which some take for no limit.
fn format(name: &HeaderName, left: Duration) -> HeaderValue {
    if name != GRPC_TIMEOUT {
        return in_millis(left);
    }
    let millis = left.as_millis().max(1);
    let mut counts = GRPC_UNITS[..4]
        .iter()
        .map(|(unit, size)| (millis / size.as_millis(), *unit));
    let (count, unit) = counts
        .find(|(count, _)| *count <= GRPC_MAX)
        .unwrap_or((GRPC_MAX, "H"));
    HeaderValue::try_from(format!("{count}{unit}")).expect("digits and a letter")
}

fn in_millis(left: Duration) -> HeaderValue {
    /// An attempt mostly has all of its limit, and that is whole seconds. Their text is made once.
    static SECONDS: [OnceLock<HeaderValue>; 601] = [const { OnceLock::new() }; _];
    let millis = left.as_millis().clamp(1, MILLIS_MAX) as u64;
    let text = usize::try_from(millis / 1_000).ok();
    match text.and_then(|seconds| SECONDS.get(seconds)) {
        Some(text) if millis.is_multiple_of(1_000) => {
            // Static text is cloned with no count of references.
            let make = || HeaderValue::from_static(millis.to_string().leak());
            text.get_or_init(make).clone()
        }
        _ => millis.into(),
    }
}

fn parse_grpc(text: &str) -> Option<Duration> {
    GRPC_UNITS.iter().find_map(|(unit, size)| {
        let count = text.strip_suffix(*unit).filter(|count| count.len() <= 8)?;
        size.checked_mul(digits(count)?.try_into().ok()?)
    })
}

fn digits(text: &str) -> Option<u64> {
    text.bytes()
        .all(|byte| byte.is_ascii_digit())
        .then(|| text.parse().ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_ms(headers: &[(&'static str, &'static str)]) -> Option<u128> {
        let pairs = headers.iter().map(|(name, value)| {
            (
                HeaderName::from_static(name),
                HeaderValue::from_static(value),
            )
        });
        read(&pairs.collect()).map(|left| left.as_millis())
    }

    #[test]
    fn the_smallest_well_formed_deadline_wins() {
        let all = [
            ("x-request-timeout-ms", "900"),
            ("grpc-timeout", "2S"),
            ("connect-timeout-ms", "junk"),
            ("x-envoy-expected-rq-timeout-ms", "700"),
        ];
        assert_eq!(read_ms(&all), Some(700));
        assert_eq!(read_ms(&[("grpc-timeout", "250000u"), all[0]]), Some(250));
        assert_eq!(read_ms(&[("connect-timeout-ms", "30"), all[0]]), Some(30));
    }

    #[test]
    fn each_known_header_is_found_alone() {
        for name in KNOWN {
            let alone =
                HeaderMap::from_iter([(name.clone(), format(name, Duration::from_secs(2)))]);
            assert_eq!(read(&alone), Some(Duration::from_secs(2)), "{name}");
        }
    }

    #[test]
    fn malformed_deadlines_are_ignored() {
        for junk in ["", "-5", "+5", "1.5", "5ms", "99999999999999999999999"] {
            assert_eq!(read_ms(&[("x-request-timeout-ms", junk)]), None, "{junk}");
        }
        for junk in ["", "5", "m", "5s", "123456789m", "-1S"] {
            assert_eq!(read_ms(&[("grpc-timeout", junk)]), None, "{junk}");
        }
        assert_eq!(read_ms(&[("x-envoy-expected-rq-timeout-ms", "0")]), None);
    }

    #[test]
    fn milliseconds_round_down_but_not_to_zero() {
        let written = |micros| format(&REQUEST_TIMEOUT, Duration::from_micros(micros));
        assert_eq!(written(0), "1");
        assert_eq!(written(5_000_999), "5000");
        assert_eq!(written(5_001_000), "5001");
        assert_eq!(written(601_000_000), "601000");
        assert_eq!(written(u64::MAX), "9999999999");
    }

    #[test]
    fn grpc_timeout_has_at_most_eight_digits() {
        let written = |left| format(&GRPC_TIMEOUT, left);
        assert_eq!(written(Duration::from_millis(99_999_999)), "99999999m");
        assert_eq!(written(Duration::from_millis(100_000_999)), "100000S");
        assert_eq!(written(Duration::MAX), "99999999H");
        assert_eq!(written(Duration::from_nanos(1)), "1m");
    }
}
