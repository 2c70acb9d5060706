//! The targets that `--check` holds the figures to.

use crate::Figures;
use crate::harness::Scenario;

/// Our time as a share of the peer's, in each scenario.
pub(crate) struct Target {
    measure: &'static str,
    ratios: [f64; 2],
    at_most: [f64; 2],
}

impl Target {
    pub(crate) fn new(
        measure: &'static str,
        ours: &Figures,
        peer: &Figures,
        at_most: [f64; 2],
    ) -> Self {
        let ratios = [0, 1].map(|scenario| ours.nanos[scenario] / peer.nanos[scenario]);
        Self {
            measure,
            ratios,
            at_most,
        }
    }

    pub(crate) fn is_met(&self) -> bool {
        self.ratios
            .iter()
            .zip(self.at_most)
            .all(|(ratio, at_most)| *ratio <= at_most)
    }
}

pub(crate) fn print(targets: &[Target]) {
    let scenarios = Scenario::ALL.map(Scenario::name).join(" | ");
    println!("| Measure | {scenarios} |\n| --- | --- | --- |");
    for target in targets {
        print!("| {} |", target.measure);
        for (ratio, at_most) in target.ratios.into_iter().zip(target.at_most) {
            let verdict = if ratio <= at_most { "met" } else { "MISSED" };
            // Rounded up, so that a miss never reads as the target itself.
            print!(
                " {:.2}, target {at_most:.1} {verdict} |",
                (ratio * 100.0).ceil() / 100.0
            );
        }
        println!();
    }
}
