//! Reads spans back out of Rotel's log.

use std::collections::HashMap;

use ballast_tests::{Rotel, wait_until};

/// What Rotel printed of one span and its resource, such as `Name` or `retry.tier`.
pub(crate) type Span = HashMap<String, String>;

/// Waits for `count` spans, and expects no more.
pub(crate) fn spans(rotel: &Rotel, count: usize) -> Vec<Span> {
    let mut spans = Vec::new();
    wait_until("the spans arrive", || {
        let log = rotel.log();
        // Rotel may be halfway through a span, so its log has to stand still.
        let read = parse(&log);
        let settled = read.len() >= count && read == spans;
        spans = read;
        settled
    });
    assert_eq!(spans.len(), count, "{spans:#?}");
    spans
}

fn parse(log: &str) -> Vec<Span> {
    let fields = |text: &str| -> Span {
        let pairs = text.lines().filter_map(|line| line.split_once(": "));
        pairs
            .map(|(key, value)| {
                (
                    key.trim_matches([' ', '-', '>']).into(),
                    value.trim().into(),
                )
            })
            .collect()
    };
    let batches = log.split("ResourceSpans #").skip(1).flat_map(|batch| {
        let mut parts = batch.split("\nSpan #").map(fields);
        let resource = parts.next().unwrap_or_default();
        parts.map(move |span| resource.clone().into_iter().chain(span).collect())
    });
    batches.collect()
}

/// The tree under the span `parent`: an indented line of the values of `keys` for each span.
pub(crate) fn tree(spans: &[Span], parent: &str, keys: &[&str]) -> Vec<String> {
    let mut children: Vec<_> = spans
        .iter()
        .filter(|span| span["Parent ID"] == parent)
        .collect();
    children.sort_by_key(|span| span.get("retry.attempt_number"));
    let lines = children.into_iter().flat_map(|span| {
        let values: Vec<_> = keys
            .iter()
            .filter_map(|key| span.get(*key).cloned())
            .collect();
        let below = tree(spans, &span["ID"], keys)
            .into_iter()
            .map(|line| format!("  {line}"));
        [values.join(" ")].into_iter().chain(below)
    });
    lines.collect()
}
