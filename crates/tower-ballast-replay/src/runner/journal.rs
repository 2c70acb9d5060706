//! Storing a run's events. Those that arrive during one commit share the next.

use std::{
    fs::File,
    io::Write,
    sync::{Mutex, MutexGuard, PoisonError},
};

use serde_json::Value;

use super::session::Session;
use crate::{
    Progress,
    blobs::to_json,
    error::{At, Error, Result},
    provenance::lineage,
    record::{Entry, Event},
};

pub(super) struct Journal {
    waiting: Mutex<Waiting>,
    /// How many commits have been made, or else why one failed. It is held across a commit, so that
    /// the journal and the record agree on the order.
    committed: tokio::sync::Mutex<Result<u64>>,
}

/// The entries of the next commit, and how many commits come before it.
#[derive(Default)]
struct Waiting {
    entries: Vec<Entry>,
    turn: u64,
}

impl Journal {
    pub(super) fn new() -> Self {
        Self {
            waiting: Mutex::default(),
            committed: tokio::sync::Mutex::new(Ok(0)),
        }
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds to the next commit, and gives its turn.
    fn add(&self, events: Vec<Event>) -> u64 {
        let mut waiting = self.waiting();
        waiting.entries.extend(events.into_iter().map(Entry::now));
        waiting.turn
    }

    fn take(&self) -> Vec<Entry> {
        let mut waiting = self.waiting();
        waiting.turn += 1;
        std::mem::take(&mut waiting.entries)
    }
}

impl Session<'_> {
    /// Returns once the events are durable, together with their lineage. On failure none is stored.
    pub(super) async fn note(&self, events: impl Into<Vec<Event>>) -> Result<()> {
        let turn = self.journal.add(events.into());
        let mut committed = self.journal.committed.lock().await;
        if committed.clone()? == turn {
            // It stays so if this future is dropped, since the record is then ahead of the journal.
            *committed = Err(Error::unavailable("a write to its journal was cut short"));
            *committed = self.commit(self.journal.take()).await.map(|()| turn + 1);
        }
        committed.clone().map(drop)
    }

    async fn commit(&self, entries: Vec<Entry>) -> Result<()> {
        let (mut stored, mut emitted) = (Vec::new(), Vec::new());
        let (first, state, send) = {
            let mut record = self.record();
            let first = record.entries.len();
            for entry in entries {
                if let Event::Moved(next) = entry.event
                    && !record.state.may_move_to(next)
                {
                    return Err(Error::refused(format_args!(
                        "it cannot move from {} to {next}",
                        record.state
                    )));
                }
                stored.push(to_json(&entry));
                // If the write fails, so does the session, and this record is never used again.
                record.apply(entry);
                emitted.extend(lineage::latest(&record).iter().map(Value::to_string));
            }
            (first, record.state.to_string(), record.sends_lineage)
        };
        let messages = emitted
            .iter()
            .filter(|_| send)
            .map(|event| super::delivery::message(&self.id, event))
            .collect();
        // The file comes first, so that a run which the store calls complete has all of its lineage.
        // After a crash in between, the next runner cuts it back.
        let written = self.write_lineage(&emitted)?;
        let runs = &self.runner.runs;
        let appended = runs
            .append(&self.lease, first, &stored, &state, messages)
            .await;
        if !matches!(appended, Ok(true)) {
            let _ = written.map(|(file, length)| file.set_len(length));
            return Err(appended.map_or_else(Error::from, |_| self.lost()));
        }
        if let Some(observer) = &self.runner.observer {
            let record = self.record();
            let news = record.entries[first..]
                .iter()
                .filter(|entry| entry.event.is_news());
            news.for_each(|entry| {
                observer(&Progress {
                    record: &record,
                    event: &entry.event,
                })
            });
        }
        Ok(())
    }

    /// Gives the file and its length before, if there was anything to write.
    fn write_lineage(&self, events: &[String]) -> Result<Option<(File, u64)>> {
        let path = self.folder.join(lineage::FILE);
        let lines: String = events.iter().flat_map(|event| [event, "\n"]).collect();
        if lines.is_empty() {
            return Ok(None);
        }
        let mut file = File::options()
            .create(true)
            .append(true)
            .open(&path)
            .at(&path)?;
        let length = file.metadata().at(&path)?.len();
        file.write_all(lines.as_bytes()).at(&path)?;
        Ok(Some((file, length)))
    }
}
