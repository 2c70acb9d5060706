//! Checks what was written for a key, and makes a value of it.

use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use super::document::Raw;
use super::fallback::{Fallback, Fallbacks, HeaderSource, MAX_FALLBACKS, Query};
use super::key::{Key, Kind, MAX_LIST_ITEMS, MAX_SIZE, days};
use super::problem::{PolicyError, Problem, Problems};
use super::quantity::{self, QuantityError};
use super::restriction::Restriction;
use super::source::Source;
use super::suggest::{self, did_you_mean};
use super::values::{FromValue, Value, Values};
use crate::credential::{self, Secrecy};
use crate::protocol::Endpoint;
use crate::quota::TokenQuota;

const MAX_TEXT_BYTES: usize = 4_096;

/// Headers that frame or route a request. A deadline written into one would break it.
const RESERVED_HEADERS: &[&str] = &["host", "content-length", "transfer-encoding", "connection"];

/// Why a value was refused.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) message: String,
    pub(crate) suggestion: Option<String>,
}

fn refuse(raw: &Raw, why: &str) -> Refusal {
    Refusal {
        message: format!("{raw} {why}"),
        suggestion: None,
    }
}

/// For a value that may hold a secret, and so is not repeated.
fn plainly(message: String) -> Refusal {
    Refusal {
        message,
        suggestion: None,
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        Problem::error(refusal.message).suggesting(refusal.suggestion)
    }
}

impl Refusal {
    fn suggest(self, suggestion: impl Into<Option<String>>) -> Self {
        Refusal {
            suggestion: suggestion.into(),
            ..self
        }
    }
}

/// Reads a duration as a policy file does, such as `500ms`, `1.5 s` or `1m30s`, up to ten years.
#[doc(hidden)]
pub fn parse_duration(text: &str) -> Result<Duration, PolicyError> {
    let kind = Kind::Duration(Duration::ZERO, days(3_650));
    match kind.parse(&Raw::text(text)) {
        Ok(value) => Ok(Duration::from_value(&value).unwrap_or_default()),
        Err(refusal) => Err(Problem::from(refusal).allowing(kind.allowed()).into()),
    }
}

/// Reads a size as a policy file does, such as `512KiB` or `1.5 GB`, with no upper limit.
#[doc(hidden)]
pub fn parse_size(text: &str) -> Result<u64, PolicyError> {
    size(&Raw::text(text), 0..=u64::MAX).map_err(|refusal| Problem::from(refusal).into())
}

pub(super) fn size(raw: &Raw, range: RangeInclusive<u64>) -> Result<u64, Refusal> {
    let (Raw::Text(text) | Raw::Bare(text)) = raw else {
        return Err(refuse(raw, "is not a size"));
    };
    match quantity::size(text) {
        Ok(bytes) if range.contains(&bytes) => Ok(bytes),
        Ok(_) => Err(refuse(raw, "is out of range")),
        Err(error) => Err(bad_quantity(raw, text.trim(), error, "size", ["B", "MiB"])),
    }
}

impl Key {
    /// Checks `raw`, and sets it at `path`, which the user wrote as `written`.
    pub(super) fn assign(
        &self,
        values: &mut Values,
        path: &str,
        written: &str,
        raw: &Raw,
        source: Source,
        problems: &mut Problems,
    ) {
        let mut report = |problem: Problem| problems.push(problem.at(&source).for_key(written));
        // JSON allows what TOML's own parser refuses.
        match values.entry(path).map(|entry| &entry.source) {
            Some(Source::File { line, .. }) => {
                report(Problem::error(format!("is already set on line {line}")));
            }
            Some(Source::Program(_)) => report(Problem::error("is given twice")),
            _ => {}
        }
        let value = match (self.kind.parse(raw), &source) {
            _ if matches!(raw, Raw::Broken) => Value::Invalid,
            _ if says_off(raw) && self.optional && self.kind.keys().is_none() => Value::Off,
            (Ok(files), Source::File { path, .. })
                if matches!(self.kind, Kind::File | Kind::List(Kind::File)) =>
            {
                in_folder(path.parent().unwrap_or(path), files)
            }
            (Ok(value), _) => value,
            (Err(refusal), _) => {
                let reason = suggest::reason(path, raw).map(str::to_owned);
                let problem = Problem::error(refusal.message).allowing(self.allowed());
                report(problem.suggesting(refusal.suggestion.or(reason)));
                Value::Invalid
            }
        };
        values.set(path, value, source);
    }
}

