//! Checks one file or `Config` against the table of keys.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::document::{self, Member, Raw};
use super::files::{self, has_suffix};
use super::key::{Key, Kind, join, names};
use super::matcher::{MATCH_KEYS, Matcher};
use super::problem::{Problem, Problems};
use super::settings::Settings;
use super::source::Source;
use super::table::{assign, unknown_key};
use super::values::{Value, Values};
use super::{Config, breakers, template};

const MAX_OPERATIONS: usize = 1_000;

/// What one file says, before anything is inherited.
#[derive(Debug, Default)]
pub(crate) struct Overlay {
    pub(crate) values: Values,
    pub(crate) operations: Vec<OperationOverlay>,
}

#[derive(Debug)]
pub(crate) struct OperationOverlay {
    pub(crate) name: String,
    pub(crate) source: Source,
    pub(crate) matcher: Option<Matcher>,
    pub(crate) values: Values,
}

impl Overlay {
    /// `text` is JSON if the file's name says so, and otherwise TOML.
    pub(crate) fn parse(path: &Path, text: &str, problems: &mut Problems) -> Overlay {
        let text = &text
            .trim_start_matches('\u{feff}')
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let parse = if has_suffix(path, ".json") {
            document::parse_json
        } else {
            document::parse_toml
        };
        let members = parse(path, text, problems);
        Self::read(&files::service_name(path), path, &members, problems)
    }

    /// The file that problems point to, for a policy that was read from text.
    pub(super) fn path_of(service: &str) -> PathBuf {
        format!("{service}.toml").into()
    }

    pub(super) fn of_config(service: &str, config: &Config, problems: &mut Problems) -> Overlay {
        Self::read(service, &Self::path_of(service), &config.members, problems)
    }

    fn read(service: &str, path: &Path, members: &[Member], problems: &mut Problems) -> Overlay {
        let json = has_suffix(path, ".json");
        let mut file = FileReader {
            service: service.into(),
            path: path.into(),
            problems,
        };
        let (mut values, mut operations) = (Values::default(), Vec::new());
        let mut extra = vec!["operations"];
        extra.extend(template::names().filter(|_| json));
        for member in members {
            let flat = template::translate(&member.name, &member.raw).filter(|_| json);
            if let Some((path, raw)) = flat {
                let (written, source) = (&member.name, file.source(member));
                assign(&mut values, path, written, &raw, source, file.problems);
            } else if member.name == "operations" {
                file.operations(member, &mut operations);
            } else if member.name != "$schema" {
                file.member(member, "", "", Settings::KEYS, &extra, &mut values);
            }
        }
        Overlay { values, operations }
    }
}

struct FileReader<'a> {
    service: Arc<str>,
    path: Arc<Path>,
    problems: &'a mut Problems,
}

