//! An operation's `match`: which requests it applies to.

mod choice;
mod glob;
mod readings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

#[cfg(feature = "http-core")]
pub(crate) use self::choice::{Choice, Lacks};
use super::key::{Key, Kind};
use super::problem::Problem;
use super::suggest::did_you_mean;
use super::values::Values;

pub(crate) const MATCH_KEYS: &[Key] = &[
    Key {
        name: "method",
        doc: "The request's method is this, or one of these.",
        kind: Kind::List(&Kind::Method),
        default: None,
        optional: false,
    },
    Key {
        name: "path",
        doc: "The request's path fits this, or one of these. `*` stays within a segment; `**` crosses them.",
        kind: Kind::List(&Kind::PathGlob),
        default: None,
        optional: false,
    },
];

const USUAL_METHODS: [&str; 10] = [
    "GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "TRACE", "CONNECT", "QUERY",
];

/// An empty list matches anything.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) struct Matcher {
    #[serde(rename = "method")]
    methods: Vec<String>,
    #[serde(rename = "path")]
    paths: Vec<String>,
    /// `paths`, and their usual spellings.
    #[serde(skip)]
    globs: Vec<String>,
}

/// How well a request fits a [`Matcher`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fit {
    No,
    /// Only for a server that ignores letter case or a final slash.
    Loose,
    Exact,
}

impl Matcher {
    pub(super) fn new(values: &Values) -> Self {
        let paths: Vec<String> = values.get("path").unwrap_or_default();
        let respelled = paths.iter().map(|path| readings::usual_escapes(path));
        let respelled = respelled.filter(|glob| !paths.contains(glob));
        Matcher {
            methods: values.get("method").unwrap_or_default(),
            globs: paths.iter().cloned().chain(respelled).collect(),
            paths,
        }
    }

    /// `path` is without the query. Allocates nothing.
    fn fit(&self, method: &str, path: &str) -> Fit {
        if !self.matches_method(method) {
            return Fit::No;
        }
        self.fit_path(path)
    }

    fn fit_path(&self, path: &str) -> Fit {
        let fit = |glob: &String| {
            if glob::fits_in_any_case(glob, path) {
                return if glob::fits(glob, path) {
                    Fit::Exact
                } else {
                    Fit::Loose
                };
            }
            let trimmed = (glob.strip_suffix('/'), path.strip_suffix('/'));
            let loose = match trimmed {
                (Some(glob), None) => glob::fits_in_any_case(glob, path),
                (None, Some(path)) => glob::fits_in_any_case(glob, path),
                _ => false,
            };
            if loose { Fit::Loose } else { Fit::No }
        };
        self.globs.iter().map(fit).max().unwrap_or(Fit::Exact)
    }

    fn matches_method(&self, method: &str) -> bool {
        self.methods.is_empty()
            || self
                .methods
                .iter()
                .any(|known| known.eq_ignore_ascii_case(method))
    }

    /// Whether `self` leaves out a `method` or a `path` that `before` had.
    pub(super) fn omits_part_of(&self, before: &Matcher) -> bool {
        (self.methods.is_empty() && !before.methods.is_empty())
            || (self.paths.is_empty() && !before.paths.is_empty())
    }

    /// `false` only where the methods, or the paths up to their first wildcard, rule out a request
    /// that fits both.
    pub(super) fn may_overlap(&self, other: &Matcher) -> bool {
        let paths_may_meet = |a: &String, b: &String| match (a.split_once('*'), b.split_once('*')) {
            (None, _) => other.fit_path(a) != Fit::No,
            (_, None) => self.fit_path(b) != Fit::No,
            (Some((a, _)), Some((b, _))) => {
                (a.bytes().zip(b.bytes())).all(|(a, b)| a.eq_ignore_ascii_case(&b))
            }
        };
        let share_a_method =
            self.methods.is_empty() || self.methods.iter().any(|it| other.matches_method(it));
        let share_a_path = self.globs.is_empty()
            || other.globs.is_empty()
            || (self.globs.iter()).any(|a| other.globs.iter().any(|b| paths_may_meet(a, b)));
        share_a_method && share_a_path
    }

    /// The places in `earlier` of the matchers that between them take every request of this one.
    /// `None` if they leave it any.
    pub(super) fn hidden_by(&self, earlier: &[&Matcher]) -> Option<BTreeSet<usize>> {
        let globs = earlier.iter().flat_map(|matcher| &matcher.globs);
        let deepest = globs.map(|glob| glob.matches('/').count()).max();
        let or_any = |list: &[String], any: &str| match list {
            [] => vec![any.to_owned()],
            list => list.to_vec(),
        };
        let mut takers = BTreeSet::new();
        for method in or_any(&self.methods, glob::UNNAMED) {
            let mut is_taken = |path: &str| {
                let takes = |matcher: &&Matcher| matcher.fit(&method, path) == Fit::Exact;
                let taker = earlier.iter().position(takes);
                takers.extend(taker);
                taker.is_some()
            };
            for path in or_any(&self.paths, "/**") {
                if !glob::every_example(&path, deepest.unwrap_or(0), &mut is_taken) {
                    return None;
                }
            }
        }
        Some(takers)
    }

    /// What is valid but probably a slip: a method that is nearly a usual one, or a path in another
    /// tool's pattern language.
    pub(super) fn doubts(&self) -> impl Iterator<Item = Problem> {
        let unusual = self
            .methods
            .iter()
            .filter(|method| !USUAL_METHODS.contains(&method.as_str()));
        let methods = unusual.filter_map(|method| {
            let suggestion = did_you_mean(method, USUAL_METHODS)?;
            Some(
                Problem::warning(format!("{method} is not a usual method"))
                    .suggesting(Some(suggestion)),
            )
        });
        let paths = self.paths.iter().filter_map(|path| {
            let mark = path.chars().find(|c| "<>[]^|\\`".contains(*c))?;
            let problem = Problem::warning(format!(
                "{path} matches only a path that holds `{mark}` itself"
            ));
            Some(problem.suggesting(Some("`*` and `**` are the only wildcards")))
        });
        methods.chain(paths)
    }
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(format!("{} {}", self.methods.join(","), self.paths.join(" ")).trim())
    }
}
