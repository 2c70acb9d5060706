//! An operation's `match`: which requests it applies to.

use super::key::Key;
use super::kind::Kind;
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
}

impl Matcher {
    pub(super) fn new(values: &Values) -> Self {
        Matcher {
            methods: values.get("method").unwrap_or_default(),
            paths: values.get("path").unwrap_or_default(),
        }
    }

    /// `path` is as it is sent, without the query. Allocates nothing.
    pub(crate) fn matches(&self, method: &str, path: &str) -> bool {
        self.matches_method(method) && self.matches_path(path)
    }

    fn matches_method(&self, method: &str) -> bool {
        self.methods.is_empty()
            || self
                .methods
                .iter()
                .any(|known| known.eq_ignore_ascii_case(method))
    }

    fn matches_path(&self, path: &str) -> bool {
        self.paths.is_empty()
            || self
                .paths
                .iter()
                .any(|glob| fits(glob.as_bytes(), path.as_bytes()))
    }

    /// Whether this plainly takes every request that `later` would.
    pub(super) fn covers(&self, later: &Matcher) -> bool {
        let covers_path = |path: &String| {
            let prefix_of = |glob: &String| {
                glob.strip_suffix("**")
                    .is_some_and(|start| path.starts_with(start))
            };
            self.paths.contains(path)
                || self.paths.iter().any(prefix_of)
                || (!path.contains('*') && self.matches_path(path))
        };
        let methods =
            !later.methods.is_empty() && later.methods.iter().all(|m| self.matches_method(m));
        let paths = !later.paths.is_empty() && later.paths.iter().all(covers_path);
        (self.methods.is_empty() || methods) && (self.paths.is_empty() || paths)
    }

    /// Any token is a method, but one that is nearly a usual one is probably a slip.
    pub(super) fn doubts(&self) -> impl Iterator<Item = Problem> {
        let unusual = self
            .methods
            .iter()
            .filter(|method| !USUAL_METHODS.contains(&method.as_str()));
        unusual.filter_map(|method| {
            let suggestion = did_you_mean(method, USUAL_METHODS)?;
            Some(
                Problem::warning(format!("{method} is not a usual method"))
                    .suggesting(Some(suggestion)),
            )
        })
    }
}

impl std::fmt::Display for Matcher {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(format!("{} {}", self.methods.join(","), self.paths.join(" ")).trim())
    }
}

/// Only the latest `*` and the latest `**` are ever lengthened, so a hostile path cannot make the
/// search exponential.
fn fits(glob: &[u8], path: &[u8]) -> bool {
    let (mut g, mut p) = (0, 0);
    // Where to resume in the glob and in the path; for `**`, also whether it takes whole segments.
    let mut star: Option<(usize, usize)> = None;
    let mut double_star: Option<(usize, usize, bool)> = None;
    while g < glob.len() || p < path.len() {
        if glob[g..].starts_with(b"**") {
            // `/**/` also stands for no segment at all.
            let segments = glob[..g].ends_with(b"/") && glob.get(g + 2) == Some(&b'/');
            g += if segments { 3 } else { 2 };
            (star, double_star) = (None, Some((g, p, segments)));
        } else if glob.get(g) == Some(&b'*') {
            g += 1;
            star = Some((g, p));
        } else if p < path.len() && glob.get(g) == Some(&path[p]) {
            (g, p) = (g + 1, p + 1);
        } else if let Some((resume, from)) = star
            && path.get(from).is_some_and(|byte| *byte != b'/')
        {
            (g, p) = (resume, from + 1);
            star = Some((g, p));
        } else if let Some((resume, from, segments)) = double_star
            && let Some(skipped) = path[from..]
                .iter()
                .position(|byte| !segments || *byte == b'/')
        {
            (g, p) = (resume, from + skipped + 1);
            (star, double_star) = (None, Some((g, p, segments)));
        } else {
            return false;
        }
    }
    true
}
