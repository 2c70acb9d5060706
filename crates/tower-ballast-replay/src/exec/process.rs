use std::{fs::File, io, os::unix::process::ExitStatusExt, path::PathBuf, process::Stdio};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tokio::process::{Child, Command};

use super::{Attempt, Executor, Exit};

/// Runs each attempt as a child process in a process group of its own.
///
/// The whole group is killed when the attempt ends, and also when the runner dies, even by `SIGKILL`.
/// On Linux, an attempt that is cut short also loses the descendants that left its group, as those of
/// `timeout` and `setsid` do. Otherwise such processes are out of reach.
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
        let mut strays = Strays(child.id());
        let status = child.wait().await;
        strays.0 = None;
        group.end().await;
        match status {
            Ok(status) => status.code().map_or_else(
                || Exit::Signal(status.signal().unwrap_or_default()),
                Exit::Code,
            ),
            Err(error) => Exit::Lost(error.to_string()),
        }
    }
}

/// A process group led by a shell that waits on a pipe from the runner, and kills the group when
/// the pipe closes. Until that leader is reaped, the group's id cannot pass to another process.
struct Group {
    leader: Child,
}

impl Group {
    fn new() -> io::Result<Self> {
        let leader = Command::new("/bin/sh")
            .args(["-c", "trap '' HUP INT TERM; read -r line; kill -s KILL 0"])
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
        let program = if program.contains('/') {
            attempt.folder().join(program)
        } else {
            PathBuf::from(program)
        };
        Command::new(program)
            .args(arguments)
            .current_dir(attempt.folder())
            .env_clear()
            .envs(attempt.env())
            .stdin(Stdio::null())
            .stdout(File::create(attempt.stdout())?)
            .stderr(File::create(attempt.stderr())?)
            .process_group(group.as_raw_nonzero().get())
            .kill_on_drop(true)
            .spawn()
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

/// Kills every descendant of a child that has not been reaped, whatever its group.
struct Strays(Option<u32>);

impl Drop for Strays {
    fn drop(&mut self) {
        // All are listed first, because a killed parent no longer leads to its children.
        let (mut found, mut open) = (Vec::new(), Vec::from_iter(self.0));
        while let Some(parent) = open.pop() {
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
