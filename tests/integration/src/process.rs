//! A server process that a test owns.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;

use crate::free_addr;

/// Generous, because a JVM on a loaded machine is slow.
const PATIENCE: Duration = Duration::from_secs(300);

/// Polls `condition` until it holds, and panics after five minutes.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Runs curl, a client independent of ours. Gives the body, or on failure the body and the reason.
pub fn curl(args: &[&str]) -> Result<String, String> {
    let output = Command::new("curl")
        .args([
            "-q",
            "-sS",
            "--fail-with-body",
            "--noproxy",
            "*",
            "-m",
            "120",
        ])
        .args(args)
        .output()
        .expect("curl is installed");
    let body = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        Ok(body)
    } else {
        Err(body + &String::from_utf8_lossy(&output.stderr))
    }
}

/// A path inside the folder that `tests/servers/install` made for `server`.
pub fn installed(server: &str, path: &str) -> PathBuf {
    let cache = env::var_os("BALLAST_SERVERS")
        .unwrap_or_else(|| format!("/var/tmp/ballast-servers-{}", geteuid().as_raw()).into());
    let folder = Path::new(&cache).join(server);
    assert!(
        folder.join(".installed").exists(),
        "{server} is not installed in {}: run `tests/servers/install {server}`",
        folder.display()
    );
    folder.join(path)
}

/// How to run a server, and how to tell that it is ready.
#[derive(Debug)]
pub(crate) struct Recipe {
    pub(crate) dir: TempDir,
    pub(crate) addr: SocketAddr,
    pub(crate) program: PathBuf,
    pub(crate) args: Vec<OsString>,
    pub(crate) env: Vec<(String, String)>,
    /// The user and group to run as, where that must not be root.
    pub(crate) user: Option<u32>,
    /// Ends the server at once, with no orderly shutdown.
    pub(crate) crash: Signal,
    /// A command that succeeds once the server is ready. Empty: accepting connections is enough.
    pub(crate) probe: Vec<OsString>,
}

impl Recipe {
    pub(crate) fn new(program: PathBuf) -> Self {
        let dir = TempDir::with_prefix("ballast-server-").expect("a temporary folder");
        Self {
            dir,
            addr: free_addr(),
            program,
            args: Vec::new(),
            env: Vec::new(),
            user: None,
            crash: Signal::KILL,
            probe: Vec::new(),
        }
    }

    pub(crate) fn args(&mut self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> &mut Self {
        let args = args.into_iter().map(|arg| arg.as_ref().to_owned());
        self.args.extend(args);
        self
    }

    pub(crate) fn write(&self, file: &str, text: &str) {
        fs::write(self.dir.path().join(file), text).expect("the server's folder is writable");
    }

    pub(crate) fn probe_url(&mut self, url: &str) {
        let probe = ["curl", "-q", "-sf", "--noproxy", "*", "-m", "10", url];
        self.probe = probe.map(OsString::from).into();
    }

    /// Runs `program` in the server's folder, as its user, to die with this process.
    pub(crate) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new("setpriv");
        let crash = if self.crash == Signal::QUIT {
            "QUIT"
        } else {
            "KILL"
        };
        command.args(["--pdeathsig", crash]);
        if let Some(id) = self.user {
            command.args([format!("--reuid={id}"), format!("--regid={id}")]);
            command.arg("--clear-groups");
        }
        command.arg(program).current_dir(self.dir.path());
        command.envs(self.env.iter().cloned()).stdin(Stdio::null());
        command
    }

    pub(crate) fn stopped(self) -> Server {
        Server {
            recipe: self,
            child: None,
        }
    }

    pub(crate) fn start(self) -> Server {
        let mut server = self.stopped();
        server.restart();
        server
    }
}

/// A server on a loopback port, with a folder of its own. Both outlast a restart; dropping removes both.
#[derive(Debug)]
pub struct Server {
    recipe: Recipe,
    child: Option<Child>,
}

impl Server {
    /// Where it listens.
    pub fn addr(&self) -> SocketAddr {
        self.recipe.addr
    }

    /// `http://` and the address, with no final slash.
    pub fn http_url(&self) -> String {
        format!("http://{}", self.addr())
    }

    /// Its working folder.
    pub fn dir(&self) -> &Path {
        self.recipe.dir.path()
    }

    /// All that it has printed. Neo4j prints into a file of its own.
    pub fn log(&self) -> String {
        let read = |file| fs::read(self.dir().join(file)).unwrap_or_default();
        String::from_utf8_lossy(&["output.log", "logs/neo4j.log"].map(read).concat()).into_owned()
    }

    /// Ends it as a crash would.
    pub fn stop(&mut self) {
        self.signal(self.recipe.crash);
        // A frozen process acts on no signal but KILL.
        self.thaw();
        if let Some(mut child) = self.child.take() {
            let _ = child.wait();
        }
    }

    /// Stops it if it runs, starts it, and waits until it is ready.
    pub fn restart(&mut self) {
        self.launch();
        self.wait_ready();
    }

    /// Stops it if it runs and starts it, without waiting.
    pub fn launch(&mut self) {
        self.stop();
        let path = self.dir().join("output.log");
        let log = File::options()
            .create(true)
            .append(true)
            .open(path)
            .expect("a log file");
        let mut command = self.recipe.command(&self.recipe.program);
        command.args(&self.recipe.args);
        command
            .stdout(log.try_clone().expect("a log file"))
            .stderr(log);
        self.child = Some(spawn(command).expect("setpriv, of util-linux, is installed"));
    }

    /// Waits until it is ready, and panics with its log if it exits.
    pub fn wait_ready(&mut self) {
        let program = self.recipe.program.display().to_string();
        wait_until(&format!("{program} is ready"), || {
            let child = self.child.as_mut().expect("the server was launched");
            if let Some(status) = child.try_wait().expect("a child's status") {
                self.child = None;
                panic!("{program} ended ({status}):\n{}", self.log());
            }
            TcpStream::connect(self.addr()).is_ok() && self.probe_passes()
        });
    }

    /// Waits until it has ended by itself.
    pub fn wait_exit(&mut self) {
        let child = self.child.as_mut().expect("the server was launched");
        wait_until("the server ends", || {
            child.try_wait().expect("a child's status").is_some()
        });
        self.child = None;
    }

    /// Suspends the main process: connections are accepted and never answered.
    pub fn freeze(&self) {
        self.signal(Signal::STOP);
    }

    /// Undoes [`freeze`](Self::freeze).
    pub fn thaw(&self) {
        self.signal(Signal::CONT);
    }

    fn probe_passes(&self) -> bool {
        self.recipe
            .probe
            .split_first()
            .is_none_or(|(program, args)| {
                let output = Command::new(program).args(args).output();
                output.expect("the probe runs").status.success()
            })
    }

    fn signal(&self, signal: Signal) {
        if let Some(child) = &self.child {
            let _ = kill_process(Pid::from_child(child), signal);
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Spawns from a thread that never ends, since the parent-death signal follows the spawning thread.
fn spawn(command: Command) -> io::Result<Child> {
    type Order = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Order>> = LazyLock::new(|| {
        let (sender, orders) = mpsc::channel::<Order>();
        thread::spawn(move || {
            for (mut command, reply) in orders {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).expect("the spawner runs");
    child.recv().expect("the spawner answers")
}
