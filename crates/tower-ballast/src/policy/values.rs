//! Checked values by dotted path, each with its source, and the way from them to typed fields.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde_json::json;

use super::fallback::{Fallback, Fallbacks};
use super::quantity;
use super::source::Source;
use crate::protocol::Endpoint;
use crate::quota::TokenQuota;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Value {
    Flag(bool),
    Count(u64),
    Number(f64),
    Duration(Duration),
    Size(u64),
    Quota(TokenQuota),
    Text(String),
    List(Vec<Value>),
    Fallbacks(Fallbacks),
    /// The section at this path was named.
    Section,
    /// An optional key was turned off.
    Off,
    /// Already reported. It hides the value below it, so that no second error follows from it.
    Invalid,
}

impl Value {
    pub(crate) fn as_text(&self) -> Option<&str> {
        match self {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Durations are in milliseconds, and sizes in bytes.
    pub(crate) fn to_json(&self) -> serde_json::Value {
        match self {
            Value::Flag(flag) => json!(flag),
            Value::Count(count) | Value::Size(count) => json!(count),
            Value::Number(number) if number.fract() == 0.0 => json!(*number as i64),
            Value::Number(number) => json!(number),
            Value::Duration(time) => Value::Number(time.as_nanos() as f64 / 1e6).to_json(),
            Value::Text(text) => json!(text),
            Value::Quota(_) => json!(self.to_string()),
            Value::List(items) => items.iter().map(Value::to_json).collect(),
            Value::Fallbacks(groups) => groups.to_json(),
            Value::Section | Value::Off | Value::Invalid => serde_json::Value::Null,
        }
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Value::Duration(time) => f.write_str(&quantity::format_duration(*time)),
            Value::Size(bytes) => f.write_str(&quantity::format_size(*bytes)),
            Value::Text(text) => f.write_str(text),
            Value::Quota(quota) => {
                write!(
                    f,
                    "{}/{}",
                    quota.tokens,
                    quantity::format_duration(quota.period)
                )
            }
            Value::List(items) => {
                let items: Vec<_> = items.iter().map(Value::to_string).collect();
                write!(f, "[{}]", items.join(", "))
            }
            Value::Section | Value::Off | Value::Invalid => f.write_str("off"),
            Value::Flag(_) | Value::Count(_) | Value::Number(_) | Value::Fallbacks(_) => {
                self.to_json().fmt(f)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Entry {
    pub(crate) value: Value,
    pub(crate) source: Source,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Values(BTreeMap<String, Entry>);

impl Values {
    /// Sets a value, which also names each section around it.
    pub(crate) fn set(&mut self, path: &str, value: Value, source: Source) {
        for (dot, _) in path.match_indices('.') {
            let section = || Entry {
                value: Value::Section,
                source: source.clone(),
            };
            self.0.entry(path[..dot].to_owned()).or_insert_with(section);
        }
        self.0.insert(path.to_owned(), Entry { value, source });
    }

    /// Lets every value of `later` win.
    pub(crate) fn apply(&mut self, later: &Values) {
        self.0.extend(later.0.clone());
    }

    pub(crate) fn entry(&self, path: &str) -> Option<&Entry> {
        self.0.get(path)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Entry)> {
        self.0.iter().map(|(path, entry)| (path.as_str(), entry))
    }

    pub(crate) fn get<T: Read>(&self, path: &str) -> Option<T> {
        T::read(self, path)
    }

    /// Whether the key or section has a value, and was not turned off.
    pub(crate) fn is_on(&self, path: &str) -> bool {
        self.entry(path)
            .is_some_and(|entry| entry.value != Value::Off)
            && self.get(&format!("{path}.enabled")) != Some(false)
    }
}

/// A key's or a section's type. `None` means that a value is missing or invalid.
pub(crate) trait Read: Sized {
    const OPTIONAL: bool = false;

    fn read(values: &Values, path: &str) -> Option<Self>;
}

/// A type that is read from a single value.
pub(crate) trait FromValue: Sized {
    fn from_value(value: &Value) -> Option<Self>;
}

impl<T: FromValue> Read for T {
    fn read(values: &Values, path: &str) -> Option<Self> {
        T::from_value(&values.entry(path)?.value)
    }
}

impl<T: Read> Read for Option<T> {
    const OPTIONAL: bool = true;

    fn read(values: &Values, path: &str) -> Option<Self> {
        if values.is_on(path) {
            T::read(values, path).map(Some)
        } else {
            Some(None)
        }
    }
}

impl<T: FromValue> FromValue for Vec<T> {
    fn from_value(value: &Value) -> Option<Self> {
        match value {
            Value::List(items) => items.iter().map(T::from_value).collect(),
            _ => None,
        }
    }
}

macro_rules! fields {
    ($($type:ty: $pattern:pat => $result:expr,)+) => {$(
        impl FromValue for $type {
            fn from_value(value: &Value) -> Option<Self> {
                match value {
                    $pattern => $result,
                    _ => None,
                }
            }
        }
    )+};
}

fields! {
    bool: Value::Flag(flag) => Some(*flag),
    u32: Value::Count(count) => (*count).try_into().ok(),
    u64: Value::Count(count) => Some(*count),
    usize: Value::Count(count) | Value::Size(count) => (*count).try_into().ok(),
    f64: Value::Number(number) => Some(*number),
    Duration: Value::Duration(time) => Some(*time),
    TokenQuota: Value::Quota(quota) => Some(*quota),
    String: Value::Text(text) => Some(text.clone()),
    Endpoint: Value::Text(url) => url.parse().ok(),
    Vec<Fallback>: Value::Fallbacks(groups) => Some(groups.0.clone()),
    PathBuf: Value::Text(text) => Some(text.into()),
}
