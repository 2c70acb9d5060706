use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    io::{self, PipeWriter, Write},
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};

use super::{Attempt, Executor, Exit};

/// Too short a time for process ids to come full circle.
const BRIEF: Duration = Duration::from_millis(100);
const FEW_IDS: u32 = 64;
/// How long a step has between `SIGTERM` and `SIGKILL`.
pub(crate) const GRACE: Duration = Duration::from_secs(10);
/// A file beside the logs, which is locked while any process of the attempt may be alive.
const ALIVE: &str = "alive";
const POLL: Duration = Duration::from_millis(10);

/// Runs each attempt as a child process in a process group of its own.
///
/// When the attempt times out, or its runner stops or dies, the group gets `SIGTERM`, and 10 s later
/// `SIGKILL`. What a command leaves behind when it exits is killed at once.
/// `timeout` and `setsid` leave the group. On Linux, such processes are ended too while they descend
/// from the command or, at the attempt's end, still write to its logs.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct Processes;

#[async_trait::async_trait]
impl Executor for Processes {
    async fn execute(&self, command: &[String], attempt: &Attempt) -> Exit {
        let Some((program, arguments)) = command.split_first() else {
            return Exit::NotStarted("the command is empty".into());
        };
        let mut group = match Group::new(attempt) {
            Ok(group) => group,
            Err(error) => return Exit::NotStarted(format!("/bin/sh: {error}")),
        };
        let mut child = match group.spawn(program, arguments, attempt) {
            Ok(child) => child,
            Err(error) => {
                group.kill().await;
                return Exit::NotStarted(format!("`{program}`: {error}"));
            }
        };
        group.watch(child.id(), attempt);
        let status = child.wait().await;
        group.kill().await;
        match status {
            Ok(status) => status.code().map_or_else(
                || Exit::Signal(status.signal().unwrap_or_default()),
                Exit::Code,
            ),
            Err(error) => Exit::Lost(error.to_string()),
        }
    }

    /// Waits out the grace period of an attempt whose future was dropped, or whose runner died.
    async fn cancel(&self, attempt: &Attempt) -> io::Result<()> {
        let path = attempt.logs.join(ALIVE);
        let alive = match File::options().write(true).open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        loop {
            match alive.try_lock() {
                Ok(()) => return std::fs::remove_file(path),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(POLL).await,
                Err(TryLockError::Error(error)) => return Err(error),
            }
        }
    }
}

/// A process group led by a shell that waits on a pipe from the runner, and ends the group when
/// the pipe closes. Until that leader is reaped, the group's id cannot pass to another process.
struct Group {
    leader: Child,
    pipe: PipeWriter,
    alive: PathBuf,
    /// While the command runs.
    strays: Option<Strays>,
}

impl Group {
    fn new(attempt: &Attempt) -> io::Result<Self> {
        let (orders, pipe) = io::pipe()?;
        let alive = attempt.logs.join(ALIVE);
        let lock = File::create(&alive)?;
        lock.try_lock()?;
        let leader = Command::new("/bin/sh")
            .args(["-c", include_str!("leader.sh"), "ballast-step"])
            .arg(GRACE.as_secs().to_string())
            .env_clear()
            .stdin(orders)
            // The lock passes to the leader, and so outlasts the runner.
            .stdout(lock)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self {
            leader,
            pipe,
            alive,
            strays: None,
        })
    }

    fn id(&self) -> Option<Pid> {
        Pid::from_raw(self.leader.id()?.try_into().ok()?)
    }

    fn spawn(&self, program: &str, arguments: &[String], attempt: &Attempt) -> io::Result<Child> {
        let group = self
            .id()
            .ok_or_else(|| io::Error::other("its process group has gone"))?;
        // Platforms differ on which folder a relative program is found in.
        let path = if program.contains('/') {
            attempt.folder().join(program)
        } else {
            PathBuf::from(program)
        };
        // Left to search the step's PATH itself, `Command` forks, which is slow for a large runner.
        let found = on_path(program, attempt).and_then(|found| {
            let mut command = Self::command(&found, arguments, attempt, group).ok()?;
            command.arg0(program).spawn().ok()
        });
        found.map_or_else(
            || Self::command(&path, arguments, attempt, group)?.spawn(),
            Ok,
        )
    }

    fn command(
        program: &Path,
        arguments: &[String],
        attempt: &Attempt,
        group: Pid,
    ) -> io::Result<Command> {
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(attempt.folder())
            .env_clear()
            .envs(attempt.env())
            .stdin(Stdio::null())
            .stdout(File::create(attempt.stdout())?)
            .stderr(File::create(attempt.stderr())?)
            .process_group(group.as_raw_nonzero().get());
        Ok(command)
    }

    fn watch(&mut self, command: Option<u32>, attempt: &Attempt) {
        self.strays = Some(Strays::of(command, attempt));
        self.tell(command);
    }

    /// Names processes for the leader to end. It fails only if the command has killed its own group.
    fn tell(&mut self, ids: impl IntoIterator<Item = u32>) {
        let lines: String = ids.into_iter().map(|id| format!("{id}\n")).collect();
        let _ = self.pipe.write_all(lines.as_bytes());
    }

    /// Kills what is left once the command has exited.
    async fn kill(&mut self) {
        if let Some(group) = self.id() {
            // It fails only when nothing is left to kill.
            let _ = kill_process_group(group, Signal::KILL);
        }
        self.strays.take().iter().for_each(Strays::kill);
        let _ = self.leader.wait().await;
        let _ = std::fs::remove_file(&self.alive);
    }
}

