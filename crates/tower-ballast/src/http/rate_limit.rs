//! The headers in which a server says what is left of its caller's quota.

use std::time::{Duration, SystemTime};

use http::HeaderMap;

use super::headers::text;
use super::hint::{number, until};
use crate::quota::{Reading, Unit};

/// A quota that refills steadily has room long before it is full. This is ample for a usual call.
const AMPLE_REFILL: Duration = Duration::from_secs(10);

/// Every quota that the headers describe. A unit may come more than once.
pub(super) fn readings(headers: &HeaderMap) -> Vec<Reading> {
    // Every reply comes this way, and most have no such header.
    let is_about_rate = |name: &str| {
        name.starts_with("x-rate")
            || name.starts_with("ratelimit")
            || name.starts_with("anthropic-rate")
    };
    if !headers.keys().any(|name| is_about_rate(name.as_str())) {
        return Vec::new();
    }
    let windows = listed(headers).chain(separate(headers));
    windows.chain(of_model_apis(headers)).collect()
}

/// The time until every quota with nothing remaining has room. Servers send these fields with every
/// reply, so they do not show that this request was turned away.
pub(super) fn wait_for_room(headers: &HeaderMap) -> Option<Duration> {
    let spent = readings(headers)
        .into_iter()
        .filter(|it| it.remaining == 0.0);
    let wait = |reading: Reading| {
        let for_one = reading
            .per_second
            .and_then(|rate| Duration::try_from_secs_f64(rate.recip()).ok());
        reading
            .reset
            .min(for_one.map_or(Duration::MAX, |it| it.max(AMPLE_REFILL)))
    };
    spent.map(wait).max()
}

/// The IETF's `RateLimit`: `limit=9, remaining=5, reset=3` in draft 07, and later `"name";r=5;t=3`.
fn listed(headers: &HeaderMap) -> impl Iterator<Item = Reading> {
    let values = |name| {
        let values = headers.get_all(name).iter();
        values.filter_map(|value| value.to_str().ok())
    };
    let draft_07 = values("ratelimit").filter_map(move |field| {
        let member = |name| parameter(field, ',', name);
        window(
            headers,
            member("remaining")?,
            member("reset")?,
            member("limit"),
        )
    });
    let items = move |name| values(name).flat_map(|field| field.split(','));
    let name_of = |item: &str| item.split(';').next().map(|name| name.trim().to_owned());
    let later = items("ratelimit").filter_map(move |item| {
        let policy = items("ratelimit-policy").find(|policy| name_of(policy) == name_of(item));
        let of_policy = |name| parameter(policy?, ';', name);
        let (remaining, reset) = (parameter(item, ';', "r")?, parameter(item, ';', "t")?);
        // A quota may also be of bytes or of calls in flight. Only its being spent then says anything.
        let counts_requests =
            of_policy("qu").is_none_or(|unit| unit.trim_matches('"') == "requests");
        window(headers, remaining, reset, of_policy("q"))
            .filter(|reading| counts_requests || reading.remaining == 0.0)
    });
    draft_07.chain(later)
}

fn parameter<'a>(list: &'a str, separator: char, name: &str) -> Option<&'a str> {
    let mut parts = list.split(separator).map(str::trim);
    parts.find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
}

/// One header for each number, as GitHub and the earlier drafts have it.
fn separate(headers: &HeaderMap) -> impl Iterator<Item = Reading> {
    let families = ["ratelimit", "x-ratelimit", "x-rate-limit"].into_iter();
    families.filter_map(|family| {
        let field = |name| text(headers, format!("{family}-{name}"));
        window(
            headers,
            field("remaining")?,
            field("reset")?,
            field("limit"),
        )
    })
}

fn window(
    headers: &HeaderMap,
    remaining: &str,
    reset: &str,
    limit: Option<&str>,
) -> Option<Reading> {
    Some(Reading {
        unit: Unit::Requests,
        remaining: count(remaining)?,
        // The earlier drafts list the policies after the limit.
        limit: limit.and_then(|limit| count(limit.split([',', ';']).next()?)),
        reset: time_until(reset, headers)?,
        per_second: None,
    })
}

