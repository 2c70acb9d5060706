//! The programs under test.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command};

use ballast_tests::{ballast, example, free_addr, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub(crate) const ENDPOINT: &str = "OTEL_EXPORTER_OTLP_ENDPOINT";

/// A listening program, whose only environment variables are those that it was given.
pub(crate) struct Program {
    pub(crate) addr: SocketAddr,
    pub(crate) folder: TempDir,
    child: Child,
}

impl Program {
    pub(crate) fn proxy(policy: &str, upstream: &str, args: &[&str], env: &[(&str, &str)]) -> Self {
        let (mut command, addr, folder) = (ballast(), free_addr(), TempDir::new().unwrap());
        let policy = format!("timeout.attempt = '100s'\nretry.base_delay = '1ms'\n{policy}");
        fs::write(folder.path().join("api.toml"), policy).unwrap();
        command.args([
            "proxy",
            "api.toml",
            "--listen",
            &addr.to_string(),
            "--upstream",
            upstream,
        ]);
        Self::start(command.args(args), addr, folder, env)
    }

    /// The `traced` example.
    pub(crate) fn shop(upstream: &str, env: &[(&str, &str)]) -> Self {
        let (mut command, addr) = (example("traced"), free_addr());
        Self::start(
            command.args([&addr.to_string(), upstream]),
            addr,
            TempDir::new().unwrap(),
            env,
        )
    }

    fn start(
        command: &mut Command,
        addr: SocketAddr,
        folder: TempDir,
        env: &[(&str, &str)],
    ) -> Self {
        command
            .env_clear()
            .envs(env.iter().copied())
            .current_dir(folder.path());
        let child = command.spawn().unwrap();
        let mut program = Self {
            addr,
            folder,
            child,
        };
        wait_until("the program listens", || {
            assert_eq!(program.child.try_wait().unwrap(), None, "the program ended");
            TcpStream::connect(addr).is_ok()
        });
        program
    }

    pub(crate) fn url(&self, target: &str) -> String {
        format!("http://{}{target}", self.addr)
    }

    /// Presses Ctrl-C, and expects a clean exit.
    pub(crate) fn interrupt(&mut self) {
        kill_process(Pid::from_child(&self.child), Signal::INT).unwrap();
        wait_until("the program exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        assert!(self.child.wait().unwrap().success());
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
