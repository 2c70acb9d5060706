//! One item of `governance.restricted`.

use super::into_setting::spelled;
use super::values::{FromValue, Value};

/// A restricted dataset, and one place where it may go.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Restriction {
    /// The dataset's name.
    pub dataset: String,
    /// A host, with or without a port. `None` adds no place.
    pub destination: Option<String>,
}

impl Restriction {
    /// Strict, because a mistyped arrow must not become the name of a dataset that nobody sends.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let word = |text: &str, marks: &str| {
            let text = text.trim();
            let valid = text
                .chars()
                .all(|c| c.is_alphanumeric() || marks.contains(c));
            (valid && !text.is_empty()).then(|| text.to_owned())
        };
        let (dataset, destination) = match text.split_once("->") {
            Some((dataset, destination)) => (dataset, Some(word(destination, "-_.:[]")?)),
            None => (text, None),
        };
        Some(Self {
            dataset: word(dataset, "-_./")?,
            destination,
        })
    }
}

impl FromValue for Restriction {
    fn from_value(value: &Value) -> Option<Self> {
        Self::parse(value.as_text()?)
    }
}

spelled!(&str as Restriction: |restriction| restriction);
spelled!(String as Restriction: |restriction| restriction);
