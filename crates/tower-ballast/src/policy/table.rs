//! The table of all keys, looked up by dotted path.

use super::breakers;
use super::document::Raw;
use super::key::{Key, join, names};
use super::problem::{Problem, Problems};
use super::settings::Settings;
use super::source::Source;
use super::suggest;
use super::values::Values;

/// The key or section at `path`.
pub(super) fn find(path: &str) -> Option<&'static Key> {
    let (keys, name) = match path.rsplit_once('.') {
        Some(("breakers", _)) => return Some(breakers::section()),
        Some((parent, name)) => (find(parent)?.kind.keys()?, name),
        None => (Settings::KEYS, path),
    };
    keys.iter().find(|key| key.name == name)
}

/// Every key and section with its path, each section before its keys.
pub(super) fn all() -> Vec<(String, &'static Key)> {
    fn visit(parent: &str, keys: &'static [Key], all: &mut Vec<(String, &'static Key)>) {
        for key in keys {
            let path = join(parent, key.name);
            all.push((path.clone(), key));
            visit(&path, key.kind.keys().unwrap_or_default(), all);
        }
    }
    let mut all = Vec::new();
    visit("", Settings::KEYS, &mut all);
    all
}

/// What was probably meant by the key `name` of the section `parent`.
pub(super) fn suggestion(parent: &str, name: &str, known: &[&str]) -> Option<String> {
    suggest::for_unknown_key(parent, name, known, &all())
}

fn unknown_key(parent: &str, name: &str, known: &[&str]) -> Problem {
    Problem::unknown_key(known).suggesting(suggestion(parent, name, known))
}

/// Checks `raw` for the key at `path`, which the user wrote as `written`, and sets it.
pub(super) fn assign(
    values: &mut Values,
    path: &str,
    written: &str,
    raw: &Raw,
    source: Source,
    problems: &mut Problems,
) {
    if let Some(key) = find(path) {
        return key.assign(values, path, written, raw, source, problems);
    }
    let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
    let problem = match find(parent).map(|section| section.kind.keys()) {
        Some(Some(keys)) => unknown_key(parent, name, &names(keys)),
        // The value must not fall to that key: `repeat.search` was never meant for every call.
        Some(None) => Problem::error("unknown key")
            .suggesting(Some(format!("`{parent}` has no keys below it"))),
        None if parent.is_empty() => unknown_key("", name, &names(Settings::KEYS)),
        None => return assign(values, parent, written, raw, source, problems),
    };
    problems.push(problem.at(&source).for_key(written));
}
