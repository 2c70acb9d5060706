//! Keeps the values of a label few and short.

use std::hash::BuildHasher;
use std::sync::{Mutex, OnceLock};

use foldhash::fast::FixedState;

use crate::support::{OTHER, clip, is_same, lock};

/// How many values one label of one metric takes for one service, besides [`OTHER`].
const MAX_VALUES: usize = 100;
const BUCKETS: usize = 16;

/// The handles of a metric, by the value of one label. They are never removed, so finding one takes no
/// lock and writes nothing.
#[derive(Debug)]
pub(super) struct ByLabel<T> {
    buckets: [List<T>; BUCKETS],
    /// Made once there is no room for more values.
    other: OnceLock<T>,
    count: Mutex<usize>,
}

type List<T> = OnceLock<Box<Entry<T>>>;

#[derive(Debug)]
struct Entry<T> {
    value: Box<str>,
    handle: T,
    next: List<T>,
}

impl<T> Default for ByLabel<T> {
    fn default() -> Self {
        let (buckets, other, count) = Default::default();
        Self {
            buckets,
            other,
            count,
        }
    }
}

impl<T> ByLabel<T> {
    pub(super) fn is_half_empty(&self) -> bool {
        *lock(&self.count) < MAX_VALUES / 2
    }

    /// The handle for `value`. `register` makes a missing one, for the label value that it is given.
    #[inline]
    pub(super) fn get(&self, value: &str, register: impl FnOnce(String) -> T) -> &T {
        let value = clip(value);
        if let Some(handle) = self.find(value).ok().or_else(|| self.other.get()) {
            return handle;
        }
        std::hint::cold_path();
        let mut count = lock(&self.count);
        match self.find(value) {
            Ok(raced) => raced,
            Err(_) if *count == MAX_VALUES => self.other.get_or_init(|| register(OTHER.to_owned())),
            Err(end) => {
                *count += 1;
                let entry = Box::new(Entry {
                    value: value.into(),
                    handle: register(value.to_owned()),
                    next: List::new(),
                });
                &end.get_or_init(|| entry).handle
            }
        }
    }

    /// The handle for `value`, or else the end of the list that it belongs in.
    #[inline]
    fn find(&self, value: &str) -> Result<&T, &List<T>> {
        let mut list = &self.buckets[FixedState::default().hash_one(value) as usize % BUCKETS];
        while let Some(entry) = list.get() {
            if is_same(entry.value.as_bytes(), value.as_bytes()) {
                return Ok(&entry.handle);
            }
            list = &entry.next;
        }
        Err(list)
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
