//! Keeps the values of a label few and short.

use std::hash::BuildHasher;
use std::sync::{Mutex, OnceLock};

use foldhash::fast::FixedState;

use crate::support::{OTHER, clip, lock};

/// How many values one label of one metric takes for one service, besides [`OTHER`].
const MAX_VALUES: usize = 100;

/// More than [`MAX_VALUES`], so that every search meets an empty one.
const SLOTS: usize = 128;

type Slot<T> = OnceLock<Box<(String, T)>>;

/// The handles of a metric, by the value of one label. It only grows, so finding one writes nothing.
#[derive(Debug)]
pub(super) struct ByLabel<T> {
    /// A hash table with linear probing.
    slots: [Slot<T>; SLOTS],
    /// Locked while a slot is filled.
    filled: Mutex<usize>,
    other: OnceLock<T>,
}

impl<T> Default for ByLabel<T> {
    fn default() -> Self {
        Self {
            slots: [const { OnceLock::new() }; _],
            filled: Mutex::new(0),
            other: OnceLock::new(),
        }
    }
}

impl<T> ByLabel<T> {
    /// The handle for `value`. `register` makes a missing one, for the label value that it is given.
    #[inline]
    pub(super) fn get(&self, value: &str, register: impl FnOnce(String) -> T) -> &T {
        let value = clip(value);
        match self.slot_of(value).get().filter(|entry| entry.0 == value) {
            Some(entry) => &entry.1,
            None => self.add(value, register),
        }
    }

    #[cold]
    fn add(&self, value: &str, register: impl FnOnce(String) -> T) -> &T {
        // The table is full, and so final.
        if let Some(other) = self.other.get() {
            return self.slot_of(value).get().map_or(other, |entry| &entry.1);
        }
        let mut filled = lock(&self.filled);
        let slot = self.slot_of(value);
        if slot.get().is_none() && *filled == MAX_VALUES {
            return self.other.get_or_init(|| register(OTHER.to_owned()));
        }
        let entry = slot.get_or_init(|| {
            *filled += 1;
            Box::new((value.to_owned(), register(value.to_owned())))
        });
        &entry.1
    }

    /// The slot that holds `value`, or the one that would.
    #[inline]
    fn slot_of(&self, value: &str) -> &Slot<T> {
        let mut at = FixedState::default().hash_one(value) as usize % SLOTS;
        while self.slots[at].get().is_some_and(|entry| entry.0 != value) {
            at = (at + 1) % SLOTS;
        }
        &self.slots[at]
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
