//! Typed access to a job file's values. A bad one is reported, and reading goes on.

use std::{cell::RefCell, collections::HashSet, path::Path, time::Duration};

use tower_ballast::policy::{
    Problem,
    reading::{Member, Problems, Raw, did_you_mean, format_duration, parse_duration},
};

use super::location::{is_name, relative_path};

pub(super) struct Document<'a> {
    pub(super) path: &'a Path,
    pub(super) problems: RefCell<&'a mut Problems>,
}

/// Takes a document's findings, whatever it borrows.
pub(super) trait Report {
    fn report(&self, problem: Problem, line: Option<usize>);
}

impl Report for Document<'_> {
    fn report(&self, problem: Problem, line: Option<usize>) {
        self.problems
            .borrow_mut()
            .push(problem.in_file(self.path, line));
    }
}

/// A value, with where it stands.
#[derive(Clone)]
pub(super) struct Field<'a> {
    document: &'a dyn Report,
    key: String,
    line: Option<usize>,
    pub(super) name: &'a str,
    pub(super) raw: &'a Raw,
}

impl<'a> Field<'a> {
    pub(super) fn root(document: &'a dyn Report, raw: &'a Raw) -> Self {
        Self {
            document,
            key: String::new(),
            line: None,
            name: "",
            raw,
        }
    }

    pub(super) fn report(&self, problem: Problem) {
        let problem = if self.key.is_empty() {
            problem
        } else {
            problem.for_key(&self.key)
        };
        self.document.report(problem, self.line);
    }

    pub(super) fn refuse<T>(&self, message: impl Into<String>) -> Option<T> {
        if !matches!(self.raw, Raw::Broken) {
            self.report(Problem::error(message));
        }
        None
    }

    fn expected<T>(&self, what: &str) -> Option<T> {
        self.refuse(format!("expected {what}, not {}", self.raw))
    }

    fn child(&self, member: &'a Member) -> Self {
        let key = if self.key.is_empty() {
            member.name.clone()
        } else {
            format!("{}.{}", self.key, member.name)
        };
        Self {
            document: self.document,
            key,
            line: Some(member.line),
            name: &member.name,
            raw: &member.raw,
        }
    }

    pub(super) fn members(&self) -> Vec<Self> {
        match self.raw {
            Raw::Table(members) => members.iter().map(|member| self.child(member)).collect(),
            _ => self.expected("a table").unwrap_or_default(),
        }
    }

    /// The members of a table whose keys are names of the user's choice.
    pub(super) fn named(&self) -> Vec<Self> {
        let members = self.members();
        for member in &members {
            member.check_name(member.name);
        }
        members
    }

    pub(super) fn check_name(&self, name: &str) {
        if !is_name(name) {
            self.report(Problem::error("a name has up to 100 letters, digits, `_`, `-` and `.`, and starts with neither of the last two"));
        }
    }

    /// Reports every key of this table that is not `known`.
    pub(super) fn only(&self, known: &[&str]) {
        for member in self
            .members()
            .iter()
            .filter(|member| !known.contains(&member.name))
        {
            let suggestion = did_you_mean(member.name, known.iter().copied());
            member.report(
                Problem::error("unknown key")
                    .suggesting(suggestion)
                    .allowing(known.join(", ")),
            );
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<Self> {
        let Raw::Table(members) = self.raw else {
            return None;
        };
        members
            .iter()
            .find(|member| member.name == name)
            .map(|member| self.child(member))
    }

    pub(super) fn require(&self, name: &str) -> Option<Self> {
        self.get(name)
            .or_else(|| self.refuse(format!("`{name}` is required")))
    }

    pub(super) fn text(&self) -> Option<&'a str> {
        match self.raw {
            Raw::Text(text) if text.contains('\0') => self.refuse("has a NUL character"),
            Raw::Text(text) => Some(text),
            _ => self.expected("text in quotes"),
        }
    }

    /// Text that is not empty, read by `parse`, whose error is reported.
    pub(super) fn parsed<T>(&self, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        match self.text()? {
            text if text.trim().is_empty() => self.refuse("is empty"),
            text => parse(text).map_or_else(|why| self.refuse(why), Some),
        }
    }

    pub(super) fn word(&self) -> Option<String> {
        self.parsed(|text| Ok(text.to_owned()))
    }

    pub(super) fn path(&self) -> Option<String> {
        self.parsed(relative_path)
    }

    pub(super) fn boolean(&self) -> Option<bool> {
        match self.raw {
            Raw::Bare(text) => text.parse().ok(),
            _ => None,
        }
        .or_else(|| self.expected("true or false"))
    }

    pub(super) fn integer(&self, range: std::ops::RangeInclusive<i32>) -> Option<i32> {
        let number = if let Raw::Bare(text) = self.raw {
            text.parse().ok()
        } else {
            None
        };
        number.filter(|number| range.contains(number)).or_else(|| {
            self.expected(&format!(
                "a whole number from {} to {}",
                range.start(),
                range.end()
            ))
        })
    }

    pub(super) fn duration(&self, longest: Duration) -> Option<Duration> {
        let time = if let Raw::Text(text) = self.raw {
            parse_duration(text).ok()
        } else {
            None
        };
        time.filter(|time| (Duration::from_millis(1)..=longest).contains(time))
            .or_else(|| {
                self.expected(&format!(
                    "a time with its unit, such as \"10m\", from 1ms to {}",
                    format_duration(longest)
                ))
            })
    }

    pub(super) fn list<T>(&self, item: impl Fn(&Self) -> Option<T>) -> Vec<T> {
        match self.raw {
            Raw::List(items) => items
                .iter()
                .filter_map(|raw| {
                    item(&Self {
                        raw,
                        ..self.clone()
                    })
                })
                .collect(),
            _ => self
                .expected("a list in square brackets")
                .unwrap_or_default(),
        }
    }

    /// The list under `name`, if there is one, with each item once.
    pub(super) fn set(&self, name: &str, item: impl Fn(&Self) -> Option<String>) -> Vec<String> {
        let mut seen = HashSet::new();
        let mut items = self
            .get(name)
            .map(|field| field.list(item))
            .unwrap_or_default();
        items.retain(|item| seen.insert(item.clone()));
        items
    }

    pub(super) fn command(&self) -> Option<Vec<String>> {
        match self.raw {
            Raw::Text(_) => self.refuse("a command is a list of arguments, never a shell string; write [\"sh\", \"-c\", \"...\"]"),
            Raw::List(items) if items.is_empty() => self.refuse("is empty"),
            _ => Some(self.list(|item| item.text().map(Into::into))),
        }
    }
}
