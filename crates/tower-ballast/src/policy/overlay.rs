//! Checks one file or `Config` against the table of keys.

use std::path::{Path, PathBuf};

use super::document::{self, Member, Raw};
use super::field::{Field, read_members};
use super::files::{self, has_suffix};
use super::key::{Key, Kind, join, names};
use super::matcher::{MATCH_KEYS, Matcher};
use super::problem::{Problem, Problems};
use super::settings::Settings;
use super::source::Source;
use super::values::{Value, Values};
use super::{Config, breakers, table, template};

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
        let parse = if has_suffix(path, ".json") {
            document::parse_json
        } else {
            document::parse_toml
        };
        let members = parse(path, text, problems);
        Self::read(&files::service_name(path), path, members, problems)
    }

    /// The file that problems point to, for a policy that was read from text.
    pub(super) fn path_of(service: &str) -> PathBuf {
        format!("{service}.toml").into()
    }

    pub(super) fn of_config(service: &str, config: &Config, problems: &mut Problems) -> Overlay {
        Self::read(
            service,
            &Self::path_of(service),
            config.members.clone(),
            problems,
        )
    }

    fn read(service: &str, path: &Path, members: Vec<Member>, problems: &mut Problems) -> Overlay {
        let json = has_suffix(path, ".json");
        let mut extra = vec!["operations"];
        extra.extend(template::names().filter(|_| json));
        let mut overlay = Overlay::default();
        read_members(service, path, members, problems, |top| {
            for field in top.members() {
                let values = &mut overlay.values;
                if let Some((path, raw)) =
                    template::translate(field.name, field.raw).filter(|_| json)
                {
                    field.with_problems(|problems| {
                        table::assign(values, path, field.name, &raw, field.source(), problems);
                    });
                } else if field.name == "operations" {
                    operations(&field, &mut overlay.operations);
                } else if field.name != "$schema" {
                    member(&field, "", Settings::KEYS, &extra, values);
                }
            }
        });
        overlay
    }
}

fn members<'a>(table: &Field<'a>, allowed: &str) -> Vec<Field<'a>> {
    table.table(|problem| problem.allowing(allowed))
}

/// Reads a member of the section `parent`. `extra` lists the names that the caller reads itself.
fn member(field: &Field<'_>, parent: &str, keys: &[Key], extra: &[&str], values: &mut Values) {
    let path = join(parent, field.name);
    let Some(key) = keys.iter().find(|key| key.name == field.name) else {
        let known = [&names(keys), extra].concat();
        return field.refuse_key(&known, || table::suggestion(parent, field.name, &known));
    };
    if !matches!(key.kind, Kind::Breakers) {
        return value(field, &path, key, values);
    }
    for named in members(field, &key.allowed()) {
        match breakers::bad_name(named.name) {
            None => value(
                &named,
                &join(&path, named.name),
                breakers::section(),
                values,
            ),
            Some(problem) => named.report(problem),
        }
    }
}

/// Reads the value or the section at `path`, which `key` describes.
fn value(field: &Field<'_>, path: &str, key: &Key, values: &mut Values) {
    let Some(keys) = key.kind.keys() else {
        return field.with_problems(|problems| {
            key.assign(
                values,
                path,
                &field.key,
                field.raw,
                field.source(),
                problems,
            );
        });
    };
    if matches!(field.raw, Raw::Table(_)) {
        values.set(path, Value::Section, field.source());
    }
    for inner in members(field, &key.kind.allowed()) {
        member(&inner, path, keys, &[], values);
    }
}

fn operations(all: &Field<'_>, operations: &mut Vec<OperationOverlay>) {
    for field in members(all, "[operations.NAME] for each operation") {
        if operations.len() == MAX_OPERATIONS {
            return field.report(Problem::error(format!(
                "more than {MAX_OPERATIONS} operations"
            )));
        }
        if field.name.is_empty() || operations.iter().any(|known| known.name == field.name) {
            field.report(Problem::error("an operation needs a name of its own"));
        }
        operations.extend(operation(&field));
    }
}

/// `None` for one that is turned off.
fn operation(field: &Field<'_>) -> Option<OperationOverlay> {
    let mut operation = OperationOverlay {
        name: field.name.to_owned(),
        source: field.source(),
        matcher: None,
        values: Values::default(),
    };
    let mut is_enabled = true;
    for inner in members(field, "match, and any section of a policy") {
        match inner.name {
            "match" => operation.matcher = Some(matcher(&inner)),
            "enabled" => is_enabled = inner.boolean().unwrap_or(true),
            "preset" => inner.report(
                Problem::error("a preset applies to a whole service")
                    .suggesting(Some("move it to the top of the file, before any [section]")),
            ),
            "proxy" => inner.report(Problem::error("[proxy] applies to a whole service")),
            _ => member(
                &inner,
                "",
                Settings::KEYS,
                &["match", "enabled"],
                &mut operation.values,
            ),
        }
    }
    is_enabled.then_some(operation)
}

fn matcher(field: &Field<'_>) -> Matcher {
    let mut values = Values::default();
    for inner in members(field, "method, path") {
        member(&inner, "", MATCH_KEYS, &[], &mut values);
    }
    let empty_list = values
        .iter()
        .any(|(_, entry)| entry.value == Value::List(Vec::new()));
    if empty_list || matches!(field.raw, Raw::Table(members) if members.is_empty()) {
        let problem = Problem::error("names no method or path").suggesting(Some(
            "leave `match` out for an operation that is named in code",
        ));
        field.report(problem.allowing("method, path"));
    }
    let matcher = Matcher::new(&values);
    matcher.doubts().for_each(|problem| field.report(problem));
    matcher
}
