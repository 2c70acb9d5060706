//! A log that never makes its writer wait: what its reader has no room for is dropped and counted.

use std::io::{self, Write};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use crate::lock;

const MAX_QUEUED_BYTES: usize = 1 << 20;
/// After a write, lines gather for this long, or until there are `BATCH_BYTES` of them. Waking the
/// writer for each line would cost half as much as the request.
const BATCH_TIME: Duration = Duration::from_millis(10);
const BATCH_BYTES: usize = MAX_QUEUED_BYTES / 8;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// A log that drops lines when its reader falls 1 MiB behind, so that no writer waits.
///
/// Each `write` is one whole line. Clones share the queue.
#[derive(Clone, Debug)]
pub struct LogQueue(Arc<(Mutex<State>, Condvar)>);

#[derive(Debug, Default)]
struct State {
    queued: Vec<u8>,
    is_writing: bool,
    /// The writer is asleep, and wants to be woken once this many bytes are queued.
    wake_at: Option<usize>,
    dropped: u64,
}

impl LogQueue {
    /// Starts the thread that writes to `sink`, for as long as the process lasts.
    pub fn start(name: &'static str, sink: impl Write + Send + 'static) -> io::Result<Self> {
        let queue = LogQueue(Arc::default());
        let drained = queue.clone();
        let thread = std::thread::Builder::new().name(name.to_owned());
        thread.spawn(move || drained.drain(name, sink))?;
        Ok(queue)
    }

    pub(crate) fn push(&self, line: &[u8]) {
        let (state, changed) = &*self.0;
        let mut state = lock(state);
        if state.queued.len() + line.len() > MAX_QUEUED_BYTES {
            state.dropped += 1;
            return;
        }
        state.queued.extend_from_slice(line);
        let queued = state.queued.len();
        if state.wake_at.take_if(|bytes| queued >= *bytes).is_some() {
            changed.notify_all();
        }
    }

    /// Adds a line.
    pub fn say(&self, line: impl std::fmt::Display) {
        self.push(format!("{line}\n").as_bytes());
    }

    /// Waits briefly for what is queued to be written.
    pub fn finish(&self) {
        let (state, changed) = &*self.0;
        let is_busy = |state: &mut State| state.is_writing || !state.queued.is_empty();
        drop(changed.wait_timeout_while(lock(state), FLUSH_TIMEOUT, is_busy));
    }

    fn drain(&self, name: &str, mut sink: impl Write) {
        let (state, changed) = &*self.0;
        let (mut batch, mut was_failing) = (Vec::new(), false);
        loop {
            let mut idle = lock(state);
            idle.is_writing = false;
            changed.notify_all();
            idle.wake_at = Some(BATCH_BYTES);
            let is_short = |state: &mut State| state.queued.len() < BATCH_BYTES;
            let gathered = changed.wait_timeout_while(idle, BATCH_TIME, is_short);
            let (mut idle, _) = gathered.unwrap_or_else(PoisonError::into_inner);
            idle.wake_at = Some(1);
            let waited = changed.wait_while(idle, |state| state.queued.is_empty());
            let mut state = waited.unwrap_or_else(PoisonError::into_inner);
            state.wake_at = None;
            std::mem::swap(&mut state.queued, &mut batch);
            state.is_writing = true;
            let dropped = std::mem::take(&mut state.dropped);
            drop(state);

            let written = sink.write_all(&batch).and_then(|()| sink.flush());
            batch.clear();
            if let (Err(error), false) = (&written, was_failing) {
                tracing::warn!(%error, "cannot write the {name}");
            }
            was_failing = written.is_err();
            if dropped > 0 {
                tracing::warn!(
                    lines = dropped,
                    "the {name} was not read in time, and lost lines"
                );
            }
        }
    }
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
