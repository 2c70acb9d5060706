//! The flat JSON retry template, whose keys are other names for ours.

use super::document::Raw;

const KEYS: &[(&str, &str)] = &[
    ("max_attempts", "retry.max_attempts"),
    ("base_delay_sec", "retry.base_delay"),
    ("max_delay_sec", "retry.max_delay"),
    ("jitter", "retry.jitter"),
    ("timeout_sec", "timeout.attempt"),
    ("retryable_errors", "retry.only_retry"),
];

pub(crate) fn names() -> impl Iterator<Item = &'static str> {
    KEYS.iter().map(|(name, _)| *name)
}

/// Our path and value for a key of the template.
pub(crate) fn translate(name: &str, raw: &Raw) -> Option<(&'static str, Raw)> {
    let (_, path) = KEYS.iter().find(|(known, _)| *known == name)?;
    if name.ends_with("_sec") {
        return Some((path, in_seconds(raw)));
    }
    Some((path, raw.clone()))
}

/// Gives a bare number the unit that its name implies.
pub(crate) fn in_seconds(raw: &Raw) -> Raw {
    match raw {
        Raw::Bare(text) | Raw::Text(text) => match text.trim().parse::<f64>() {
            Ok(seconds) => Raw::Text(format!("{seconds}s")),
            Err(_) => raw.clone(),
        },
        _ => raw.clone(),
    }
}