/// A file, or each of a list of files, as seen from `folder`.
fn in_folder(folder: &Path, files: Value) -> Value {
    match files {
        Value::Text(file) => Value::Text(folder.join(file).to_string_lossy().into_owned()),
        Value::List(files) => {
            let files = files.into_iter().map(|file| in_folder(folder, file));
            Value::List(files.collect())
        }
        other => other,
    }
}

fn says_off(raw: &Raw) -> bool {
    let (Raw::Text(text) | Raw::Bare(text)) = raw else {
        return matches!(raw, Raw::Null);
    };
    matches!(text.trim().to_ascii_lowercase().as_str(), "off" | "false")
}

impl Kind {
    /// Every kind can be given as text, which is all that an environment variable has.
    pub(crate) fn parse(&self, raw: &Raw) -> Result<Value, Refusal> {
        let text = match (self, raw) {
            (Kind::List(item), _) => return list(item, raw),
            (Kind::Fallbacks, _) => return fallbacks(raw),
            (_, Raw::Text(text) | Raw::Bare(text)) => text.trim(),
            _ => return Err(refuse(raw, "is not allowed here")),
        };
        if text.len() > MAX_TEXT_BYTES {
            let why = format!("is longer than {MAX_TEXT_BYTES} bytes");
            return Err(match self {
                Kind::Url => plainly(format!("a URL {why}")),
                _ => refuse(raw, &why),
            });
        }
        let lower = text.to_ascii_lowercase();
        let within = |fits: bool, value| {
            fits.then_some(value)
                .ok_or_else(|| refuse(raw, "is out of range"))
        };
        match self {
            Kind::Flag => match lower.as_str() {
                "true" | "yes" | "on" | "1" => Ok(Value::Flag(true)),
                "false" | "no" | "off" | "0" => Ok(Value::Flag(false)),
                _ => Err(refuse(raw, "is neither true nor false")),
            },
            Kind::Count(min, max) => match text.parse::<f64>() {
                Ok(n) if n.fract() == 0.0 => within(
                    (*min as f64..=*max as f64).contains(&n),
                    Value::Count(n as u64),
                ),
                _ => Err(refuse(raw, "is not a whole number")),
            },
            Kind::Number(min, max) => {
                let (digits, scale) = text
                    .strip_suffix('%')
                    .map_or((text, 1.0), |n| (n.trim(), 100.0));
                let n = digits
                    .parse::<f64>()
                    .map_err(|_| refuse(raw, "is not a number"))?
                    / scale;
                within((*min..=*max).contains(&n), Value::Number(n))
            }
            Kind::Duration(min, max) => {
                let time = quantity::duration(text)
                    .map_err(|error| bad_quantity(raw, text, error, "duration", ["s", "ms"]))?;
                within((*min..=*max).contains(&time), Value::Duration(time))
            }
            Kind::DurationOr(word) if lower == *word => Ok(Value::Text(lower)),
            Kind::DurationOr(_) => Kind::Duration(Duration::ZERO, days(1)).parse(raw),
            Kind::Rate => {
                let (count, period) = per_period(text).ok_or_else(|| refuse(raw, "is not a rate"))?;
                let rate = count / period.as_secs_f64();
                within((1.0 / 86_400.0..=1e6).contains(&rate), Value::Number(rate))
            }
            Kind::Quota => {
                let (tokens, period) = per_period(text).ok_or_else(|| refuse(raw, "is not a quota"))?;
                let periods = Duration::from_millis(1)..=days(31);
                let is_within = (1.0..=1e12).contains(&tokens) && periods.contains(&period);
                within(is_within, Value::Quota(TokenQuota { tokens, period }))
            }
            Kind::Url => match text.parse::<Endpoint>() {
                Ok(endpoint) => Ok(Value::Text(endpoint.url().to_owned())),
                Err(why) => Err(plainly(why.to_string())),
            },
            Kind::Size => size(raw, 0..=MAX_SIZE).map(Value::Size),
            Kind::Word(words) => {
                let word = lower.replace('_', "-");
                match words.iter().find(|known| known.replace('_', "-") == word) {
                    Some(known) => Ok(Value::Text((*known).to_owned())),
                    None => Err(refuse(raw, "is not a known value")
                        .suggest(did_you_mean(text, words.iter().copied()))),
                }
            }
            Kind::Code => code(raw, text),
            Kind::HeaderName if RESERVED_HEADERS.contains(&lower.as_str()) => {
                Err(refuse(raw, "is a header that HTTP itself needs"))
            }
            Kind::HeaderName | Kind::AnyHeaderName if is_token(text) => Ok(Value::Text(lower)),
            Kind::HeaderName | Kind::AnyHeaderName => Err(refuse(raw, "is not a valid header name")),
            Kind::Method if is_token(text) && !text.contains(['*', '|']) => {
                Ok(Value::Text(text.to_ascii_uppercase()))
            }
            Kind::Method => Err(refuse(raw, "is not a method")
                .suggest("list several methods, or leave `method` out to match any".to_owned())),
            Kind::PathGlob => path_glob(raw, text),
            Kind::Scope => match lower.split_once(':').map(|(a, b)| (a.trim(), b.trim())) {
                Some(("header", name)) if credential::header(name, b"") == Secrecy::Credential => Err(refuse(raw, "is a credential")
                    .suggest("it would be stored, and a retry with a new token would run twice; name a header that holds the account, or use \"code\"".to_owned())),
                Some(("header", name)) if is_token(name) => {
                    Ok(Value::Text(format!("header:{name}")))
                }
                None if lower == "none" || lower == "code" => Ok(Value::Text(lower)),
                _ => Err(refuse(raw, "is not a scope")),
            },
            Kind::Name | Kind::File if !text.is_empty() => Ok(Value::Text(text.to_owned())),
            Kind::Name => Err(refuse(raw, "is not a name")),
            Kind::Restriction if Restriction::parse(text).is_some() => Ok(Value::Text(text.to_owned())),
            Kind::Restriction => Err(refuse(raw, "is not a dataset and one destination")
                .suggest("give each destination its own item, with no scheme, path or wildcard".to_owned())),
            Kind::File => Err(refuse(raw, "names no file")),
            Kind::List(_) | Kind::Section(_) | Kind::OptionalSection(_) | Kind::Breakers | Kind::Fallbacks => {
                Err(refuse(raw, "stands where a table of keys belongs"))
            }
        }
    }
}