impl FileReader<'_> {
    fn source(&self, member: &Member) -> Source {
        match member.line {
            0 => Source::Program(self.service.clone()),
            line => Source::File {
                path: self.path.clone(),
                line,
            },
        }
    }

    fn report(&mut self, member: &Member, key: &str, problem: Problem) {
        self.problems
            .push(problem.at(&self.source(member)).for_key(key));
    }

    /// The members of a table, or nothing and an error if it is something else.
    fn table<'m>(&mut self, member: &'m Member, key: &str, allowed: &str) -> &'m [Member] {
        match &member.raw {
            Raw::Table(members) => return members,
            Raw::Broken => {}
            other => {
                let problem = Problem::error(format!("{other} stands where a table belongs"));
                let fix = format!("write [{key}], with its keys on the lines below");
                self.report(member, key, problem.suggesting(Some(fix)).allowing(allowed));
            }
        }
        &[]
    }

    /// Reads a member of the section `parent`, which is written inside the table `prefix`.
    /// `extra` lists the names that the caller reads itself.
    fn member(
        &mut self,
        member: &Member,
        prefix: &str,
        parent: &str,
        keys: &'static [Key],
        extra: &[&str],
        values: &mut Values,
    ) {
        let path = join(parent, &member.name);
        let written = join(prefix, &path);
        let Some(key) = keys.iter().find(|key| key.name == member.name) else {
            if !matches!(member.raw, Raw::Broken) && !self.problems.is_full() {
                let known = [&names(keys), extra].concat();
                self.report(member, &written, unknown_key(parent, &member.name, &known));
            }
            return;
        };
        if matches!(key.kind, Kind::Breakers) {
            for named in self.table(member, &written, &key.allowed()) {
                match breakers::bad_name(&named.name) {
                    None => self.value(named, prefix, &path, breakers::section(), values),
                    Some(problem) => self.report(named, &join(&written, &named.name), problem),
                }
            }
        } else {
            self.value(member, prefix, parent, key, values);
        }
    }

    /// Reads a member that `key` describes.
    fn value(
        &mut self,
        member: &Member,
        prefix: &str,
        parent: &str,
        key: &Key,
        values: &mut Values,
    ) {
        let path = join(parent, &member.name);
        let written = join(prefix, &path);
        let Some(keys) = key.kind.keys() else {
            let (raw, source) = (&member.raw, self.source(member));
            return key.assign(values, &path, &written, raw, source, self.problems);
        };
        if matches!(member.raw, Raw::Table(_)) {
            values.set(&path, Value::Section, self.source(member));
        }
        for inner in self.table(member, &written, &key.kind.allowed()) {
            self.member(inner, prefix, &path, keys, &[], values);
        }
    }

    fn operations(&mut self, all: &Member, operations: &mut Vec<OperationOverlay>) {
        for member in self.table(all, "operations", "[operations.NAME] for each operation") {
            let prefix = join("operations", &member.name);
            if operations.len() == MAX_OPERATIONS {
                let problem = Problem::error(format!("more than {MAX_OPERATIONS} operations"));
                return self.report(member, &prefix, problem);
            }
            if member.name.is_empty() || operations.iter().any(|known| known.name == member.name) {
                let problem = Problem::error("an operation needs a name of its own");
                self.report(member, &prefix, problem);
            }
            let (mut matcher, mut values, mut is_enabled) = (None, Values::default(), true);
            for inner in self.table(member, &prefix, "match, and any section of a policy") {
                if inner.name == "match" {
                    matcher = Some(self.matcher(inner, &prefix));
                } else if inner.name == "enabled" {
                    match Kind::Flag.parse(&inner.raw) {
                        Ok(flag) => is_enabled = flag == Value::Flag(true),
                        Err(refusal) => self.report(
                            inner,
                            &join(&prefix, "enabled"),
                            Problem::error(refusal.message),
                        ),
                    }
                } else if inner.name == "preset" {
                    let problem = Problem::error("a preset applies to a whole service")
                        .suggesting(Some("move it to the top of the file, before any [section]"));
                    self.report(inner, &join(&prefix, "preset"), problem);
                } else if inner.name == "proxy" {
                    let problem = Problem::error("[proxy] applies to a whole service");
                    self.report(inner, &join(&prefix, "proxy"), problem);
                } else {
                    self.member(
                        inner,
                        &prefix,
                        "",
                        Settings::KEYS,
                        &["match", "enabled"],
                        &mut values,
                    );
                }
            }
            let (name, source) = (member.name.clone(), self.source(member));
            operations.extend(is_enabled.then_some(OperationOverlay {
                name,
                source,
                matcher,
                values,
            }));
        }
    }

    fn matcher(&mut self, member: &Member, prefix: &str) -> Matcher {
        let written = join(prefix, "match");
        let mut values = Values::default();
        for inner in self.table(member, &written, "method, path") {
            self.member(inner, &written, "", MATCH_KEYS, &[], &mut values);
        }
        let empty_list = values
            .iter()
            .any(|(_, entry)| entry.value == Value::List(Vec::new()));
        if empty_list || matches!(&member.raw, Raw::Table(members) if members.is_empty()) {
            let problem = Problem::error("names no method or path").suggesting(Some(
                "leave `match` out for an operation that is named in code",
            ));
            self.report(member, &written, problem.allowing("method, path"));
        }
        let matcher = Matcher::new(&values);
        for problem in matcher.doubts() {
            self.report(member, &written, problem);
        }
        matcher
    }
}
