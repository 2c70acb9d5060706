//! Whether anything has changed where a set was loaded from.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use super::files;
use super::problem::{PolicyError, Problem, Problems};
use super::set::{Origin, PolicySet};

/// What each file held at one moment. Contents are compared, not times or inodes, so it makes no
/// difference how a file came to change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Snapshot(BTreeMap<PathBuf, Content>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    Unreadable,
    Empty,
    Text { hash: u64, forbids: Forbids },
}

/// How many Cedar rules forbid something.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct Forbids {
    in_force: usize,
    /// With those that are commented out.
    written: usize,
}

impl Origin {
    pub(crate) fn load(&self) -> Result<PolicySet, PolicyError> {
        PolicySet::load_with(&self.path, &self.environment)
    }

    /// The files that loading would read now, and the rules files that `set` names.
    pub(crate) fn snapshot(&self, set: &PolicySet) -> Snapshot {
        let policies = files::list(&self.path).unwrap_or_else(|_| files::with_defaults(&self.path));
        let settings = set.iter().flat_map(|policy| {
            policy
                .operations
                .iter()
                .map(|operation| &operation.settings)
                .chain([&policy.base])
        });
        let rules = settings
            .flat_map(|settings| &settings.governance)
            .flat_map(|section| section.rules.clone());
        let mut contents = BTreeMap::new();
        let policies = policies.into_iter().map(|path| (path, false));
        for (path, is_rules) in policies.chain(rules.map(|path| (path, true))) {
            contents.entry(path).or_insert_with_key(|path| {
                match files::read(path, &mut Problems::default()) {
                    None => Content::Unreadable,
                    Some(text) if text.is_empty() => Content::Empty,
                    Some(text) => {
                        let mut hasher = DefaultHasher::new();
                        text.hash(&mut hasher);
                        Content::Text {
                            hash: hasher.finish(),
                            forbids: if is_rules {
                                count_forbids(&text)
                            } else {
                                Forbids::default()
                            },
                        }
                    }
                }
            });
        }
        Snapshot(contents)
    }
}

fn count_forbids(rules: &str) -> Forbids {
    let code = rules
        .lines()
        .filter(|line| !line.trim_start().starts_with("//"));
    Forbids {
        in_force: code.map(|line| line.matches("forbid").count()).sum(),
        written: rules.matches("forbid").count(),
    }
}

impl Snapshot {
    /// A rules file that was cut between two rules is valid, and allows more.
    pub(crate) fn refuse_lost_forbids(&self, before: &Snapshot) -> Result<(), PolicyError> {
        for (path, content) in &self.0 {
            if let (Content::Text { forbids, .. }, Some(Content::Text { forbids: had, .. })) =
                (content, before.0.get(path))
                && forbids.in_force < had.in_force
                && forbids.written < had.written
            {
                let problem =
                    Problem::error("has lost a `forbid` rule, as a half-written file would")
                        .suggesting(Some("if that is meant, comment the rule out, or restart"));
                return Err(problem.in_file(path, None).into());
            }
        }
        Ok(())
    }

    /// An empty file is a valid policy, but one that has become empty is a write that failed.
    pub(crate) fn refuse_emptied(&self, before: &Snapshot) -> Result<(), PolicyError> {
        for (path, content) in &self.0 {
            if *content == Content::Empty
                && matches!(before.0.get(path), Some(Content::Text { .. }))
            {
                let problem = Problem::error("has become empty")
                    .suggesting(Some("if that is meant, put a comment in it"));
                return Err(problem.in_file(path, None).into());
            }
        }
        Ok(())
    }
}
