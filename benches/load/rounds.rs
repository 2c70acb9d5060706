//! Times two ways of doing the same work, in interleaved rounds.

use std::process::ExitCode;

/// `cargo test --benches` passes no `--bench`, and only wants to see that a benchmark runs.
pub(crate) fn is_benchmark() -> bool {
    has_flag("--bench")
}

/// Failure, if `--check` was given and a target was missed.
pub(crate) fn verdict(met: bool) -> ExitCode {
    ExitCode::from(u8::from(has_flag("--check") && !met))
}

fn has_flag(flag: &str) -> bool {
    std::env::args().any(|argument| argument == flag)
}

/// Medians over the rounds. The ratio is taken within each, so a noisy spell touches both sides.
pub(crate) struct Comparison {
    pub(crate) base: f64,
    pub(crate) other: f64,
    pub(crate) ratio: f64,
}

/// Each closure does one round's work, and gives its time for one call.
pub(crate) fn compare(
    rounds: usize,
    mut base: impl FnMut() -> f64,
    mut other: impl FnMut() -> f64,
) -> Comparison {
    let _warm_up = (base(), other());
    let take_turns = |round| {
        if round % 2 == 0 {
            (base(), other())
        } else {
            let first = other();
            (base(), first)
        }
    };
    let times: Vec<(f64, f64)> = (0..rounds).map(take_turns).collect();
    let median = |pick: fn(&(f64, f64)) -> f64| {
        let mut picked: Vec<f64> = times.iter().map(pick).collect();
        picked.sort_by(f64::total_cmp);
        picked[picked.len() / 2]
    };
    Comparison {
        base: median(|times| times.0),
        other: median(|times| times.1),
        ratio: median(|times| times.1 / times.0),
    }
}
