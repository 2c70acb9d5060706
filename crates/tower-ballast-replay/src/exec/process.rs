use std::{
    collections::HashSet,
    fs::{File, TryLockError},
    io,
    ops::RangeInclusive,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};

use super::{Attempt, Executor, Exit, STDERR, STDOUT, leader::Leader};

/// Too short a time for process ids to come full circle.
const BRIEF: Duration = Duration::from_millis(100);
const FEW_IDS: u32 = 64;
/// A file beside the logs, which is locked while any process of the attempt may be alive.
const ALIVE: &str = "alive";
const POLL: Duration = Duration::from_millis(10);

/// Runs each attempt as a child process in a process group that no other running attempt shares.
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
        match &status {
            Ok(status) if status.success() && group.is_empty() => group.release(attempt),
            _ => group.kill().await,
        }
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

/// An attempt's process group.
struct Group {
    /// Until the command has exited.
    leader: Option<Leader>,
    /// Once the command has started.
    strays: Option<Strays>,
}

impl Group {
    fn new(attempt: &Attempt) -> io::Result<Self> {
        Ok(Self {
            leader: Some(attempt.leaders.take(&attempt.logs.join(ALIVE))?),
            strays: None,
        })
    }

    fn id(&self) -> Option<Pid> {
        self.leader.as_ref()?.group()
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
        if let Some(leader) = &mut self.leader {
            leader.tell(command);
        }
        self.strays = Some(Strays::of(command, attempt));
    }

    /// Whether it is certain that only the leader is left in it.
    fn is_empty(&self) -> bool {
        let recent = || self.strays.as_ref()?.recent();
        let own = self.id();
        let is_member = |id: u32| group_of(id) == own;
        // A member may start another and exit while we look. Its child has a later id, so ids are
        // checked in order, and count only if no new one has been given meanwhile.
        let look = || {
            let ids = recent()?;
            let is_empty = !ids.clone().any(is_member);
            (recent()? == ids).then_some(is_empty)
        };
        look().or_else(look).unwrap_or(false)
    }

    /// Leaves the empty group to a later attempt.
    fn release(mut self, attempt: &Attempt) {
        self.strays.iter().for_each(Strays::kill);
        if let Some(leader) = self.leader.take() {
            attempt.leaders.keep(leader);
        }
    }

    /// Kills what is left once the command has exited.
    async fn kill(mut self) {
        if let Some(leader) = self.leader.take() {
            leader.kill();
            self.strays.iter().for_each(Strays::kill);
            leader.reap().await;
        }
    }
}

impl Drop for Group {
    /// The leader's pipe closes next, and the leader does the rest.
    fn drop(&mut self) {
        if let (Some(leader), Some(strays)) = (&mut self.leader, &self.strays) {
            let command = strays.first.map(|(id, _)| id);
            leader.tell(command.into_iter().chain(strays.writers()));
        }
    }
}

/// Read from `/proc`, because rustix's `getpgid` does not allow for a kernel thread's group of 0.
fn group_of(id: u32) -> Option<Pid> {
    let stat = std::fs::read(format!("/proc/{id}/stat")).ok()?;
    // The state, the parent and the group follow the program's name, which may hold any byte.
    let stat = String::from_utf8_lossy(&stat);
    let group = stat.rsplit_once(") ")?.1.split(' ').nth(2)?;
    Pid::from_raw(group.parse::<i32>().ok().filter(|group| *group > 0)?)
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
        let folder = attempt.logs.canonicalize().ok();
        let logs = [STDOUT, STDERR].map(|log| Some(folder.as_ref()?.join(log)));
        let first = command.map(|id| (id, Instant::now()));
        Self { first, logs }
    }

    /// The ids given since the command's, if the attempt was brief and they are few.
    fn recent(&self) -> Option<RangeInclusive<u32>> {
        let (first, _) = self.first.filter(|(_, since)| since.elapsed() < BRIEF)?;
        let last = std::fs::read_to_string("/proc/sys/kernel/ns_last_pid").ok()?;
        let last: u32 = last.trim().parse().ok()?;
        (last.checked_sub(first)? < FEW_IDS).then_some(first..=last)
    }

    /// The ids that its descendants can have.
    fn candidates(&self) -> Vec<u32> {
        self.recent().map(Vec::from_iter).unwrap_or_else(|| {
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