fn list(item: &Kind, raw: &Raw) -> Result<Value, Refusal> {
    let split;
    let items = match raw {
        Raw::List(items) => items.as_slice(),
        // A comma is an ordinary character in a path.
        Raw::Text(text) if matches!(item, Kind::File) && matches!(text.trim(), "" | "[]") => &[],
        Raw::Text(text) if !matches!(item, Kind::PathGlob | Kind::File) => {
            let items = text.trim().trim_start_matches('[').trim_end_matches(']');
            let unquoted = items.split(',').map(|s| s.trim().trim_matches(['"', '\'']));
            split = Vec::from_iter(unquoted.filter(|item| !item.is_empty()).map(Raw::text));
            &split
        }
        single => std::slice::from_ref(single),
    };
    if items.len() > MAX_LIST_ITEMS {
        let why = format!("has more than {MAX_LIST_ITEMS} items");
        return Err(refuse(raw, &why));
    }
    let (mut values, mut refusal) = (Vec::new(), None::<Refusal>);
    for raw in items {
        match (item.parse(raw), &mut refusal) {
            (Ok(value), _) if values.contains(&value) => {}
            (Ok(value), _) => values.push(value),
            (Err(next), Some(first)) => first.message += &format!("; {}", next.message),
            (Err(first), None) => refusal = Some(first),
        }
    }
    refusal.map_or(Ok(Value::List(values)), Err)
}

