//! The fuzz targets. Each gives any bytes to a parser through the public API, and panics if a promise
//! is broken.

mod jobs;
mod message;
mod policies;
mod replies;
mod requests;
mod stac;
mod stored;

use std::sync::LazyLock;

/// It says whether the input was understood, so that a seed which has gone stale is noticed.
type Target = fn(&[u8]) -> bool;

/// Each has a folder of the same name in `seeds`.
const TARGETS: [(&str, Target); 6] = [
    ("requests", requests::check),
    ("replies", replies::check),
    ("stored", stored::check),
    ("policies", policies::check),
    ("jobs", jobs::check),
    ("stac", stac::check),
];

/// Gives `input` to the target that the variable `FUZZ_TARGET` names.
pub fn check_with_chosen_target(input: &[u8]) {
    static CHOSEN: LazyLock<Target> = LazyLock::new(|| {
        let wanted = std::env::var("FUZZ_TARGET").unwrap_or_default();
        let found = TARGETS.iter().find(|(name, _)| *name == wanted);
        found.expect("FUZZ_TARGET names a folder in fuzz/seeds").1
    });
    CHOSEN(input);
}

/// A runtime of its own for each input, so that a failure needs no earlier one to repeat.
fn on_paused_time<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(work)
}

#[test]
fn every_target_understands_its_seeds() {
    let seeds = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("seeds");
    for (name, check) in TARGETS {
        let files: Vec<_> = seeds.join(name).read_dir().unwrap().collect();
        assert!(!files.is_empty(), "{name} has no seeds");
        for path in files.into_iter().map(|file| file.unwrap().path()) {
            assert!(check(&std::fs::read(&path).unwrap()), "{}", path.display());
        }
    }
}
