//! Keeps a log from filling the disk, by giving up its middle. The step itself goes on.
//!
//! A step writes straight to its logs, perhaps on another machine. So while it runs, the middle only
//! becomes a hole in the file, which readers skip. The file is shortened when the attempt has ended.

use std::{
    fs::Metadata,
    io,
    ops::Range,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use super::Attempt;

const MAX_BYTES: u64 = 256 << 20;
/// How much of each end of a longer log is kept.
const KEPT_BYTES: u64 = 100 << 20;
/// How much more stays readable on each side of the hole, for a reader that is on its way there.
#[cfg(target_os = "linux")]
const MARGIN_BYTES: u64 = 16 << 20;
const POLL: Duration = Duration::from_millis(250);

/// Does `work`, and meanwhile keeps the attempt's logs within their limit.
pub(crate) async fn limit_logs<T>(attempt: &Attempt, work: impl Future<Output = T>) -> T {
    let mut work = pin!(work);
    loop {
        let ended = tokio::time::timeout(POLL, &mut work).await.ok();
        for log in [attempt.stdout(), attempt.stderr()] {
            if let Some(middle) = log.metadata().ok().as_ref().and_then(middle) {
                let cut = tokio::task::spawn_blocking(move || cut(&log, middle)).await;
                if let Ok(Err(error)) = cut {
                    tracing::debug!(%error, step = attempt.step(), "cannot cut the step's log yet");
                }
            }
        }
        if let Some(result) = ended {
            return result;
        }
    }
}

/// The part that has been given up of the `file` that was opened at `log`.
pub(super) fn gap(log: &Path, file: &Metadata) -> Option<Range<u64>> {
    // The marker goes when a shorter file takes this one's place.
    let is_replaced = || log.metadata().is_ok_and(|now| now.ino() != file.ino());
    middle(file).filter(|_| marker(log).exists() || is_replaced())
}

/// A file beside a log that has a gap. A long log without one is whole.
pub(super) fn marker(log: &Path) -> PathBuf {
    log.with_extension("cut")
}

fn middle(file: &Metadata) -> Option<Range<u64>> {
    let size = file.len();
    (size > MAX_BYTES).then(|| KEPT_BYTES..size - KEPT_BYTES)
}

fn cut(log: &Path, middle: Range<u64>) -> io::Result<()> {
    std::fs::write(marker(log), "")?;
    free(log, middle)
}

#[cfg(target_os = "linux")]
fn free(log: &Path, middle: Range<u64>) -> io::Result<()> {
    use rustix::fs::{FallocateFlags, fallocate};

    let file = std::fs::File::options().write(true).open(log)?;
    let (start, end) = (middle.start + MARGIN_BYTES, middle.end - MARGIN_BYTES);
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(fallocate(file, punch, start, end - start)?)
}

#[cfg(not(target_os = "linux"))]
fn free(_: &Path, _: Range<u64>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}