fn fallbacks(raw: &Raw) -> Result<Value, Refusal> {
    let groups = match raw {
        Raw::List(groups) if groups.len() > MAX_FALLBACKS => {
            return Err(refuse(
                raw,
                &format!("has more than {MAX_FALLBACKS} groups"),
            ));
        }
        Raw::List(groups) => groups.as_slice(),
        single => std::slice::from_ref(single),
    };
    let mut enabled = Vec::new();
    for (number, group) in (1..).zip(groups) {
        let in_group = |refusal: Refusal| Refusal {
            message: format!("group {number}: {}", refusal.message),
            ..refusal
        };
        enabled.extend(fallback(group).map_err(in_group)?);
    }
    Ok(Value::Fallbacks(Fallbacks(enabled)))
}

fn fallback(raw: &Raw) -> Result<Option<Fallback>, Refusal> {
    const KEYS: [&str; 7] = [
        "urls",
        "model",
        "headers",
        "keep",
        "remove",
        "forward_credentials",
        "enabled",
    ];
    let Raw::Table(members) = raw else {
        return Err(plainly("is not a table".to_owned()));
    };
    let (mut group, mut is_enabled) = (Fallback::default(), true);
    let flag = |raw| {
        Kind::Flag
            .parse(raw)
            .map(|value| value == Value::Flag(true))
    };
    for member in members {
        match (member.name.as_str(), &member.raw) {
            ("urls", urls) => {
                let (urls, query) = split_query(urls)?;
                group.urls = Vec::from_value(&list(&Kind::Url, &urls)?).unwrap_or_default();
                group.query = query.map(Query);
            }
            ("model", name) => group.model = String::from_value(&Kind::Name.parse(name)?),
            ("keep", names) => {
                group.keep = Vec::from_value(&list(&Kind::Name, names)?).unwrap_or_default()
            }
            ("remove", names) => group.remove = Vec::from_value(&list(&Kind::Name, names)?),
            ("forward_credentials", raw) => group.forward_credentials = flag(raw)?,
            ("enabled", raw) => is_enabled = flag(raw)?,
            ("headers", Raw::Table(headers)) => {
                for header in headers {
                    Kind::HeaderName.parse(&Raw::text(&header.name))?;
                    let why = "must be a line of text, or { env = \"VARIABLE\" }";
                    let source = HeaderSource::read(&header.raw)
                        .ok_or_else(|| plainly(format!("the header `{}` {why}", header.name)))?;
                    group
                        .headers
                        .push((header.name.trim().to_ascii_lowercase(), source));
                }
            }
            ("headers", _) => return Err(plainly("`headers` is not a table".to_owned())),
            (name, _) => {
                return Err(
                    refuse(&Raw::text(name), "is an unknown key").suggest(did_you_mean(name, KEYS))
                );
            }
        }
    }
    let is_kept = |name: &&String| group.keep.iter().any(|it| it.eq_ignore_ascii_case(name));
    if let Some(name) = group.remove.iter().flatten().find(is_kept) {
        return Err(refuse(&Raw::text(name), "is in both `keep` and `remove`"));
    }
    match group.urls.is_empty() && is_enabled {
        true => Err(plainly("needs `urls`".to_owned())),
        false => Ok(is_enabled.then_some(group)),
    }
}

/// `NUMBER/UNIT`, `NUMBER/DURATION`, or a number a second.
fn per_period(text: &str) -> Option<(f64, Duration)> {
    let (count, unit) = text.split_once('/').unwrap_or((text, "s"));
    let period =
        quantity::duration(unit).or_else(|_| quantity::duration(&format!("1{}", unit.trim())));
    count.trim().parse().ok().zip(period.ok())
}

