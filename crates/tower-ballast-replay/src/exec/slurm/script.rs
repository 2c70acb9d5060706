//! The batch script of an attempt, and the files through which it and the runner speak.
//!
//! Whoever first makes the folder `claim` decides whether the command runs: the job does so to start
//! it, and the runner to forbid it. So it runs at most once, whatever the queue does.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{Attempt, Exit};

const CLAIM: &str = "claim";
/// In the claim, if it is the runner's.
const FORBIDDEN: &str = "claim/forbidden";
const STATUS: &str = "claim/status";
const SECRETS: &str = "secrets";
const SCOPE: &str = "scope.json";
const LAST_SIGNAL: i32 = 64;

/// Whose job it is and where it went, so that a runner with another user or environment finds it too.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Scope {
    pub(super) user: Option<u32>,
    pub(super) clusters: Option<String>,
}

impl Scope {
    /// Of a job that this process submits. The variables rank as they do for `sbatch`.
    pub(super) fn current() -> Self {
        let mut clusters = ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"]
            .into_iter()
            .flat_map(std::env::var);
        Self {
            user: Some(rustix::process::getuid().as_raw()),
            clusters: clusters.find(|names| !names.is_empty()),
        }
    }
}

pub(super) struct Script<'a> {
    attempt: &'a Attempt,
    /// Beside the working folder, so that the step does not see it.
    folder: PathBuf,
}

impl<'a> Script<'a> {
    pub(super) fn of(attempt: &'a Attempt) -> Self {
        let folder = attempt.logs.join("slurm");
        Self { attempt, folder }
    }

    pub(super) fn file(&self) -> PathBuf {
        self.folder.join("job.sh")
    }

    pub(super) fn environment(&self) -> PathBuf {
        self.folder.join("environment")
    }

    /// What Slurm itself has to say, such as why it ended the job.
    pub(super) fn log(&self) -> PathBuf {
        self.folder.join("slurm.log")
    }

    /// If none was recorded, the job may be anyone's.
    pub(super) fn scope(&self) -> Scope {
        let recorded = fs::read(self.folder.join(SCOPE)).unwrap_or_default();
        serde_json::from_slice(&recorded).unwrap_or_else(|_| Scope {
            user: None,
            ..Scope::current()
        })
    }

    pub(super) fn write(&self, command: &[String]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(
            self.folder.join(SCOPE),
            serde_json::to_vec(&Scope::current())?,
        )?;
        let variables = self.attempt.public_env();
        let variables: String = variables
            .map(|(name, value)| format!("{name}={value}\0"))
            .collect();
        // Given no variable at all, `sbatch` would pass on its own.
        fs::write(
            self.environment(),
            format!("BALLAST_ATTEMPT={}\0{variables}", self.attempt.id()),
        )?;
        fs::write(self.file(), self.text(command)?)?;
        let mut options = File::options();
        let options = options.write(true).create_new(true).mode(0o600);
        let mut secrets = options.open(self.folder.join(SECRETS))?;
        for (name, value) in self.attempt.secrets() {
            if name.starts_with(|c: char| c.is_ascii_digit())
                || name.contains(|c: char| !c.is_ascii_alphanumeric() && c != '_')
            {
                return Err(io::Error::other(format!(
                    "a shell cannot set the secret `{name}`; rename it"
                )));
            }
            writeln!(secrets, "export {name}={}", quote(value)?)?;
        }
        Ok(())
    }

    fn text(&self, command: &[String]) -> io::Result<String> {
        let path = |path: &Path| {
            quote(
                path.to_str()
                    .ok_or_else(|| io::Error::other("its folder's path is not UTF-8"))?,
            )
        };
        let [own, work, stdout, stderr] = [
            path(&self.folder)?,
            path(self.attempt.folder())?,
            path(&self.attempt.stdout())?,
            path(&self.attempt.stderr())?,
        ];
        let command = command.iter().map(|argument| quote(argument));
        let command = command.collect::<io::Result<Vec<_>>>()?.join(" ");
        let timeout = self.attempt.timeout().as_millis().div_ceil(1_000);
        // `command -p` needs no PATH, and the subshell lets no builtin pass for the command.
        Ok(format!(
            "#!/bin/sh\n\
             cd {own} && command -p mkdir {CLAIM} || exit 1\n\
             export BALLAST_DEADLINE=$(($(command -p date +%s) + {timeout}))\n\
             (. ./{SECRETS} && command -p rm {SECRETS} && cd {work} && exec {command}) </dev/null >{stdout} 2>{stderr}\n\
             status=$?\n\
             echo $status >{STATUS}\n\
             exit $status\n"
        ))
    }

    /// Sees to it that the command never starts, unless it has. Gives whether it has.
    pub(super) fn forbid(&self) -> io::Result<bool> {
        fs::create_dir_all(&self.folder)?;
        let started = match fs::create_dir(self.folder.join(CLAIM)) {
            Ok(()) => fs::write(self.folder.join(FORBIDDEN), "").map(|()| false)?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                !self.folder.join(FORBIDDEN).exists()
            }
            Err(error) => return Err(error),
        };
        if !started {
            self.remove_secrets();
        }
        Ok(started)
    }

    /// The job removes them itself, unless it is ended first.
    pub(super) fn remove_secrets(&self) {
        let _ = fs::remove_file(self.folder.join(SECRETS));
    }

    /// How the command ended, if the job lived to say. A shell gives a signal as 128 and its number.
    pub(super) fn exit(&self) -> Option<Exit> {
        let status = fs::read_to_string(self.folder.join(STATUS)).ok()?;
        Some(exit_of(status.strip_suffix('\n')?.parse().ok()?))
    }
}

pub(super) fn exit_of(status: i32) -> Exit {
    match status - 128 {
        signal @ 1..=LAST_SIGNAL => Exit::Signal(signal),
        _ => Exit::Code(status),
    }
}

fn quote(text: &str) -> io::Result<String> {
    Ok(shlex::try_quote(text).map_err(io::Error::other)?.into())
}
