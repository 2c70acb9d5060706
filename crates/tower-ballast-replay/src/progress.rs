use std::fmt;

use crate::{
    record::{Event, Record, State},
    text::one_line,
};

/// Something that has just been stored about a run. `Display` says what, on one line.
#[derive(Debug)]
pub struct Progress<'a> {
    pub(crate) record: &'a Record,
    pub(crate) event: &'a Event,
}

impl Progress<'_> {
    /// The run or replay.
    pub fn run_id(&self) -> &str {
        &self.record.id
    }

    /// The value of one of its parameters.
    pub fn param(&self, name: &str) -> Option<&str> {
        self.record.plan.job.params.get(name).map(String::as_str)
    }

    /// Its state now.
    pub fn state(&self) -> State {
        self.record.state
    }

    /// How many steps have finished, and how many there are.
    pub fn steps(&self) -> (usize, usize) {
        (self.record.finished, self.record.plan.job.steps.len())
    }
}

impl fmt::Display for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.event {
            Event::Started { .. } => write!(f, "working on {}", self.record.id),
            event => f.write_str(&one_line(&event.to_string())),
        }
    }
}
