//! Counts events in the call that raises them, so that none is ever missed.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::RunSummary;
use crate::event::{EventKind, Side};
use crate::support::lock;

const MAX_RUNS: usize = 10_000;
const MAX_RUN_ID: usize = 1024;

/// Exact counts of what the layers did since it was made, in all and for each run id.
///
/// Made by [`Policies::tally`](crate::Policies::tally) or [`Events::tally`](crate::Events::tally).
/// Counting stops when the last clone is dropped.
#[derive(Clone, Debug)]
pub struct Tally(Arc<Mutex<Counts>>);

#[derive(Debug)]
struct Counts {
    total: RunSummary,
    runs: BTreeMap<Box<str>, RunSummary>,
    /// A run found no room, so one that is not listed may still have had events.
    overflowed: bool,
}

impl Tally {
    /// The summary of every call, with or without a run id, under the name `pipeline_id`.
    pub fn total(&self, pipeline_id: &str) -> RunSummary {
        let mut total = lock(&self.0).total.clone();
        total.pipeline_id = pipeline_id.to_owned();
        total
    }

    /// The summary of the calls made under [`Context::with_run_id`](crate::Context::with_run_id).
    ///
    /// A tally has room for 10,000 runs with ids of up to 1,024 bytes. For any other run this is
    /// `None`, never a count that is too low.
    pub fn run(&self, run_id: &str) -> Option<RunSummary> {
        let counts = lock(&self.0);
        let was_quiet = !counts.overflowed && run_id.len() <= MAX_RUN_ID;
        let listed = counts.runs.get(run_id).cloned();
        listed.or_else(|| was_quiet.then(|| RunSummary::new(run_id)))
    }

    /// The summary of each run that had an event, in order of id.
    pub fn runs(&self) -> Vec<RunSummary> {
        lock(&self.0).runs.values().cloned().collect()
    }
}

impl Counts {
    fn run_mut(&mut self, run_id: &str) -> Option<&mut RunSummary> {
        if run_id.len() <= MAX_RUN_ID && !self.runs.contains_key(run_id) {
            if self.runs.len() < MAX_RUNS {
                self.runs.insert(run_id.into(), RunSummary::new(run_id));
            } else {
                self.overflowed = true;
            }
        }
        self.runs.get_mut(run_id)
    }
}

/// The tallies that listen to one family of [`Events`](crate::Events).
#[derive(Debug, Default)]
pub(crate) struct Tallies(Mutex<Vec<Weak<Mutex<Counts>>>>);

impl Tallies {
    pub(crate) fn start(&self) -> Tally {
        let counts = Arc::new(Mutex::new(Counts {
            total: RunSummary::new(""),
            runs: BTreeMap::new(),
            overflowed: false,
        }));
        let mut tallies = lock(&self.0);
        tallies.retain(|tally| tally.strong_count() > 0);
        tallies.push(Arc::downgrade(&counts));
        Tally(counts)
    }

    pub(crate) fn add(&self, service: &str, side: Side, run_id: Option<&str>, kind: &EventKind) {
        for counts in lock(&self.0).iter().filter_map(Weak::upgrade) {
            let mut counts = lock(&counts);
            counts.total.add(service, side, kind);
            if let Some(run) = run_id.and_then(|run_id| counts.run_mut(run_id)) {
                run.add(service, side, kind);
            }
        }
    }
}
