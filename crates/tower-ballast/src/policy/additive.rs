//! The lists of rules that a later source adds to, so that it cannot drop a rule by naming another.

use super::restriction::Restriction;
use super::values::{FromValue, Value, Values};

pub(super) const KEYS: [&str; 4] = [
    "governance.require",
    "governance.restricted",
    "governance.rules",
    "retry.never_retry",
];

/// Lets every value of `later` win, but for these lists. Only an empty one lifts what came before.
pub(super) fn apply(values: &mut Values, later: &Values) {
    let sums = KEYS.map(|path| {
        let (before, after) = (values.entry(path)?, later.entry(path)?);
        let (Value::List(before), Value::List(added)) = (&before.value, &after.value) else {
            return None;
        };
        let is_kept = |old: &&Value| !added.iter().any(|new| restates(path, old, new));
        let sum = before.iter().filter(is_kept).chain(added).cloned();
        (!added.is_empty()).then(|| (path, Value::List(sum.collect()), after.source.clone()))
    });
    values.apply(later);
    for (path, sum, source) in sums.into_iter().flatten() {
        values.set(path, sum, source);
    }
}

/// A source that names a dataset gives all of its destinations. Adding them up would let an
/// operation that allows one destination send to the service's others too.
fn restates(path: &str, old: &Value, new: &Value) -> bool {
    let dataset = |item| Restriction::from_value(item).map(|restriction| restriction.dataset);
    old == new || (path == "governance.restricted" && dataset(old) == dataset(new))
}
