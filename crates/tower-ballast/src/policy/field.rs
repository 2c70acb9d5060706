//! Typed access to the values of a policy, a job or a scenario. A bad one is reported with its line,
//! and reading goes on.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::document::{Member, Raw, parse_toml};
use super::key::{Kind, MILLISECOND, join};
use super::problem::{Problem, Problems};
use super::quantity::format_size;
use super::source::Source;
use super::suggest::did_you_mean;
use super::values::{FromValue, Value};
use super::{files, parse};

/// Gives the top table of a TOML text to `read`.
#[doc(hidden)]
pub fn read_toml<T>(
    path: &Path,
    text: &str,
    problems: &mut Problems,
    read: impl FnOnce(&Field<'_>) -> T,
) -> T {
    let members = parse_toml(path, text, problems);
    read_members(&files::service_name(path), path, members, problems, read)
}

pub(super) fn read_members<T>(
    service: &str,
    path: &Path,
    members: Vec<Member>,
    problems: &mut Problems,
    read: impl FnOnce(&Field<'_>) -> T,
) -> T {
    let document = Document {
        service: service.into(),
        path: path.into(),
        problems: RefCell::new(std::mem::take(problems)),
    };
    let result = read(&Field {
        document: &document,
        key: String::new(),
        line: None,
        name: "",
        raw: &Raw::Table(members),
    });
    *problems = document.problems.into_inner();
    result
}

#[derive(Debug)]
struct Document {
    /// What problems point to, for members that came from no file.
    service: Arc<str>,
    path: Arc<Path>,
    problems: RefCell<Problems>,
}

/// A value, with where it stands.
#[derive(Clone, Debug)]
#[doc(hidden)]
pub struct Field<'a> {
    document: &'a Document,
    /// The dotted path from the top table.
    pub(super) key: String,
    /// `None` for the top table.
    line: Option<usize>,
    pub name: &'a str,
    pub raw: &'a Raw,
}

impl<'a> Field<'a> {
    pub(super) fn source(&self) -> Source {
        match self.line {
            None | Some(0) => Source::Program(self.document.service.clone()),
            Some(line) => Source::File {
                path: self.document.path.clone(),
                line,
            },
        }
    }

    pub(super) fn with_problems<T>(&self, act: impl FnOnce(&mut Problems) -> T) -> T {
        act(&mut self.document.problems.borrow_mut())
    }

    pub fn report(&self, problem: Problem) {
        let problem = match self.line {
            Some(_) => problem.at(&self.source()).for_key(&self.key),
            None => problem.in_file(&self.document.path, None),
        };
        self.with_problems(|problems| problems.push(problem));
    }

    pub fn refuse<T>(&self, message: impl Into<String>) -> Option<T> {
        self.refuse_with(Problem::error(message))
    }

    /// Says nothing of a line whose syntax error has been reported.
    fn refuse_with<T>(&self, problem: Problem) -> Option<T> {
        if !matches!(self.raw, Raw::Broken) {
            self.report(problem);
        }
        None
    }

    fn expected<T>(&self, what: &str) -> Option<T> {
        self.refuse(format!("expected {what}, not {}", self.raw))
    }

    fn child(&self, member: &'a Member) -> Self {
        Self {
            document: self.document,
            key: join(&self.key, &member.name),
            line: Some(member.line),
            name: &member.name,
            raw: &member.raw,
        }
    }

    pub fn members(&self) -> Vec<Self> {
        self.table(|problem| problem)
    }

    /// The members of a table. For anything else, none, and an error that `explain` adds to.
    pub(super) fn table(&self, explain: impl FnOnce(Problem) -> Problem) -> Vec<Self> {
        if let Raw::Table(members) = self.raw {
            return members.iter().map(|member| self.child(member)).collect();
        }
        let problem = Problem::error(format!("{} stands where a table belongs", self.raw));
        let fix = format!("write [{}], with its keys on the lines below", self.key);
        self.refuse_with(explain(problem.suggesting(Some(fix))))
            .unwrap_or_default()
    }

    /// Reports every key of this table that is not `known`.
    pub fn only(&self, known: &[&str]) {
        for member in self.members() {
            if !known.contains(&member.name) {
                member.refuse_key(known, || did_you_mean(member.name, known.iter().copied()));
            }
        }
    }

    /// Reports this key as unknown. A suggestion is costly, so none is sought that would not be shown.
    pub(super) fn refuse_key(&self, known: &[&str], suggest: impl FnOnce() -> Option<String>) {
        if !self.with_problems(|problems| problems.is_full()) {
            self.refuse_with::<()>(Problem::unknown_key(known).suggesting(suggest()));
        }
    }

    pub fn get(&self, name: &str) -> Option<Self> {
        let Raw::Table(members) = self.raw else {
            return None;
        };
        let member = members.iter().find(|member| member.name == name)?;
        Some(self.child(member))
    }

    pub fn require(&self, name: &str) -> Option<Self> {
        self.get(name)
            .or_else(|| self.refuse(format!("`{name}` is required")))
    }

    pub fn text(&self) -> Option<&'a str> {
        match self.raw {
            Raw::Text(text) if text.contains('\0') => self.refuse("has a NUL character"),
            Raw::Text(text) => Some(text),
            _ => self.expected("text in quotes"),
        }
    }

    /// Text that is not empty, read by `parse`, whose error is reported.
    pub fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        match self.text()? {
            text if text.trim().is_empty() => self.refuse("is empty"),
            text => parse(text).map_or_else(|why| self.refuse(why), Some),
        }
    }

    pub fn word(&self) -> Option<String> {
        self.parsed(|text| Ok(text.to_owned()))
    }

    fn value(&self, kind: &Kind) -> Option<Value> {
        let refuse = |refusal| self.refuse_with(Problem::from(refusal).allowing(kind.allowed()));
        kind.parse(self.raw).map_or_else(refuse, Some)
    }

    pub fn boolean(&self) -> Option<bool> {
        bool::from_value(&self.value(&Kind::Flag)?)
    }

    /// `range` has no negative numbers.
    pub fn integer<T: TryFrom<u64> + TryInto<u64>>(&self, range: RangeInclusive<T>) -> Option<T> {
        let (least, most) = range.into_inner();
        let kind = Kind::Count(least.try_into().ok()?, most.try_into().ok()?);
        u64::from_value(&self.value(&kind)?)?.try_into().ok()
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Option<f64> {
        f64::from_value(&self.value(&Kind::Number(*range.start(), *range.end()))?)
    }

    /// At least a millisecond.
    pub fn duration(&self, longest: Duration) -> Option<Duration> {
        self.duration_in(MILLISECOND..=longest)
    }

    pub fn duration_in(&self, range: RangeInclusive<Duration>) -> Option<Duration> {
        Duration::from_value(&self.value(&Kind::Duration(*range.start(), *range.end()))?)
    }

    /// In bytes.
    pub fn size(&self, range: RangeInclusive<u64>) -> Option<u64> {
        let allowed = format!(
            "a size from {} to {}",
            format_size(*range.start()),
            format_size(*range.end())
        );
        let refuse = |refusal| self.refuse_with(Problem::from(refusal).allowing(allowed));
        parse::size(self.raw, range).map_or_else(refuse, Some)
    }

    pub fn list<T>(&self, mut item: impl FnMut(&Self) -> Option<T>) -> Vec<T> {
        let Raw::List(items) = self.raw else {
            return self
                .expected("a list in square brackets")
                .unwrap_or_default();
        };
        let read = |raw: &'a Raw| {
            // One `[[table]]` of many is found by its first key.
            let line = match raw {
                Raw::Table(members) => members.first().map(|first| first.line),
                _ => None,
            };
            item(&Self {
                raw,
                line: line.or(self.line),
                ..self.clone()
            })
        };
        items.iter().filter_map(read).collect()
    }

    /// The list under `name`, if there is one, with each item once.
    pub fn set(&self, name: &str, item: impl Fn(&Self) -> Option<String>) -> Vec<String> {
        let mut seen = HashSet::new();
        let mut items = self
            .get(name)
            .map(|field| field.list(item))
            .unwrap_or_default();
        items.retain(|item| seen.insert(item.clone()));
        items
    }
}
