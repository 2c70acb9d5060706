//! Where a set was loaded from, and whether anything there has changed.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;

use super::environment::Environment;
use super::files;
use super::problem::{PolicyError, Problem, Problems};
use super::set::{PolicySet, file_paths};

#[derive(Clone, Debug)]
pub(crate) struct Origin {
    pub(crate) path: PathBuf,
    pub(super) environment: Environment,
}

/// What each file held at one moment. Contents are compared, not times or inodes, so it makes no
/// difference how a file came to change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Snapshot(BTreeMap<PathBuf, Content>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Content {
    Unreadable,
    Empty,
    Hash(u64),
}

impl Origin {
    pub(crate) fn load(&self) -> Result<PolicySet, PolicyError> {
        PolicySet::load_with(&self.path, &self.environment)
    }

    /// The files that loading would read now, and the rules files that `set` names.
    pub(crate) fn snapshot(&self, set: &PolicySet) -> Snapshot {
        let policies = files::list(&self.path).unwrap_or_else(|_| file_paths(&self.path));
        let settings = set.iter().flat_map(|policy| {
            policy
                .operations
                .iter()
                .map(|operation| &operation.settings)
                .chain([&policy.base])
        });
        let rules = settings.filter_map(|settings| settings.governance.as_ref()?.rules.clone());
        let mut contents = BTreeMap::new();
        for path in policies.into_iter().chain(rules) {
            contents.entry(path).or_insert_with_key(|path| {
                match files::read(path, &mut Problems::default()) {
                    None => Content::Unreadable,
                    Some(text) if text.is_empty() => Content::Empty,
                    Some(text) => {
                        let mut hasher = DefaultHasher::new();
                        text.hash(&mut hasher);
                        Content::Hash(hasher.finish())
                    }
                }
            });
        }
        Snapshot(contents)
    }
}

impl Snapshot {
    /// An empty file is a valid policy, but one that has become empty is a write that failed.
    pub(crate) fn refuse_emptied(&self, before: &Snapshot) -> Result<(), PolicyError> {
        for (path, content) in &self.0 {
            if *content == Content::Empty && matches!(before.0.get(path), Some(Content::Hash(_))) {
                let problem = Problem::error("has become empty")
                    .suggesting(Some("if that is meant, put a comment in it"));
                return Err(problem.in_file(path, None).into());
            }
        }
        Ok(())
    }
}
