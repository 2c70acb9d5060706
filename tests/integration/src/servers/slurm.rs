use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;

use crate::process::{Recipe, installed};
use crate::{Server, free_addr, wait_until};

const NODES: [&str; 2] = ["n1", "n2"];

/// A Slurm cluster of two nodes, `n1` and `n2`, each with two processors. It needs root.
#[derive(Debug)]
pub struct Slurm {
    nodes: Vec<Server>,
    controller: Server,
    munge: Server,
    dir: TempDir,
}

impl Slurm {
    /// Starts it, and waits until both nodes are idle.
    pub fn start() -> Self {
        let dir = TempDir::with_prefix("ballast-slurm-").expect("a temporary folder");
        let at = dir.path().display();
        let mut munge = daemon(dir.path(), "munged");
        let key = munge.dir.path().join("key");
        let made = program(dir.path(), "usr/sbin/mungekey")
            .arg("--keyfile")
            .arg(&key)
            .status();
        assert!(made.expect("mungekey runs").success());
        munge.args([
            "--foreground",
            "--force",
            "--pid-file=pid",
            "--seed-file=seed",
            "--key-file",
        ]);
        munge.args([key]).args([format!("--socket={at}/munge")]);
        let mut munge = munge.stopped();
        munge.launch();

        let controller = daemon(dir.path(), "slurmctld-wlm");
        let nodes = NODES.map(|name| {
            let mut node = daemon(dir.path(), "slurmd-wlm");
            node.args(["-D", "-N", name, "-d"]);
            node.args([installed("slurm", "usr/sbin/slurmstepd-wlm")]);
            node
        });
        let described = NODES.iter().zip(&nodes).map(|(name, node)| {
            let port = node.addr.port();
            format!("NodeName={name} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=2 RealMemory=1000\n")
        });
        let settings = format!(
            "ClusterName=test SlurmctldHost=localhost(127.0.0.1) SlurmctldPort={} SlurmdPort={} SlurmUser=root
             CommunicationParameters=NoCtldInAddrAny,NoInAddrAny AuthInfo=socket={at}/munge PluginDir={}
             StateSaveLocation={at}/state SlurmdSpoolDir={at}/%n SlurmctldPidFile={at}/pid SlurmdPidFile={at}/%n.pid
             ProctrackType=proctrack/linuxproc SelectType=select/cons_tres SelectTypeParameters=CR_CPU_Memory
             DefMemPerCPU=100 SlurmdParameters=config_overrides MailProg=/bin/true KillWait=2
             SchedulerParameters=batch_sched_delay=0,sched_interval=1 MinJobAge=3600",
            controller.addr.port(),
            free_addr().port(),
            libraries().join("slurm-wlm").display(),
        );
        let lines = settings
            .split_whitespace()
            .map(|setting| format!("{setting}\n"));
        let partition = "PartitionName=main Nodes=n1,n2 Default=YES State=UP\n".to_owned();
        let config: String = lines.chain(described).chain([partition]).collect();
        fs::write(dir.path().join("slurm.conf"), config).expect("the folder is writable");
        wait_until("munged listens", || dir.path().join("munge").exists());

        let mut controller = controller;
        controller.args(["-D"]);
        let cluster = Self {
            controller: controller.start(),
            nodes: nodes.map(Recipe::start).into(),
            munge,
            dir,
        };
        wait_until("both nodes are idle", || {
            cluster.run("sinfo -h -o %D:%T") == "2:idle"
        });
        cluster
    }

    /// The variables with which a program finds Slurm's commands, and they find this cluster.
    pub fn env(&self) -> Vec<(String, String)> {
        variables(self.dir.path())
    }

    /// The folder of Slurm's commands.
    pub fn programs(&self) -> PathBuf {
        installed("slurm", "usr/bin")
    }

    /// Runs one of Slurm's commands, whose arguments have no spaces, and gives what it prints.
    pub fn run(&self, line: &str) -> String {
        let (name, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = program(self.dir.path(), &format!("usr/bin/{name}"));
        let output = command
            .args(arguments.split_whitespace())
            .output()
            .expect("it runs");
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success(),
            "{line}: {errors}{}",
            self.munge.log()
        );
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    /// Kills a node's daemon, which leaves its jobs running, and has the controller notice at once.
    pub fn kill_node(&mut self, name: &str) {
        let index = NODES.iter().position(|node| *node == name);
        self.nodes[index.expect("there is such a node")].stop();
        self.run(&format!(
            "scontrol update nodename={name} state=down reason=test"
        ));
    }

    /// The controller's daemon.
    pub fn controller(&mut self) -> &mut Server {
        &mut self.controller
    }

    /// Where the controller keeps what it knows of jobs: their scripts and environments too.
    pub fn records(&self) -> PathBuf {
        self.dir.path().join("state")
    }
}

fn libraries() -> PathBuf {
    installed("slurm", "usr/lib/x86_64-linux-gnu")
}

fn variables(dir: &Path) -> Vec<(String, String)> {
    let (libraries, programs) = (libraries(), installed("slurm", "usr/bin"));
    let path = env::var("PATH").expect("PATH is set");
    vec![
        ("PATH".into(), format!("{}:{path}", programs.display())),
        (
            "LD_LIBRARY_PATH".into(),
            format!("{0}:{0}/slurm-wlm", libraries.display()),
        ),
        ("SLURM_CONF".into(), format!("{}/slurm.conf", dir.display())),
    ]
}

fn program(dir: &Path, path: &str) -> Command {
    let mut command = Command::new(installed("slurm", path));
    command.envs(variables(dir));
    command
}

/// Slurm listens on the address of its host's name, so each daemon is on a host called `localhost`.
fn daemon(dir: &Path, name: &str) -> Recipe {
    let mut recipe = Recipe::new("unshare".into());
    recipe.args([
        "--uts",
        "sh",
        "-c",
        r#"hostname localhost && exec "$@""#,
        "sh",
    ]);
    recipe.args([installed("slurm", &format!("usr/sbin/{name}"))]);
    recipe.env = variables(dir);
    recipe
}
