//! Reading an attempt's logs with its secrets masked, also while it runs, wherever it runs.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    time::Duration,
};

use super::{Attempt, log_limit};
use crate::{secrets::Mask, text::printable};

const POLL: Duration = Duration::from_millis(50);
/// A longer line is passed on in pieces.
const MAX_LINE_BYTES: usize = 64 << 10;
/// How much of a log a report shows.
const TAIL_BYTES: usize = 2000;

pub(crate) type Listener = dyn Fn(&Attempt, &str) + Send + Sync;

/// Does `work`, and meanwhile gives `listener` each line of the attempt's logs.
pub(crate) async fn follow<T>(
    attempt: &Attempt,
    mask: &Mask,
    listener: &Listener,
    work: impl Future<Output = T>,
) -> T {
    let mut logs = [attempt.stdout(), attempt.stderr()].map(|path| Log::new(path, mask));
    let mut work = std::pin::pin!(work);
    loop {
        let ended = tokio::time::timeout(POLL, &mut work).await.ok();
        for log in &mut logs {
            // What is written from now on waits, so that a flood cannot hold off a timeout.
            let size = log.size();
            while log.passed < size
                && let Ok(Some(lines)) = log.next_lines(ended.is_some())
            {
                String::from_utf8_lossy(&lines)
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

pub(crate) struct Log<'a> {
    path: PathBuf,
    mask: &'a Mask,
    passed: u64,
    /// Whether the lines so far differ from the file's.
    is_changed: bool,
}

impl<'a> Log<'a> {
    pub(crate) fn new(path: PathBuf, mask: &'a Mask) -> Self {
        Self {
            path,
            mask,
            passed: 0,
            is_changed: false,
        }
    }

    pub(crate) fn size(&self) -> u64 {
        self.path.metadata().map_or(0, |found| found.len())
    }

    pub(crate) fn has_gap(&self) -> bool {
        log_limit::gap(&self.path).is_some()
    }

    /// Opens the file each time, which is when a network file system looks for news.
    fn read(&self, from: u64, limit: usize) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(&self.path)?, Vec::new());
        file.seek(SeekFrom::Start(from))?;
        file.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The next whole lines. Once the log has `ended`, also a last one that is not whole.
    fn next_lines(&mut self, ended: bool) -> io::Result<Option<Vec<u8>>> {
        if let Some(gap) = log_limit::gap(&self.path).filter(|gap| gap.contains(&self.passed)) {
            return self.skip_to(gap.end).map(Some);
        }
        // A little more is read, so that a secret is seen whole where a long line is cut.
        let bytes = self.read(self.passed, MAX_LINE_BYTES + self.mask.reach())?;
        let most = bytes.len().min(MAX_LINE_BYTES);
        let end = match bytes[..most].iter().rposition(|byte| *byte == b'\n') {
            Some(last) => last + 1,
            None if bytes.len() == MAX_LINE_BYTES + self.mask.reach() || (ended && most > 0) => {
                most
            }
            None => return Ok(None),
        };
        let (masked, taken) = self.mask.bytes(&bytes, end);
        self.is_changed |= masked != bytes[..taken];
        self.passed += taken as u64;
        Ok(Some(masked))
    }

    /// Goes on at the first line after `end`, and gives a line that says so.
    fn skip_to(&mut self, end: u64) -> io::Result<Vec<u8>> {
        // A line may be endless, so a secret that lies across `end` is skipped too.
        let lead = self.mask.reach();
        let from = end - lead as u64;
        let bytes = self.read(from, lead + MAX_LINE_BYTES)?;
        let (_, start) = self.mask.bytes(&bytes, lead.min(bytes.len()));
        let line_end = bytes[start..].iter().position(|byte| *byte == b'\n');
        let next = from + (start + line_end.map_or(0, |at| at + 1)) as u64;
        let left_out = next - std::mem::replace(&mut self.passed, next);
        self.is_changed = true;
        Ok(format!("[ballast: {left_out} bytes of this log are left out]\n").into())
    }

    /// Hands all that it has now to `take`, some lines at a time. A missing log is empty.
    pub(crate) fn each(&mut self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        let size = self.size();
        self.passed = 0;
        while self.passed < size
            && let Some(lines) = self.next_lines(true)?
        {
            take(&lines)?;
        }
        Ok(())
    }

    /// The end of it, as a report shows it.
    pub(crate) fn tail(&self) -> String {
        self.last(TAIL_BYTES).trim_end().to_owned()
    }

    /// About its last `limit` bytes.
    pub(crate) fn last(&self, limit: usize) -> String {
        let (size, most) = (self.size(), limit + self.mask.reach());
        let bytes = self.read(size.saturating_sub(most as u64), most);
        let bytes = bytes.unwrap_or_default();
        // The lead is dropped, along with any secret that starts in it.
        let (_, start) = self.mask.bytes(&bytes, bytes.len().saturating_sub(limit));
        let (masked, _) = self.mask.bytes(&bytes[start..], bytes.len() - start);
        String::from_utf8_lossy(&masked).into_owned()
    }

    /// Masks the file itself, so that it can be shown to whoever does not know the secrets, and
    /// closes its gap.
    pub(crate) fn scrub(&mut self) -> io::Result<()> {
        let had_gap = self.has_gap();
        self.each(|_| Ok(()))?;
        if self.is_changed {
            let folder = self.path.parent().unwrap_or(Path::new("."));
            let mut masked = tempfile::NamedTempFile::new_in(folder)?;
            self.each(|lines| masked.write_all(lines))?;
            masked.as_file().sync_data()?;
            masked.persist(&self.path)?;
        }
        if had_gap {
            std::fs::remove_file(log_limit::marker(&self.path))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_secret_shows_wherever_a_gap_ends() {
        let (secret, folder) = ("SECRET-TOKEN", tempfile::tempdir().unwrap());
        let (mask, path) = (Mask::new([secret].into_iter()), folder.path().join("log"));
        let lead = ".".repeat(mask.reach());
        std::fs::write(&path, format!("{lead}{secret}{lead}{lead}")).unwrap();
        for end in lead.len()..2 * lead.len() + secret.len() {
            let mut log = Log::new(path.clone(), &mask);
            log.skip_to(end as u64).unwrap();
            let shown = String::from_utf8(log.next_lines(true).unwrap().unwrap()).unwrap();
            assert_eq!(shown.replace("[secret]", "").trim_matches('.'), "", "{end}");
        }
    }

    #[test]
    fn a_long_log_that_no_runner_has_cut_is_whole() {
        let (folder, mask) = (tempfile::tempdir().unwrap(), Mask::new([].into_iter()));
        let path = folder.path().join("stdout.log");
        File::create(&path).unwrap().set_len(1 << 30).unwrap();
        let log = Log::new(path.clone(), &mask);
        assert!(!log.has_gap());
        File::create(log_limit::marker(&path)).unwrap();
        assert!(log.has_gap());
    }
}
