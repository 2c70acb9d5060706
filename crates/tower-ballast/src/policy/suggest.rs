//! Guesses at what was meant, and the reasons for what we refuse on purpose.

use super::document::Raw;
use super::key::Key;

const FIXED_SLEEP: &str = "sleeps that are fixed, or only partly random, make clients that failed \
    together retry together; each sleep is drawn between zero and a limit that doubles from \
    `base_delay` to `max_delay`";
const UNLIMITED: &str = "unlimited attempts would keep a failing backend under load for ever; \
    `max_attempts` counts the first try, so 1 means no retries";

/// Names from other libraries, and ours for the same thing.
const SYNONYMS: &[(&str, &str)] = &[
    ("retries", "max_attempts"),
    ("max_retries", "max_attempts"),
    ("attempts", "max_attempts"),
    ("initial_delay", "base_delay"),
    ("min_delay", "base_delay"),
    ("retryable_errors", "only_retry"),
    ("circuit_breaker", "breaker"),
    ("reset_timeout", "recovery_timeout"),
    ("deadline", "total"),
];

#[doc(hidden)]
pub fn did_you_mean<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    closest(given, known).map(|name| format!("did you mean `{name}`?"))
}

fn closest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let plain = |name: &str| -> String {
        let name = name.to_lowercase().replace('-', "_");
        name.chars().take(100).collect()
    };
    let given = plain(given);
    let likeness = |name: &str| {
        if SYNONYMS.contains(&(&given, name)) {
            return 1.0;
        }
        strsim::normalized_damerau_levenshtein(&given, &plain(name))
    };
    known
        .into_iter()
        .map(|name| (likeness(name), name))
        .filter(|(likeness, _)| *likeness >= 0.6)
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| name)
}

/// Advice on `name`, which is none of the keys `known` in the section `parent`. `all` is every key
/// of every section, by path.
pub(crate) fn for_unknown_key(
    parent: &str,
    name: &str,
    known: &[&str],
    all: &[(String, &Key)],
) -> Option<String> {
    let sleeps = [
        "delay",
        "sleep",
        "fixed_delay",
        "interval",
        "wait",
        "wait_duration",
        "backoff",
    ];
    if parent == "retry" && sleeps.contains(&name) {
        return Some(FIXED_SLEEP.to_owned());
    }
    let home = |(path, key): &(String, &Key)| match (path.rsplit_once('.'), key.kind.keys()) {
        (Some((section, _)), _) => format!("under [{section}]"),
        (None, Some(_)) => format!("in a section of its own, [{path}]"),
        (None, None) => "at the top of the file, before any [section]".to_owned(),
    };
    let belongs = |name: &str| {
        let namesakes = all.iter().filter(|(_, key)| key.name == name);
        let homes: Vec<_> = namesakes.map(home).collect();
        (!homes.is_empty()).then(|| format!("`{name}` belongs {}", homes.join(" or ")))
    };
    belongs(name)
        .or_else(|| did_you_mean(name, known.iter().copied()))
        .or_else(|| belongs(closest(name, all.iter().map(|(_, key)| key.name))?))
}

/// Why `raw` is refused for the key at `path`, where the range alone would not say.
pub(crate) fn reason(path: &str, raw: &Raw) -> Option<&'static str> {
    let (Raw::Text(text) | Raw::Bare(text)) = raw else {
        return (path == "retry.max_attempts" && matches!(raw, Raw::Null)).then_some(UNLIMITED);
    };
    let text = text.trim().to_ascii_lowercase();
    let endless = ["unlimited", "infinite", "forever", "none", "off", "false"]
        .contains(&text.as_str())
        || text.parse::<f64>().is_ok_and(|n| n <= 0.0 || n > 1_000.0);
    match path {
        "retry.jitter" => Some(FIXED_SLEEP),
        "retry.max_attempts" if endless => Some(UNLIMITED),
        _ => None,
    }
}
