//! What steps depend on and a run cannot freeze: programs, installed packages and lock files.
//!
//! Each runner records them as it finds them. Reuse is keyed on them, and a replay names what differs.

mod python;
mod survey;
mod words;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

pub(crate) use self::survey::Survey;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Environment {
    /// By the word that names each.
    pub(crate) programs: BTreeMap<String, Program>,
    /// Python and conda environments, by folder.
    installations: BTreeMap<String, Arc<Installation>>,
    /// The SHA-256 of each that can be read.
    lock_files: BTreeMap<String, String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Program {
    /// With links resolved.
    pub(crate) path: String,
    /// Its SHA-256, or else its size and time.
    digest: String,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Installation {
    /// Versions by name.
    packages: BTreeMap<String, String>,
    /// A digest of the names, sizes and times of its libraries' files. Only reuse needs one.
    files: Option<String>,
}

impl Environment {
    /// What differs from `earlier`, one line for each thing.
    pub(crate) fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let mut changes = Vec::new();
        for (name, then, now) in differing(&earlier.programs, &self.programs) {
            let [then, now] = [then, now].map(|it| it.map_or("missing", |it| &it.path));
            changes.push(match then == now {
                true => format!("program `{name}`: {now} has changed"),
                false => format!("program `{name}`: {then} -> {now}"),
            });
        }
        for (folder, then, now) in differing(&earlier.installations, &self.installations) {
            let (Some(then), Some(now)) = (then, now) else {
                let how = if now.is_some() { "now" } else { "no longer" };
                changes.push(format!("environment {folder} is {how} used"));
                continue;
            };
            for (name, then, now) in differing(&then.packages, &now.packages) {
                let [then, now] = [then, now].map(|it| it.map_or("missing", String::as_str));
                changes.push(format!("package `{name}` in {folder}: {then} -> {now}"));
            }
            if then.packages == now.packages {
                changes.push(format!("files of the libraries in {folder} have changed"));
            }
        }
        for (name, _, now) in differing(&earlier.lock_files, &self.lock_files) {
            let how = now.map_or("is missing", |_| "has changed");
            changes.push(format!("lock file `{name}` {how}"));
        }
        changes
    }

    /// The part that has these programs and installations.
    fn part(&self, names: &BTreeSet<String>) -> Self {
        fn pick<T: Clone>(
            all: &BTreeMap<String, T>,
            names: &BTreeSet<String>,
        ) -> BTreeMap<String, T> {
            let found = names.iter().filter_map(|name| all.get_key_value(name));
            found.map(|(name, it)| (name.clone(), it.clone())).collect()
        }
        Self {
            programs: pick(&self.programs, names),
            installations: pick(&self.installations, names),
            lock_files: self.lock_files.clone(),
        }
    }
}

/// Each name whose value is not the same in both, with the two values.
pub(crate) fn differing<'a, T: PartialEq>(
    then: &'a BTreeMap<String, T>,
    now: &'a BTreeMap<String, T>,
) -> impl Iterator<Item = (&'a str, Option<&'a T>, Option<&'a T>)> {
    let names: BTreeSet<_> = then.keys().chain(now.keys()).collect();
    (names.into_iter())
        .map(|name| (name.as_str(), then.get(name), now.get(name)))
        .filter(|(_, then, now)| then != now)
}