/// OpenAI's `x-ratelimit-remaining-tokens` and Anthropic's `anthropic-ratelimit-tokens-remaining`.
fn of_model_apis(headers: &HeaderMap) -> impl Iterator<Item = Reading> {
    let quotas = [
        ("requests", Unit::Requests),
        ("tokens", Unit::Tokens),
        ("project-tokens", Unit::Tokens),
        ("input-tokens", Unit::InputTokens),
        ("output-tokens", Unit::OutputTokens),
    ];
    quotas.into_iter().filter_map(|(quota, unit)| {
        let field = |name| {
            text(headers, format!("x-ratelimit-{name}-{quota}"))
                .or_else(|| text(headers, format!("anthropic-ratelimit-{quota}-{name}")))
        };
        let remaining = count(field("remaining")?)?;
        let reset = time_until(field("reset")?, headers)?;
        let limit = field("limit").and_then(count).filter(|limit| *limit > 0.0);
        // These limits are for a minute, unless filling up takes longer: some are for a day.
        let per_second = limit.map(|limit| match reset.as_secs_f64() {
            seconds if seconds > 62.0 && limit > remaining => (limit - remaining) / seconds,
            _ => limit / 60.0,
        });
        Some(Reading {
            unit,
            remaining,
            limit,
            reset,
            per_second,
        })
    })
}

fn count(text: &str) -> Option<f64> {
    let count: f64 = text.trim().parse().ok()?;
    (0.0..1e18).contains(&count).then_some(count)
}

/// A reset: seconds, a Unix time in seconds or milliseconds, a duration such as `6m0s`, or a timestamp.
fn time_until(reset: &str, headers: &HeaderMap) -> Option<Duration> {
    let Some(plain) = number(reset, 1.0) else {
        let timestamp = || Some(until(humantime::parse_rfc3339(reset).ok()?, headers));
        return humantime::parse_duration(reset).ok().or_else(timestamp);
    };
    let since_epoch = match plain.as_secs() {
        ..1_000_000_000 => return Some(plain),
        1_000_000_000..1_000_000_000_000 => plain,
        _ => plain / 1_000,
    };
    Some(until(
        SystemTime::UNIX_EPOCH.checked_add(since_epoch)?,
        headers,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each reading as its unit, what remains, the limit, the reset in milliseconds, and the refill.
    fn read(lines: &str) -> Vec<String> {
        let field = |line: &str| {
            let (name, value) = line.trim().split_once(": ").unwrap();
            (name.parse().unwrap(), value.parse().unwrap())
        };
        let shown = |it: Reading| {
            let (limit, rate) = (it.limit.unwrap_or(0.0), it.per_second.unwrap_or(0.0));
            let reset = it.reset.as_millis();
            format!("{:?} {}/{limit} {reset} {rate}", it.unit, it.remaining)
        };
        let headers = lines.lines().map(field).collect();
        readings(&headers).into_iter().map(shown).collect()
    }

    #[test]
    fn each_providers_headers_are_read() {
        const DATE: &str = "date: Tue, 14 Nov 2023 22:13:20 GMT";
        let openai = "x-ratelimit-limit-requests: 14400
            x-ratelimit-remaining-requests: 14310
            x-ratelimit-reset-requests: 6m0s
            x-ratelimit-limit-tokens: 6000
            x-ratelimit-remaining-tokens: 5000
            x-ratelimit-reset-tokens: 7.66s";
        assert_eq!(
            read(openai),
            [
                "Requests 14310/14400 360000 0.25",
                "Tokens 5000/6000 7660 100"
            ]
        );
        let anthropic = format!(
            "{DATE}
            anthropic-ratelimit-input-tokens-limit: 60000
            anthropic-ratelimit-input-tokens-remaining: 50000
            anthropic-ratelimit-input-tokens-reset: 2023-11-14T22:13:30Z"
        );
        assert_eq!(read(&anthropic), ["InputTokens 50000/60000 10000 1000"]);
        let github = format!(
            "{DATE}
            x-ratelimit-limit: 5000
            x-ratelimit-remaining: 7
            x-ratelimit-reset: 1700000100"
        );
        assert_eq!(read(&github), ["Requests 7/5000 100000 0"]);
        assert_eq!(
            read("ratelimit: limit=9, remaining=0, reset=5"),
            ["Requests 0/9 5000 0"]
        );
        let later_draft = r#"ratelimit: "day";r=8;t=70, "size";r=900;t=2
            ratelimit-policy: "size";q=999;qu="content-bytes", "day";q=50;w=86400"#;
        assert_eq!(read(later_draft), ["Requests 8/50 70000 0"]);
    }

    #[test]
    fn numbers_that_make_no_sense_are_ignored() {
        for (remaining, reset) in [
            ("-1", "1s"),
            ("NaN", "1s"),
            ("inf", "1s"),
            ("5", "soon"),
            ("5", "-1s"),
        ] {
            let lines = format!(
                "x-ratelimit-remaining-tokens: {remaining}\nx-ratelimit-reset-tokens: {reset}"
            );
            assert_eq!(read(&lines), [""; 0], "{lines}");
        }
    }
}
