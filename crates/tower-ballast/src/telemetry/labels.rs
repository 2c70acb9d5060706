//! Keeps the values of a label few and short.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;

use crate::support::{OTHER, clip, lock};

/// How many values one label of one metric takes for one service, besides [`OTHER`].
const MAX_VALUES: usize = 100;

type Handles<T> = HashMap<Box<str>, T, foldhash::fast::RandomState>;

/// The handles of a metric, by the value of one label. Finding one takes no lock.
#[derive(Debug)]
pub(super) struct ByLabel<T> {
    known: ArcSwap<Handles<T>>,
    adding: Mutex<()>,
}

impl<T> Default for ByLabel<T> {
    fn default() -> Self {
        let (known, adding) = Default::default();
        Self { known, adding }
    }
}

impl<T: Clone> ByLabel<T> {
    pub(super) fn is_half_empty(&self) -> bool {
        self.known.load().len() < MAX_VALUES / 2
    }

    /// The handle for `value`. `register` makes a missing one, for the label value that it is given.
    pub(super) fn get(&self, value: &str, register: impl FnOnce(String) -> T) -> T {
        let (value, known) = (clip(value), self.known.load());
        if let Some(handle) = known
            .get(value)
            .or_else(|| known.get(OTHER).filter(|_| known.len() >= MAX_VALUES))
        {
            return handle.clone();
        }
        let _adding = lock(&self.adding);
        let mut known = Handles::clone(&self.known.load());
        let fits = known.len() < MAX_VALUES || known.contains_key(value);
        let value = if fits { value } else { OTHER };
        let handle = known.entry(value.into());
        let handle = handle.or_insert_with(|| register(value.to_owned())).clone();
        self.known.store(Arc::new(known));
        handle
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
        let public_node = |node| crate::Names::new().with_node(node).public_node();
        assert_eq!(public_node("db:5432"), "db:5432");
        assert_eq!(public_node("postgres://me:p@ss@db/x?key=1"), "db/x");
        assert_eq!(public_node("postgres://me:p?ss@db/x"), OTHER);
        assert_eq!(public_node("db?user=a@b&key=1"), OTHER);
    }
}
