//! The catalog of failure codes, read from `transient_errors.json`.

use std::cmp::Reverse;
use std::sync::LazyLock;

use foldhash::HashMap;
use serde::Deserialize;
use smallvec::SmallVec;

use super::{Category, Effect};

/// What the catalog knows about a code, or about every code that a glob matches.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Entry {
    pub(super) code: String,
    pub(super) category: Category,
    pub(super) effect: Effect,
    /// The failure itself shows that the backend will not do the work twice.
    #[serde(default)]
    pub(super) repeatable: bool,
    /// Although it is the client's error, it does not say how the work ended.
    #[serde(default)]
    pub(super) inconclusive: bool,
    /// The account at this provider cannot pay for the request, and one at another may.
    #[serde(default)]
    pub(super) quota: bool,
    #[serde(skip)]
    pub(super) transient: bool,
}

#[derive(Deserialize)]
struct File {
    transient: Vec<Entry>,
    permanent: Vec<Entry>,
}

/// The entries, in the order in which they are searched.
struct Catalog {
    /// By code, in lower case.
    exact: HashMap<Vec<u8>, Entry>,
    /// From the longest down, so that the most specific is found first. Each has the length of the
    /// text before its first `*`.
    globs: Vec<(usize, Entry)>,
}

static CATALOG: LazyLock<Catalog> = LazyLock::new(|| {
    let file: File = serde_json::from_str(include_str!("transient_errors.json"))
        .expect("the built-in catalog is valid");
    let transient = file.transient.into_iter().map(|entry| Entry {
        transient: true,
        ..entry
    });
    let (mut exact, mut globs) = (HashMap::default(), Vec::new());
    for entry in transient.chain(file.permanent) {
        match entry.code.find('*') {
            Some(prefix) => globs.push((prefix, entry)),
            None => {
                let twin = exact.insert(entry.code.to_ascii_lowercase().into_bytes(), entry);
                assert!(twin.is_none(), "the built-in catalog lists {twin:?} twice");
            }
        }
    }
    globs.sort_by_key(|(_, entry)| Reverse(entry.code.len()));
    Catalog { exact, globs }
});

/// The entry that names this very code, in any letter case.
pub(super) fn exact(code: &str) -> Option<&'static Entry> {
    let mut code = SmallVec::<[u8; 64]>::from_slice(code.as_bytes());
    code.make_ascii_lowercase();
    CATALOG.exact.get(&*code)
}

pub(super) fn look_up(code: &str) -> Option<&'static Entry> {
    let matches = |(prefix, entry): &&(usize, Entry)| {
        let start = code.get(..*prefix);
        start.is_some_and(|start| start.eq_ignore_ascii_case(&entry.code[..*prefix]))
            && code_matches(&entry.code, code)
    };
    exact(code).or_else(|| Some(&CATALOG.globs.iter().find(matches)?.1))
}

/// Matches a code against a pattern in which `*` stands for any text, ignoring letter case.
pub(crate) fn code_matches(pattern: &str, code: &str) -> bool {
    let Some((first, others)) = pattern.split_once('*') else {
        return pattern.eq_ignore_ascii_case(code);
    };
    let (middle, last) = others.rsplit_once('*').unwrap_or(("", others));
    let code = code.as_bytes();
    let Some(middle_len) = code.len().checked_sub(first.len() + last.len()) else {
        return false;
    };
    let (start, rest) = code.split_at(first.len());
    let (mut rest, end) = rest.split_at(middle_len);
    for piece in middle.split('*').filter(|piece| !piece.is_empty()) {
        let mut windows = rest.windows(piece.len());
        match windows.position(|window| window.eq_ignore_ascii_case(piece.as_bytes())) {
            Some(at) => rest = &rest[at + piece.len()..],
            None => return false,
        }
    }
    start.eq_ignore_ascii_case(first.as_bytes()) && end.eq_ignore_ascii_case(last.as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exact_code_outranks_a_glob() {
        let transient = |code| look_up(code).map(|entry| entry.transient);
        assert_eq!(
            transient("Neo.TransientError.Transaction.DeadlockDetected"),
            Some(true)
        );
        assert_eq!(
            transient("Neo.TransientError.Transaction.Terminated"),
            Some(false)
        );
        assert_eq!(transient("HTTP_503"), Some(true));
        assert_eq!(transient("http_505"), Some(false));
        assert_eq!(transient("something else"), None);
    }

    #[test]
    fn globs_match_in_any_letter_case() {
        assert!(code_matches("http_5*", "HTTP_503"));
        assert!(code_matches("*", ""));
        assert!(code_matches(
            "Neo.*.Transaction.*ed",
            "Neo.X.Transaction.Terminated"
        ));
        assert!(!code_matches(
            "Neo.*.Cluster.*",
            "Neo.X.Transaction.Terminated"
        ));
        assert!(!code_matches("ab*ba", "aba"));
        assert!(!code_matches("HTTP_50", "HTTP_503"));
    }

    #[test]
    fn no_code_is_listed_twice() {
        let globs = CATALOG.globs.iter().map(|(_, entry)| entry);
        let mut codes: Vec<_> = (CATALOG.exact.values().chain(globs))
            .map(|entry| entry.code.to_lowercase())
            .collect();
        codes.sort();
        assert_eq!(codes.windows(2).find(|pair| pair[0] == pair[1]), None);
    }
}
