//! Blocking work on local files, shared with `tower-ballast-replay`. Not public API.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::thread;

use super::Checksum;
use super::format::Summer;

const BUFFER_BYTES: u64 = 256 << 10;
/// Above this many paths, syncing their whole file system is quicker than syncing each.
#[cfg(target_os = "linux")]
const MAX_SINGLE_SYNCS: usize = 64;

/// Reads a file to its end.
pub fn checksum(file: &File) -> io::Result<Checksum> {
    read_into(file, io::sink())
}

/// Makes a copy that shares nothing changeable with `from`, and gives the copy's checksum.
///
/// A clone has the very blocks of `from`, so it is not read if their checksum is `known`.
pub fn copy(from: &File, to: &Path, known: Option<&Checksum>) -> io::Result<Checksum> {
    let to = File::create_new(to)?;
    match clone(from, &to) {
        true => known.cloned().map_or_else(|| checksum(&to), Ok),
        false => read_into(from, to),
    }
}

#[cfg(target_os = "linux")]
fn clone(from: &File, to: &File) -> bool {
    rustix::fs::ioctl_ficlone(to, from).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn clone(_: &File, _: &File) -> bool {
    false
}

fn read_into(mut file: &File, mut copy: impl Write) -> io::Result<Checksum> {
    let length = file.metadata()?.len().clamp(4096, BUFFER_BYTES);
    let (mut buffer, mut summer) = (vec![0; length as usize], Summer::default());
    loop {
        match file.read(&mut buffer) {
            Ok(0) => return Ok(summer.finish()),
            Ok(read) => {
                summer.add(&buffer[..read]);
                copy.write_all(&buffer[..read])?;
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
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
            let done = thread.join();
            results.extend(done.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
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
