//! The shell that leads an attempt's process group, and ends the group if the runner dies.

use std::{
    fs::{self, File},
    io::{self, PipeWriter, Write},
    path::{Path, PathBuf},
    process::Stdio,
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::{Child, Command};

/// How long a step has between `SIGTERM` and `SIGKILL`.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

/// It waits on a pipe from the runner, and ends its group when the pipe closes. Until it is reaped,
/// the group's id cannot pass to another process.
pub(super) struct Leader {
    shell: Child,
    pipe: PipeWriter,
    /// A file that is locked for as long as the shell lives.
    lock: PathBuf,
}

impl Leader {
    fn start(lock: &Path) -> io::Result<Self> {
        let (orders, pipe) = io::pipe()?;
        let file = File::create(lock)?;
        file.try_lock()?;
        let shell = Command::new("/bin/sh")
            .args(["-c", include_str!("leader.sh"), "ballast-step"])
            .arg(GRACE.as_secs().to_string())
            .env_clear()
            .stdin(orders)
            // The lock passes to the shell, and so outlasts the runner.
            .stdout(file)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let lock = lock.into();
        Ok(Self { shell, pipe, lock })
    }

    pub(super) fn group(&self) -> Option<Pid> {
        Pid::from_raw(self.shell.id()?.try_into().ok()?)
    }

    /// Names the processes to end along with the group, in place of those named before.
    /// It fails only if a command has killed its own group.
    pub(super) fn tell(&mut self, ids: impl IntoIterator<Item = u32>) {
        let line: String = ids.into_iter().map(|id| format!("{id} ")).collect();
        let _ = self.pipe.write_all((line + "\n").as_bytes());
    }

    /// Kills the whole group at once.
    pub(super) fn kill(&self) {
        if let Some(group) = self.group() {
            // It fails only when nothing is left to kill.
            let _ = kill_process_group(group, Signal::KILL);
        }
        let _ = fs::remove_file(&self.lock);
    }

    pub(super) async fn reap(mut self) {
        let _ = self.shell.wait().await;
    }

    fn move_lock(&mut self, to: &Path) -> io::Result<()> {
        fs::rename(&self.lock, to).map(|()| self.lock = to.into())
    }
}

/// A run's idle leaders. Starting one costs as much as a trivial step, so they serve again.
pub(crate) struct Leaders {
    /// Where their locks are meanwhile.
    folder: PathBuf,
    idle: Mutex<Vec<Leader>>,
}

impl Leaders {
    pub(crate) fn new(folder: PathBuf) -> Self {
        let idle = Mutex::default();
        Self { folder, idle }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Leader>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A leader that is alone in its group, with its lock at `lock`.
    pub(super) fn take(&self, lock: &Path) -> io::Result<Leader> {
        let idle = self.idle().pop();
        if let Some(mut leader) = idle {
            if matches!(leader.shell.try_wait(), Ok(None)) && leader.move_lock(lock).is_ok() {
                return Ok(leader);
            }
            leader.kill();
        }
        Leader::start(lock)
    }

    /// Takes back a leader that is alone in its group.
    pub(super) fn keep(&self, mut leader: Leader) {
        leader.tell([]);
        let name = format!("idle-{}", leader.shell.id().unwrap_or_default());
        match leader.move_lock(&self.folder.join(name)) {
            Ok(()) => self.idle().push(leader),
            Err(_) => leader.kill(),
        }
    }
}

impl Drop for Leaders {
    fn drop(&mut self) {
        self.idle().iter().for_each(Leader::kill);
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_command_that_was_never_named_is_ended_with_what_left_its_group() {
        let folder = tempfile::tempdir().unwrap();
        let leader = Leader::start(&folder.path().join("lock")).unwrap();
        let mut command = Command::new("/bin/sh")
            .args(["-c", "timeout 300 sh -c 'echo; exec sleep 300'; true"])
            .process_group(leader.group().unwrap().as_raw_nonzero().get())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut output = command.stdout.take().unwrap();
        output.read_u8().await.unwrap();

        drop(leader);
        // The pipe closes when the last process that holds it has gone.
        let end = tokio::time::timeout(Duration::from_secs(120), output.read_u8()).await;
        assert_eq!(
            end.unwrap().unwrap_err().kind(),
            io::ErrorKind::UnexpectedEof
        );
    }
}
