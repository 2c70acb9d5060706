//! Blocking work on local files, shared with `tower-ballast-replay`. Not public API.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, ScopedJoinHandle};
use std::time::{Duration, SystemTime};

use super::Checksum;
use super::format::Summer;

/// From this size on, a file is worth threads of its own, and worth not copying.
pub(super) const LARGE_BYTES: u64 = 16 << 20;
const BUFFER_BYTES: u64 = 256 << 10;
const BUFFERS_IN_FLIGHT: usize = 8;
const WRITE_BACK_EVERY: Duration = Duration::from_millis(100);
/// Above this many paths, syncing their whole file system is quicker than syncing each.
#[cfg(target_os = "linux")]
const MAX_SINGLE_SYNCS: usize = 64;

/// Whether a file will be synced. A large one then goes to the disk while it is hashed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lasting {
    /// The caller syncs it next.
    Yes,
    /// It may never reach the disk.
    No,
}

/// Reads a file to its end.
pub fn checksum(file: &File, lasting: Lasting) -> io::Result<Checksum> {
    read_into(file, io::sink(), (lasting == Lasting::Yes).then_some(file))
}

/// Makes a copy that shares nothing changeable with `from`, and gives the copy's checksum.
pub fn copy(from: &File, to: &Path, lasting: Lasting) -> io::Result<Checksum> {
    let to = File::create_new(to)?;
    match clone(from, &to) {
        true => checksum(&to, lasting),
        false => read_into(from, &to, (lasting == Lasting::Yes).then_some(&to)),
    }
}

/// Gives `to` the very blocks of `from`, until either is written to, if the file system can.
#[cfg(target_os = "linux")]
pub(super) fn clone(from: &File, to: &File) -> bool {
    rustix::fs::ioctl_ficlone(to, from).is_ok()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn clone(_: &File, _: &File) -> bool {
    false
}

fn read_into(
    mut file: &File,
    mut copy: impl Write,
    lasting: Option<&File>,
) -> io::Result<Checksum> {
    let length = file.metadata()?.len();
    let new_buffer = || vec![0; length.clamp(4096, BUFFER_BYTES) as usize];
    let mut pass = |buffer: &mut [u8]| loop {
        match file.read(buffer) {
            Ok(read) => return copy.write_all(&buffer[..read]).map(|()| read),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    };
    let mut summer = Summer::default();
    if length < LARGE_BYTES {
        let mut buffer = new_buffer();
        while let read @ 1.. = pass(&mut buffer)? {
            summer.add(&buffer[..read]);
        }
        return Ok(summer.finish());
    }
    thread::scope(|scope| {
        let (copying, copied) = mpsc::channel();
        let syncer = lasting.map(|file| scope.spawn(move || write_back(file, &copied)));
        let (send_full, full) = mpsc::channel::<(Vec<u8>, usize)>();
        let (send_spent, spent) = mpsc::channel();
        let hasher = scope.spawn(move || {
            for (buffer, read) in full {
                summer.add(&buffer[..read]);
                let _ = send_spent.send(buffer);
            }
            summer.finish()
        });
        let fresh = std::iter::repeat_with(new_buffer).take(BUFFERS_IN_FLIGHT);
        for mut buffer in fresh.chain(&spent) {
            let read = pass(&mut buffer)?;
            if read == 0 || send_full.send((buffer, read)).is_err() {
                break;
            }
        }
        drop((send_full, copying));
        // The system tells of a failed write only once, so the later sync would not.
        syncer.map_or(Ok(()), joined).map(|()| joined(hasher))
    })
}

/// Syncs a file again and again, until the sender of `until` is dropped.
fn write_back(file: &File, until: &mpsc::Receiver<()>) -> io::Result<()> {
    while until.recv_timeout(WRITE_BACK_EVERY) == Err(RecvTimeoutError::Timeout) {
        file.sync_data()?;
    }
    Ok(())
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// What a copy of a file keeps besides its content.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attributes {
    /// Whoever may read it may run it.
    pub executable: bool,
    /// When it was last written to.
    pub modified: Option<SystemTime>,
}

impl Attributes {
    /// Sets them on a file that has just been written.
    pub fn give_to(self, path: &Path) -> io::Result<()> {
        let file = File::open(path)?;
        if self.executable {
            let mode = file.metadata()?.permissions().mode();
            file.set_permissions(fs::Permissions::from_mode(mode | ((mode & 0o444) >> 2)))?;
        }
        self.modified.map_or(Ok(()), |time| file.set_modified(time))
    }
}

/// Does `work` on each item, on every core, and gives the results in order.
pub fn in_parallel<T: Sync, R: Send, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let each = |share: &[T]| share.iter().map(&work).collect::<Result<Vec<R>, E>>();
    if items.len() < 2 {
        return each(items);
    }
    let cores = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        let shares = items.chunks(items.len().div_ceil(cores));
        let threads: Vec<_> = shares.map(|share| scope.spawn(|| each(share))).collect();
        let mut results = Vec::with_capacity(items.len());
        for thread in threads {
            results.extend(joined(thread)?);
        }
        Ok(results)
    })
}

/// Makes files or folders of one file system durable.
pub fn sync<'a>(paths: impl IntoIterator<Item = &'a Path>) -> io::Result<()> {
    let paths: BTreeSet<_> = paths.into_iter().collect();
    #[cfg(target_os = "linux")]
    if let Some(any) = paths.first().filter(|_| paths.len() > MAX_SINGLE_SYNCS) {
        return Ok(rustix::fs::syncfs(File::open(any)?)?);
    }
    paths
        .into_iter()
        .try_for_each(|path| File::open(path)?.sync_all())
}
