//! Durations and sizes as people write them: `500ms`, `1.5 S`, `1m 30s`, `16 MiB`.

use std::time::Duration;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum QuantityError {
    NoUnit,
    UnknownUnit(String),
    Malformed,
}

/// Spellings of a unit, the one that we print first, and its size. Largest first.
type Units = &'static [(&'static [&'static str], u64)];

const NANOSECONDS: Units = &[
    (&["d", "day", "days"], 86_400_000_000_000),
    (&["h", "hr", "hrs", "hour", "hours"], 3_600_000_000_000),
    (&["m", "min", "mins", "minute", "minutes"], 60_000_000_000),
    (&["s", "sec", "secs", "second", "seconds"], 1_000_000_000),
    (
        &["ms", "msec", "millis", "millisecond", "milliseconds"],
        1_000_000,
    ),
    (&["us", "µs", "microsecond", "microseconds"], 1_000),
];

const BYTES: Units = &[
    (&["TiB", "Ti"], 1 << 40),
    (&["TB"], 1_000_000_000_000),
    (&["GiB", "Gi"], 1 << 30),
    (&["GB"], 1_000_000_000),
    (&["MiB", "Mi"], 1 << 20),
    (&["MB"], 1_000_000),
    (&["KiB", "Ki"], 1 << 10),
    (&["kB"], 1_000),
    (&["B", "byte", "bytes"], 1),
];

pub(crate) fn duration(text: &str) -> Result<Duration, QuantityError> {
    parse(text, NANOSECONDS).map(Duration::from_nanos)
}

pub(crate) fn size(text: &str) -> Result<u64, QuantityError> {
    parse(text, BYTES)
}

/// Sums each number times its unit. Too large a sum saturates, and so fails its range check.
fn parse(text: &str, units: Units) -> Result<u64, QuantityError> {
    let mut rest = text.trim();
    let mut sum = 0.0;
    loop {
        let (number, tail) = split_while(rest, |c| c.is_ascii_digit() || c == '.');
        let number: f64 = number.parse().map_err(|_| QuantityError::Malformed)?;
        let (unit, tail) = split_while(tail.trim_start(), char::is_alphabetic);
        rest = tail.trim_start();
        if unit.is_empty() {
            return Err(if rest.is_empty() {
                QuantityError::NoUnit
            } else {
                QuantityError::Malformed
            });
        }
        let (_, size) = units
            .iter()
            .find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))
            .ok_or_else(|| QuantityError::UnknownUnit(unit.to_owned()))?;
        sum += number * *size as f64;
        if rest.is_empty() {
            return Ok(sum.round() as u64);
        }
    }
}

fn split_while(text: &str, keep: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !keep(c)).unwrap_or(text.len()))
}

#[doc(hidden)]
pub fn format_duration(time: Duration) -> String {
    match time.as_nanos() {
        0 => "0s".to_owned(),
        nanos if time > Duration::from_secs(1) && time.subsec_nanos() != 0 => {
            format!("{}s", nanos as f64 / 1e9)
        }
        nanos => format(nanos, NANOSECONDS),
    }
}

pub(crate) fn format_size(bytes: u64) -> String {
    match bytes {
        0 => "0B".to_owned(),
        _ => format(bytes.into(), BYTES),
    }
}

/// In the largest unit that divides the amount.
fn format(amount: u128, units: Units) -> String {
    let exact = units
        .iter()
        .find(|(_, size)| amount.is_multiple_of(u128::from(*size)));
    let (names, size) = exact.unwrap_or(&units[units.len() - 1]);
    format!("{}{}", amount as f64 / *size as f64, names[0])
}
