//! A Markdown table with a column for each crate.

use futures_util::future::join_all;

pub(crate) struct Table<'a, S>(&'a [(&'a str, S)]);

impl<'a, S: Copy> Table<'a, S> {
    pub(crate) fn start(title: &str, subjects: &'a [(&'a str, S)]) -> Self {
        let names: Vec<_> = subjects.iter().map(|(name, _)| *name).collect();
        println!("\n| {title} | {} |", names.join(" | "));
        println!("|{}", " --- |".repeat(names.len() + 1));
        Self(subjects)
    }

    pub(crate) async fn row(&self, label: &str, trial: impl AsyncFn(S) -> String) {
        println!("| {label} | {} |", self.cells(trial).await);
    }

    /// Runs the trial on every crate at once.
    pub(crate) async fn cells(&self, trial: impl AsyncFn(S) -> String) -> String {
        let cells = join_all(self.0.iter().map(|(_, subject)| trial(*subject))).await;
        cells.join(" | ")
    }
}
