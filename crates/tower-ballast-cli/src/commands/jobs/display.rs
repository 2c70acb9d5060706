//! Progress on standard error: a line for each event and, on a terminal, a bar beneath them.

use std::{fmt, io::Write, time::Duration};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tower_ballast_replay::Progress;

#[derive(Clone)]
pub(super) struct Display {
    bar: ProgressBar,
    /// In a backfill, the parameter whose values the bar counts.
    each: Option<String>,
}

impl Display {
    pub(super) fn of_steps() -> Self {
        Self::new("{msg} [{bar:30}] {pos}/{len} steps, {elapsed}", None)
    }

    pub(super) fn of_partitions(param: &str, count: usize) -> Self {
        let display = Self::new(
            "[{bar:30}] {pos}/{len} partitions, {elapsed}",
            Some(param.into()),
        );
        display.bar.set_length(count as u64);
        display
    }

    fn new(template: &str, each: Option<String>) -> Self {
        let style =
            ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
        let bar = ProgressBar::hidden().with_style(style.progress_chars("=> "));
        Self { bar, each }
    }

    pub(super) fn show_bar(&self) {
        self.bar.set_draw_target(ProgressDrawTarget::stderr());
        self.bar.enable_steady_tick(Duration::from_secs(1));
    }

    pub(super) fn clear(&self) {
        self.bar.finish_and_clear();
    }

    pub(super) fn event(&self, progress: &Progress<'_>) {
        if let Some(name) = &self.each {
            let value = progress.param(name).unwrap_or_default().escape_debug();
            return self.line(format_args!("{name}={value}: {progress}"));
        }
        let (finished, all) = progress.steps();
        self.bar.set_length(all as u64);
        self.bar.set_position(finished as u64);
        self.bar.set_message(progress.state().to_string());
        self.line(progress);
    }

    pub(super) fn partition_ended(&self) {
        self.bar.inc(1);
    }

    pub(super) fn line(&self, text: impl fmt::Display) {
        let line = format!("{text}\n");
        // A closed standard error must not end the run.
        let _ = self
            .bar
            .suspend(|| std::io::stderr().write_all(line.as_bytes()));
    }
}
