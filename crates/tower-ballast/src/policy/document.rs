//! TOML and JSON text as one tree that remembers its lines.

use std::fmt;
use std::path::Path;

use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;
use toml::de::{DeTable, DeValue};

use super::problem::{Problem, Problems, excerpt};

/// Deeper than any key. What lies below is never looked at.
const MAX_JSON_DEPTH: usize = 8;

/// A value as it was written.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub enum Raw {
    Text(String),
    /// A number, boolean or date: anything without quotes.
    Bare(String),
    List(Vec<Raw>),
    Table(Vec<Member>),
    Null,
    /// On a line whose syntax error has been reported.
    Broken,
}

#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Member {
    pub name: String,
    /// From 1, or 0 for a member that came from no text.
    pub line: usize,
    pub raw: Raw,
}

impl Member {
    pub(crate) fn without_line(name: String, raw: Raw) -> Self {
        Member { name, line: 0, raw }
    }
}

impl Raw {
    pub(crate) fn text(text: &str) -> Raw {
        Raw::Text(text.to_owned())
    }
}

impl fmt::Display for Raw {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Raw::Text(text) => write!(f, "\"{}\"", excerpt(text)),
            Raw::Bare(text) => f.write_str(&excerpt(text)),
            Raw::List(_) => f.write_str("a list"),
            Raw::Table(_) => f.write_str("a table"),
            Raw::Null | Raw::Broken => f.write_str("null"),
        }
    }
}

/// The offsets of a text's line feeds.
struct Lines(Vec<usize>);

impl Lines {
    fn of(text: &str) -> Self {
        Lines(text.match_indices('\n').map(|(offset, _)| offset).collect())
    }

    fn at(&self, offset: usize) -> usize {
        self.0.partition_point(|feed| *feed < offset) + 1
    }
}

/// Drops a byte order mark, and ends every line with `\n`. Otherwise a script in a multi-line string
/// that was saved on Windows would have a `\r` at the end of each command.
fn normalize(text: &str) -> String {
    let (text, ..) = encoding_rs::UTF_8.decode(text.as_bytes());
    text.replace("\r\n", "\n").replace('\r', "\n")
}

/// Reports each line that has a syntax error, and returns what could be read around them.
pub(super) fn parse_toml(path: &Path, text: &str, problems: &mut Problems) -> Vec<Member> {
    let text = &normalize(text);
    let (table, errors) = DeTable::parse_recoverable(text);
    let lines = Lines::of(text);
    let mut broken = Vec::new();
    for error in errors {
        let line = error.span().map(|span| lines.at(span.start));
        if problems.is_full() || broken.contains(&line) {
            continue;
        }
        broken.push(line);
        let written = line
            .and_then(|line| text.lines().nth(line - 1))
            .unwrap_or_default();
        let mut problem = Problem::error(format!("not valid TOML: {}", error.message()));
        if let Some((key, _)) = written.split_once('=') {
            problem = problem.for_key(key.trim());
        }
        let pasted = written
            .contains(['“', '”', '‘', '’', '\u{a0}'])
            .then_some("retype the line: it has curly quotes or a no-break space");
        problems.push(problem.in_file(path, line).suggesting(pasted));
    }
    toml_members(table.get_ref(), &lines, &broken)
}

fn toml_members(table: &DeTable<'_>, lines: &Lines, broken: &[Option<usize>]) -> Vec<Member> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let members = entries.into_iter().map(|(key, value)| {
        let line = lines.at(key.span().start);
        let raw = match value.get_ref() {
            value if value.is_table() || !broken.contains(&Some(line)) => {
                toml_raw(value, lines, broken)
            }
            _ => Raw::Broken,
        };
        Member {
            name: key.get_ref().to_string(),
            line,
            raw,
        }
    });
    members.collect()
}

fn toml_raw(value: &DeValue<'_>, lines: &Lines, broken: &[Option<usize>]) -> Raw {
    match value {
        DeValue::String(text) => Raw::text(text),
        DeValue::Integer(n) => Raw::Bare(
            i128::from_str_radix(n.as_str(), n.radix())
                .map_or_else(|_| n.to_string(), |n| n.to_string()),
        ),
        DeValue::Float(n) => Raw::Bare(n.as_str().to_owned()),
        DeValue::Boolean(flag) => Raw::Bare(flag.to_string()),
        DeValue::Datetime(date) => Raw::Bare(date.to_string()),
        DeValue::Array(items) => Raw::List(
            items
                .iter()
                .map(|item| toml_raw(item.get_ref(), lines, broken))
                .collect(),
        ),
        DeValue::Table(table) => Raw::Table(toml_members(table, lines, broken)),
    }
}

pub(crate) fn parse_json(path: &Path, text: &str, problems: &mut Problems) -> Vec<Member> {
    let text = &normalize(text);
    let root =
        serde_json::from_str(text).and_then(|root| json_raw(root, text, &Lines::of(text), 0));
    let (message, line) = match root {
        Ok(Raw::Table(members)) => return members,
        Ok(other) => (format!("a policy is a JSON object, not {other}"), 1),
        Err(error) => (format!("not valid JSON: {error}"), error.line()),
    };
    problems.push(Problem::error(message).in_file(path, Some(line)));
    Vec::new()
}

/// `value` borrows from `text`, so its address gives its line.
fn json_raw(value: &RawValue, text: &str, lines: &Lines, depth: usize) -> serde_json::Result<Raw> {
    let json = value.get();
    let nested = |value| json_raw(value, text, lines, depth + 1);
    Ok(match json.as_bytes().first() {
        _ if depth > MAX_JSON_DEPTH => Raw::Null,
        Some(b'n') => Raw::Null,
        Some(b'"') => Raw::Text(serde_json::from_str(json)?),
        Some(b'[') => {
            let items: Vec<&RawValue> = serde_json::from_str(json)?;
            Raw::List(items.into_iter().map(nested).collect::<Result<_, _>>()?)
        }
        Some(b'{') => {
            let Object(entries) = serde_json::from_str(json)?;
            let members = entries.into_iter().map(|(name, value)| {
                let line = lines.at(value.get().as_ptr().addr() - text.as_ptr().addr());
                nested(value).map(|raw| Member { name, line, raw })
            });
            Raw::Table(members.collect::<Result<_, _>>()?)
        }
        _ => Raw::Bare(json.to_owned()),
    })
}

/// A JSON object that keeps its order, and keys that are given twice.
struct Object<'a>(Vec<(String, &'a RawValue)>);

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Object(Vec::new()))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(entry) = map.next_entry()? {
            self.0.push(entry);
        }
        Ok(self)
    }
}
