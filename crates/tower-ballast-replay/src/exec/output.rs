//! Following an attempt's logs while it runs, wherever it runs.

use std::{
    fs::File,
    io::{Read, Seek, SeekFrom},
    path::PathBuf,
    time::Duration,
};

use super::Attempt;
use crate::text::printable;

const POLL: Duration = Duration::from_millis(50);
/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: u64 = 64 << 10;

pub(crate) type Listener = dyn Fn(&Attempt, &str) + Send + Sync;

/// Does `work`, and meanwhile gives `listener` each line of the attempt's logs.
pub(crate) async fn follow<T>(
    attempt: &Attempt,
    listener: &Listener,
    work: impl Future<Output = T>,
) -> T {
    let mut logs = [attempt.stdout(), attempt.stderr()].map(|path| Log { path, passed: 0 });
    let mut work = std::pin::pin!(work);
    loop {
        let ended = tokio::time::timeout(POLL, &mut work).await.ok();
        for log in &mut logs {
            // What is written from now on waits, so that a flood cannot hold off a timeout.
            let size = log.path.metadata().map_or(0, |found| found.len());
            while log.passed < size
                && let Some(lines) = log.next_lines(ended.is_some())
            {
                lines
                    .lines()
                    .for_each(|line| listener(attempt, &printable(line)));
                tokio::task::yield_now().await;
            }
        }
        if let Some(result) = ended {
            return result;
        }
    }
}

struct Log {
    path: PathBuf,
    passed: u64,
}

impl Log {
    /// Opens the file each time, which is when a network file system looks for news.
    fn next_lines(&mut self, ended: bool) -> Option<String> {
        let (mut file, mut bytes) = (File::open(&self.path).ok()?, Vec::new());
        file.seek(SeekFrom::Start(self.passed)).ok()?;
        file.take(MAX_LINE_BYTES).read_to_end(&mut bytes).ok()?;
        match bytes.iter().rposition(|byte| *byte == b'\n') {
            Some(last) => bytes.truncate(last + 1),
            None if bytes.len() as u64 == MAX_LINE_BYTES || (ended && !bytes.is_empty()) => {}
            None => return None,
        }
        self.passed += bytes.len() as u64;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
