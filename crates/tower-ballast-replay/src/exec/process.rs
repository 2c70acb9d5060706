use std::{
    collections::HashSet,
    fs::File,
    io,
    os::unix::process::ExitStatusExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::{
    io::AsyncWriteExt,
    process::{Child, Command},
};

use super::{Attempt, Executor, Exit};

/// Too short a time for process ids to come full circle.
const BRIEF: Duration = Duration::from_millis(100);
const FEW_IDS: u32 = 64;

/// Runs each attempt as a child process in a process group of its own.
///
/// The whole group is killed when the attempt ends, and also when the runner dies, even by `SIGKILL`.
/// `timeout` and `setsid` leave the group. On Linux, such processes are killed too while they descend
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
        let mut group = match Group::new() {
            Ok(group) => group,
            Err(error) => return Exit::NotStarted(format!("/bin/sh: {error}")),
        };
        let mut child = match group.spawn(program, arguments, attempt) {
            Ok(child) => child,
            Err(error) => return Exit::NotStarted(format!("`{program}`: {error}")),
        };
        let mut strays = Strays::of(child.id(), attempt);
        group.watch(&child).await;
        let status = child.wait().await;
        strays.command = None;
        group.end().await;
        drop(strays);
        match status {
            Ok(status) => status.code().map_or_else(
                || Exit::Signal(status.signal().unwrap_or_default()),
                Exit::Code,
            ),
            Err(error) => Exit::Lost(error.to_string()),
        }
    }
}

/// Reads the command's process id, and waits. Then it kills that process's tree, where `/proc` shows
/// one, and the group. A parent is stopped first, so that it cannot go on to its next command.
const LEADER: &str = r#"
trap '' HUP INT TERM
end() {
    kill -s STOP "$1"
    for list in /proc/"$1"/task/*/children; do
        children=
        read -r children <"$list"
        for child in $children; do end "$child"; done
    done
    kill -s KILL "$1"
}
read -r step
read -r line
[ -z "$step" ] || end "$step"
kill -s KILL 0
"#;

/// A process group led by a shell that waits on a pipe from the runner, and kills the group when
/// the pipe closes. Until that leader is reaped, the group's id cannot pass to another process.
struct Group {
    leader: Child,
}

impl Group {
    fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", LEADER])
            .env_clear()
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { leader })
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
            .process_group(group.as_raw_nonzero().get())
            .kill_on_drop(true);
        Ok(command)
    }

    async fn watch(&mut self, command: &Child) {
        if let (Some(pipe), Some(id)) = (&mut self.leader.stdin, command.id()) {
            // It fails only if the command has already killed its own group.
            let _ = pipe.write_all(format!("{id}\n").as_bytes()).await;
        }
    }

    fn kill(&self) {
        if let Some(group) = self.id() {
            // It fails only when nothing is left to kill.
            let _ = kill_process_group(group, Signal::KILL);
        }
    }

    async fn end(&mut self) {
        self.kill();
        let _ = self.leader.wait().await;
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.kill();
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

/// Kills the command, whatever writes to its logs, and all their descendants, whatever their group.
struct Strays {
    /// `None` once it has been reaped, and its id may be another's.
    command: Option<u32>,
    /// The command's id, and about when it was given.
    first: Option<(u32, Instant)>,
    logs: [Option<PathBuf>; 2],
}

impl Strays {
    fn of(command: Option<u32>, attempt: &Attempt) -> Self {
        let logs = [attempt.stdout(), attempt.stderr()].map(|log| log.canonicalize().ok());
        let first = command.map(|id| (id, Instant::now()));
        Self {
            command,
            first,
            logs,
        }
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
}

impl Drop for Strays {
    fn drop(&mut self) {
        // All are listed first, because a killed parent no longer leads to its children.
        let mut open: Vec<_> = self.writers().chain(self.command).collect();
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