/// Takes the query off each of a group's URLs. They must all have the same.
fn split_query(urls: &Raw) -> Result<(Raw, Option<String>), Refusal> {
    let urls = match urls {
        Raw::List(urls) => urls.as_slice(),
        Raw::Text(url) if url.contains('?') => std::slice::from_ref(urls),
        _ => return Ok((urls.clone(), None)),
    };
    let split = |url: &Raw| match url {
        Raw::Text(text) if let Some((base, query)) = text.trim().split_once('?') => {
            (Raw::text(base), Some(query.to_owned()))
        }
        _ => (url.clone(), None),
    };
    let (bases, mut queries): (Vec<_>, Vec<_>) = urls.iter().map(split).unzip();
    queries.dedup();
    // A query may hold a key, so it is not quoted back.
    let is_escaped = |c: char| c.is_ascii_alphanumeric() || "-._~%!$&'()*+,;=:/@".contains(c);
    match &queries[..] {
        [_, _, ..] => Err(plainly("its URLs must all have the same query".to_owned())),
        [Some(query)] if query.is_empty() || !query.chars().all(is_escaped) => Err(plainly(
            "its query is empty, or has a character that must be escaped".to_owned(),
        )),
        _ => Ok((Raw::List(bases), queries.pop().flatten())),
    }
}

fn bad_quantity(
    raw: &Raw,
    text: &str,
    error: QuantityError,
    noun: &str,
    [a, b]: [&str; 2],
) -> Refusal {
    match error {
        QuantityError::NoUnit if text.parse::<f64>().is_ok() => {
            refuse(raw, "needs a unit").suggest(format!("write \"{text}{a}\" or \"{text}{b}\""))
        }
        QuantityError::NoUnit => refuse(raw, "needs a unit after each number"),
        QuantityError::UnknownUnit(unit) => refuse(raw, &format!("has the unknown unit `{unit}`")),
        QuantityError::Malformed => refuse(raw, &format!("is not a {noun}")),
    }
}

fn code(raw: &Raw, text: &str) -> Result<Value, Refusal> {
    let lower = text.to_ascii_lowercase();
    let status = lower
        .trim_start_matches("http")
        .trim_start_matches(['_', '-', ' ']);
    let is_status = status.len() == 3
        && status.starts_with(['1', '2', '3', '4', '5'])
        && status.chars().all(|c| c.is_ascii_digit() || c == 'x');
    let spelled = || format!("HTTP_{}", status.replace("xx", "x").replace('x', "*"));
    if is_status && !text.eq_ignore_ascii_case(&spelled()) {
        return Err(
            refuse(raw, "is not a failure code").suggest(format!("write \"{}\"", spelled()))
        );
    }
    if !is_made_of(text, "_.-:/*") {
        return Err(refuse(raw, "is not a failure code"));
    }
    Ok(Value::Text(text.to_owned()))
}

fn path_glob(raw: &Raw, text: &str) -> Result<Value, Refusal> {
    let (why, fix) = if !text.starts_with('/') && !text.starts_with("**") {
        ("can match no path", "begin it with `/`")
    } else if text.contains(['{', '}']) || text.contains("/:") {
        (
            "has a named segment",
            "write `*` for one segment, and a list for alternatives",
        )
    } else if text.contains(['?', '#']) {
        ("has a query or fragment", "only the path is matched")
    } else if !text.chars().all(|c| c.is_ascii_graphic()) {
        (
            "has a character that is escaped in a URL",
            "write it as it is sent, such as `%20`",
        )
    } else {
        return Ok(Value::Text(text.to_owned()));
    };
    Err(refuse(raw, why).suggest(fix.to_owned()))
}

/// RFC 9110's `token`.
fn is_token(text: &str) -> bool {
    is_made_of(text, "!#$%&'*+-.^_`|~")
}

/// Whether `text` is one or more ASCII letters, digits and `marks`.
pub(super) fn is_made_of(text: &str, marks: &str) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
    !text.is_empty() && text.chars().all(allowed)
}
