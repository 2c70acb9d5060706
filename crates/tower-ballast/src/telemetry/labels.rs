//! Keeps names that come from outside short, few and free of credentials.

use std::collections::HashMap;
use std::sync::{PoisonError, RwLock};

/// How many values one label of one metric takes for one service, besides [`OTHER`].
const MAX_VALUES: usize = 100;
const MAX_BYTES: usize = 256;
/// Stands for every value past the limit. The spelling is OpenTelemetry's.
pub(super) const OTHER: &str = "_OTHER";

pub(super) fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_BYTES)]
}

/// A node's name without user, password or query, in case it was given as a URL.
pub(crate) fn public_node(node: &str) -> &str {
    let end = node.find(['?', '#']).unwrap_or(node.len());
    let start = node.rfind('@').map_or(0, |at| at + 1);
    // With an `@` after a `?`, there is no telling the password from the query.
    clip(node.get(start..end).unwrap_or(OTHER))
}

/// The handles of a metric, by the value of one label.
#[derive(Debug)]
pub(super) struct ByLabel<T>(RwLock<HashMap<Box<str>, T, foldhash::fast::RandomState>>);

impl<T> Default for ByLabel<T> {
    fn default() -> Self {
        Self(RwLock::default())
    }
}

impl<T: Clone> ByLabel<T> {
    /// The handle for `value`. `register` makes a missing one, for the label value that it is given.
    pub(super) fn get(&self, value: &str, register: impl FnOnce(String) -> T) -> T {
        let value = clip(value);
        let admitted = |known: &HashMap<Box<str>, T, _>| {
            let fits = known.len() < MAX_VALUES || known.contains_key(value);
            if fits { value } else { OTHER }
        };
        let known = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let Some(handle) = known.get(admitted(&known)) {
            return handle.clone();
        }
        drop(known);
        let mut known = self.0.write().unwrap_or_else(PoisonError::into_inner);
        let value = admitted(&known);
        let handle = known.entry(value.into());
        handle.or_insert_with(|| register(value.to_owned())).clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_million_values_make_a_hundred_and_one_series() {
        let (series, mut registered) = (ByLabel::default(), 0);
        for n in 0..1_000_000 {
            series.get(&n.to_string(), |label| {
                registered += 1;
                label
            });
        }
        assert_eq!(registered, 101);
        assert_eq!(series.get("99", |label| label), "99");
        assert_eq!(series.get("100", |label| label), OTHER);
    }

    #[test]
    fn a_node_given_as_a_url_loses_its_credentials() {
        assert_eq!(public_node("db:5432"), "db:5432");
        assert_eq!(public_node("postgres://me:p@ss@db/x?key=1"), "db/x");
        assert_eq!(public_node("postgres://me:p?ss@db/x"), OTHER);
        assert_eq!(public_node("db?user=a@b&key=1"), OTHER);
    }
}
