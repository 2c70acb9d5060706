//! The targets that `--check` holds the figures to.

use crate::Figures;
use crate::harness::Scenario;

pub(crate) struct Target {
    measure: &'static str,
    figures: Vec<(&'static str, f64)>,
    at_most: f64,
}

impl Target {
    pub(crate) fn new(
        measure: &'static str,
        figures: impl IntoIterator<Item = (&'static str, f64)>,
        at_most: f64,
    ) -> Self {
        let figures = figures.into_iter().collect();
        Self {
            measure,
            figures,
            at_most,
        }
    }

    /// Our time as a share of the peer's, in every scenario.
    pub(crate) fn time(
        measure: &'static str,
        ours: &Figures,
        peer: &Figures,
        at_most: f64,
    ) -> Self {
        let ratio = |scenario: Scenario| {
            let index = scenario as usize;
            (scenario.name(), ours.nanos[index] / peer.nanos[index])
        };
        Self::new(measure, Scenario::ALL.map(ratio), at_most)
    }

    pub(crate) fn is_met(&self) -> bool {
        self.figures
            .iter()
            .all(|&(_, figure)| figure <= self.at_most)
    }
}

pub(crate) fn print(targets: &[Target]) {
    println!("| Measure | Figures | At most | |\n| --- | --- | --- | --- |");
    for target in targets {
        // Rounded up, so that a miss never reads as the target itself.
        let show = |&(name, figure): &(&str, f64)| {
            format!("{name} {:.2}", (figure * 100.0).ceil() / 100.0)
        };
        let figures: Vec<_> = target.figures.iter().map(show).collect();
        let verdict = if target.is_met() { "met" } else { "MISSED" };
        let Target {
            measure, at_most, ..
        } = target;
        println!(
            "| {measure} | {} | {at_most:.1} | {verdict} |",
            figures.join(", ")
        );
    }
}
