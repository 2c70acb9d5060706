//! Reading an attempt's logs with its secrets masked, also while it runs, wherever it runs.

use std::{
    fs::{File, Metadata},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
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
    /// Set for a reading from start to end, during which the runner may replace the file.
    held: Option<File>,
    passed: u64,
    is_mid_line: bool,
    has_secrets: bool,
}

impl<'a> Log<'a> {
    pub(crate) fn new(path: PathBuf, mask: &'a Mask) -> Self {
        Self {
            path,
            mask,
            held: None,
            passed: 0,
            is_mid_line: false,
            has_secrets: false,
        }
    }

    fn metadata(&self) -> io::Result<Metadata> {
        (self.held.as_ref()).map_or_else(|| self.path.metadata(), File::metadata)
    }

    pub(crate) fn size(&self) -> u64 {
        self.metadata().map_or(0, |found| found.len())
    }

    pub(crate) fn gap(&self) -> Option<Range<u64>> {
        log_limit::gap(&self.path, &self.metadata().ok()?)
    }

    /// Opens a file that is not held each time, which is when a network file system looks for news.
    fn read(&self, from: u64, limit: usize) -> io::Result<Vec<u8>> {
        let mut file =
            (self.held.as_ref()).map_or_else(|| File::open(&self.path), File::try_clone)?;
        let mut bytes = Vec::new();
        file.seek(SeekFrom::Start(from))?;
        file.take(limit as u64).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// The next whole lines. Once the log has `ended`, also a last one that is not whole.
    fn next_lines(&mut self, ended: bool) -> io::Result<Option<Vec<u8>>> {
        // A little more is read, so that a secret is seen whole where a long line is cut.
        let bytes = self.read(self.passed, MAX_LINE_BYTES + self.mask.reach())?;
        // After the read, since a hole that has reached these bytes may have split a secret.
        if let Some(gap) = self.gap().filter(|gap| gap.contains(&self.passed)) {
            return self.skip_to(gap.end).map(Some);
        }
        let most = bytes.len().min(MAX_LINE_BYTES);
        let end = match bytes[..most].iter().rposition(|byte| *byte == b'\n') {
            Some(last) => last + 1,
            None if bytes.len() == MAX_LINE_BYTES + self.mask.reach() || (ended && most > 0) => {
                most
            }
            None => return Ok(None),
        };
        let (masked, taken) = self.mask.bytes(&bytes, end);
        self.has_secrets |= masked != bytes[..taken];
        self.is_mid_line = !masked.ends_with(b"\n");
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
        let line_break = if std::mem::take(&mut self.is_mid_line) {
            "\n"
        } else {
            ""
        };
        Ok(format!("{line_break}[ballast: {left_out} bytes of this log are left out]\n").into())
    }

    /// Hands all that it has now to `take`, some lines at a time. A missing log is empty.
    pub(crate) fn each(&mut self, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
        (self.held, self.passed) = (File::open(&self.path).ok(), 0);
        let (mut size, mut has_skipped) = (self.size(), false);
        while self.passed < size {
            // The end that was there at the start may be in the gap by now.
            if !has_skipped && self.gap().is_some_and(|gap| gap.contains(&self.passed)) {
                (size, has_skipped) = (self.size(), true);
            }
            match self.next_lines(true)? {
                Some(lines) => take(&lines)?,
                None => break,
            }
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
        let had_gap = self.gap().is_some();
        if !had_gap {
            self.each(|_| Ok(()))?;
        }
        if had_gap || self.has_secrets {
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
        assert_eq!(log.gap(), None);
        File::create(log_limit::marker(&path)).unwrap();
        assert!(log.gap().is_some());
    }

    #[test]
    fn a_slow_reader_gets_the_end_of_a_log_that_grows_and_is_then_replaced() {
        let (folder, mask) = (tempfile::tempdir().unwrap(), Mask::new([].into_iter()));
        let path = folder.path().join("stdout.log");
        let mut file = File::create(&path).unwrap();
        file.set_len(300 << 20).unwrap();
        let (mut notes, mut last) = (0, Vec::new());
        let read = Log::new(path.clone(), &mask).each(|lines| {
            if last.is_empty() {
                file.seek(SeekFrom::Start(1 << 30))?;
                file.write_all(b"the end\n")?;
                tempfile::NamedTempFile::new_in(folder.path())?.persist(&path)?;
            }
            notes += usize::from(lines.starts_with(b"\n[ballast: "));
            lines.clone_into(&mut last);
            Ok(())
        });
        read.unwrap();
        assert!(notes == 1 && last.ends_with(b"the end\n"));
    }
}