impl Drop for Group {
    /// The pipe closes next, and the leader does the rest.
    fn drop(&mut self) {
        if let Some(strays) = self.strays.take() {
            self.tell(strays.writers());
        }
    }
}

/// The first file of this name on the step's `PATH`. It may yet fail to start.
fn on_path(program: &str, attempt: &Attempt) -> Option<PathBuf> {
    let (_, folders) = attempt
        .env()
        .find(|(name, _)| *name == "PATH" && !program.contains('/'))?;
    let mut places =
        std::env::split_paths(folders).map(|folder| attempt.folder().join(folder).join(program));
    places.find(|place| place.is_file())
}

/// Whatever writes to the attempt's logs, and all its descendants, whatever their group.
struct Strays {
    /// The command's id, and about when it was given.
    first: Option<(u32, Instant)>,
    logs: [Option<PathBuf>; 2],
}

impl Strays {
    fn of(command: Option<u32>, attempt: &Attempt) -> Self {
        let logs = [attempt.stdout(), attempt.stderr()].map(|log| log.canonicalize().ok());
        let first = command.map(|id| (id, Instant::now()));
        Self { first, logs }
    }

    /// The ids that its descendants can have. After a brief attempt those are the few given since.
    fn candidates(&self) -> Vec<u32> {
        let recent = || {
            let (first, _) = self.first.filter(|(_, since)| since.elapsed() < BRIEF)?;
            let last = std::fs::read_to_string("/proc/sys/kernel/ns_last_pid").ok()?;
            let last: u32 = last.trim().parse().ok()?;
            (last.checked_sub(first)? < FEW_IDS).then(|| (first..=last).collect())
        };
        recent().unwrap_or_else(|| {
            let processes = std::fs::read_dir("/proc").into_iter().flatten().flatten();
            let ids = processes.filter_map(|process| process.file_name().to_str()?.parse().ok());
            ids.collect()
        })
    }

    /// The processes whose standard output or error is the attempt's own. Only its command hands those on.
    fn writers(&self) -> impl Iterator<Item = u32> {
        self.candidates().into_iter().filter(|id| {
            let mut streams = [1, 2].into_iter().zip(&self.logs);
            streams.any(|(stream, log)| {
                log.is_some() && std::fs::read_link(format!("/proc/{id}/fd/{stream}")).ok() == *log
            })
        })
    }

    fn kill(&self) {
        // All are listed first, because a killed parent no longer leads to its children.
        let mut open: Vec<_> = self.writers().collect();
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        while let Some(parent) = open.pop() {
            if !seen.insert(parent) {
                continue;
            }
            found.extend(i32::try_from(parent).ok().and_then(Pid::from_raw));
            for thread in std::fs::read_dir(format!("/proc/{parent}/task"))
                .into_iter()
                .flatten()
                .flatten()
            {
                let children =
                    std::fs::read_to_string(thread.path().join("children")).unwrap_or_default();
                open.extend(
                    children
                        .split_whitespace()
                        .filter_map(|pid| pid.parse::<u32>().ok()),
                );
            }
        }
        for pid in found {
            let _ = kill_process(pid, Signal::KILL);
        }
    }
}
