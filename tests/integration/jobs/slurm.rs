//! The `ballast` command on a real Slurm cluster of two nodes.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use ballast_tests::{Slurm, ballast, wait_until};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

const SECRET: &str = "it's a $ecret\nof two lines";
/// Waits while the file `hold` exists, which it no longer does once the test's folder is removed.
const WAIT: &str = "while [ -e $SITE/hold ]; do sleep 0.1; done";

struct Site {
    slurm: Slurm,
    folder: TempDir,
}

/// A runner that is killed if its test fails.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Running {
    fn code(mut self) -> Option<i32> {
        self.0.wait().unwrap().code()
    }
}

impl Site {
    fn new() -> Self {
        Self {
            slurm: Slurm::start(),
            folder: TempDir::with_prefix("a 100%job's ").unwrap(),
        }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// One step, `a`, which first adds its node to the file `starts`.
    fn job(&self, top: &str, script: &str, settings: &str) {
        let script =
            format!("echo $SLURMD_NODENAME >>$SITE/starts; {script}").replace("$SITE", "\"$SITE\"");
        let step = format!("run = ['sh', '-c', '''{script} ''']\noutputs = ['o']\n{settings}");
        let job = format!(
            "name = 'j'\nenv = ['SITE']\nretry.base_delay = '1ms'\n{top}\n[steps.a]\n{step}"
        );
        fs::write(self.path("j.job.toml"), job).unwrap();
        fs::write(self.path("starts"), "").unwrap();
    }

    /// Puts `script` in front of one of Slurm's commands, which is `$REAL` there.
    fn wrap(&self, program: &str, script: &str) {
        let (real, wrapper) = (
            self.slurm.programs().join(program),
            self.path("bin").join(program),
        );
        fs::create_dir_all(self.path("bin")).unwrap();
        let text = format!(
            "#!/bin/sh\nREAL={}\n{script}\nexec $REAL \"$@\"\n",
            real.display()
        );
        fs::write(&wrapper, text).unwrap();
        fs::set_permissions(wrapper, fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn hold(&self, held: bool) {
        match held {
            true => fs::write(self.path("hold"), "").unwrap(),
            false => fs::remove_file(self.path("hold")).unwrap(),
        }
    }

    fn starts(&self) -> Vec<String> {
        self.read("starts").lines().map(Into::into).collect()
    }

    fn command(&self, line: &str) -> Command {
        let mut command = ballast();
        command
            .current_dir(&self.folder)
            .env_clear()
            .envs(self.slurm.env());
        let path = self
            .slurm
            .env()
            .into_iter()
            .find(|(name, _)| name == "PATH");
        command
            .env(
                "PATH",
                format!("{}:{}", self.path("bin").display(), path.unwrap().1),
            )
            .env("SITE", self.folder.path())
            .env("TOKEN", SECRET)
            .env("UNLISTED", "1");
        command.args(line.split(' '));
        command
    }

    /// Starts a command, and waits until the step has started so many times in all.
    fn start(&self, line: &str, starts: usize) -> Running {
        let mut command = self.command(&format!("{line} --executor slurm -q"));
        let mut runner = Running(command.stdout(Stdio::null()).spawn().unwrap());
        wait_until("the step starts", || {
            assert_eq!(runner.0.try_wait().unwrap(), None);
            self.starts().len() >= starts
        });
        runner
    }

    #[track_caller]
    fn json(&self, line: &str, code: i32) -> Value {
        let output = self.command(&format!("{line} --json")).output().unwrap();
        let [stdout, stderr] =
            [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
        assert_eq!(output.status.code(), Some(code), "{line}: {stdout}{stderr}");
        stdout.parse().unwrap_or_else(|_| stderr.into())
    }

    /// The last run's attempts, and the tier of the last of them.
    fn tried(&self) -> String {
        let step = &self.json("story last", 0)["steps"][0];
        format!("{} at tier {}", step["attempts"], step["tier"])
    }

    /// The state of every job that was ever submitted.
    fn jobs(&self) -> String {
        self.slurm
            .run("squeue -h -t all -S i -o %T")
            .replace('\n', " ")
    }
}

fn any_file_has(folder: &Path, text: &str) -> bool {
    let grep = Command::new("grep")
        .args(["-rqF", text])
        .arg(folder)
        .status();
    grep.unwrap().success()
}

#[test]
#[ignore = "needs Slurm"]
fn a_step_gets_its_resources_and_secrets_and_the_queue_gets_no_secret() {
    let site = Site::new();
    let script = r#"[ $((BALLAST_DEADLINE - $(date +%s))) -gt 86000 ] && echo said; echo "$TOKEN,$UNLISTED,$SLURM_CPUS_PER_TASK,$SLURM_MEM_PER_NODE" >out/o"#;
    let resources = "resources = { cpus = 2, memory = '0.5GiB' }";
    site.job(
        "secrets = ['TOKEN']\npublish.to = 'site'",
        &format!("{WAIT}; {script}"),
        resources,
    );
    site.hold(true);
    let runner = site.start("run j.job.toml", 1);
    let records = site.slurm.records();
    assert!(any_file_has(&records, "SITE=") && !any_file_has(&records, "of two lines"));
    assert!(!any_file_has(&site.path(".ballast"), "of two lines"));
    site.hold(false);
    assert_eq!(runner.code(), Some(0));
    assert_eq!(site.read("site/current/a/o"), format!("{SECRET},,2,512\n"));

    let replay = site
        .command("replay last --reason audit --executor slurm --stream")
        .output()
        .unwrap();
    assert!(
        replay.status.success() && String::from_utf8_lossy(&replay.stderr).contains("a | said\n")
    );
}

#[test]
#[ignore = "needs Slurm"]
fn each_ending_has_its_tier() {
    let site = Site::new();
    let once = "retry.max_attempts = 1";
    for (script, settings, tried, cause) in [
        (
            "exit 75",
            "retry.max_attempts = 2",
            "3 at tier 2",
            "exited with 75",
        ),
        ("exit 3", "", "1 at tier 1", "exited with 3"),
        ("kill -9 $$", "", "2 at tier 2", "killed by signal 9"),
        (
            "sleep 300",
            &format!("{once}\ntimeout = '1s'"),
            "2 at tier 2",
            "timed out",
        ),
        (
            "true",
            "resources.memory = '1TiB'",
            "1 at tier 1",
            "`sbatch`",
        ),
        (
            "true",
            "resources.cpus = 99",
            "1 at tier 1",
            "cannot start its job",
        ),
    ] {
        site.job("", script, settings);
        let found = site.json("run j.job.toml --executor slurm", 1)["cause"].to_string();
        assert!(found.contains(cause), "{script}: {found}");
        assert_eq!(site.tried(), tried, "{script}");
    }
    assert_eq!(site.slurm.run("squeue -h"), "");
}

#[test]
#[ignore = "needs Slurm"]
fn a_killed_runner_finds_its_job_again_even_that_of_an_irreversible_step() {
    let site = Site::new();
    site.job(
        "",
        &format!("{WAIT}; touch out/o"),
        "effect = 'irreversible'",
    );
    site.hold(true);
    drop(site.start("run j.job.toml", 1));
    assert!(
        site.json("run --resume last", 1)
            .to_string()
            .contains("--executor slurm")
    );
    site.hold(false);
    site.json("run --resume last --executor slurm", 0);
    assert_eq!(
        (&*site.jobs(), &*site.tried()),
        ("COMPLETED", "1 at tier 1")
    );
}

#[test]
#[ignore = "needs Slurm"]
fn stopping_or_cancelling_ends_the_job_and_spends_no_tier() {
    let site = Site::new();
    site.job(
        "",
        &format!("{WAIT}; touch out/o"),
        "retry.max_attempts = 1",
    );
    site.hold(true);
    let runner = site.start("run j.job.toml", 1);
    kill_process(Pid::from_child(&runner.0), Signal::TERM).unwrap();
    assert_eq!((runner.code(), &*site.jobs()), (Some(1), "CANCELLED"));

    drop(site.start("run --resume last", 2));
    site.json("cancel last", 0);
    assert_eq!(site.jobs(), "CANCELLED CANCELLED");

    site.hold(false);
    site.json("run --resume last", 0);
    assert_eq!(site.tried(), "3 at tier 1");
    site.json("check --run last", 0);
}

/// The cluster has no accounting, so a script refuses as `sbatch` does under a QOS.
#[test]
#[ignore = "needs Slurm"]
fn steps_take_turns_under_a_submit_limit_and_share_their_polls() {
    let site = Site::new();
    let refusal = r#"echo "sbatch: error: $(cat "$SITE/limit")" >&2
        echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)" >&2"#;
    site.wrap(
        "sbatch",
        &format!(r#"[ -e "$SITE/limit" ] && {{ {refusal}; echo >>"$SITE/refusals"; exit 1; }}"#),
    );
    site.wrap("squeue", r#"echo "$*" >>"$SITE/polls""#);
    let steps =
        (0..11).map(|n| format!("steps.s{n} = {{ run = ['touch', 'out/o'], outputs = ['o'] }}\n"));
    site.job(
        &format!("retry.max_attempts = 1\n{}", String::from_iter(steps)),
        "touch out/o",
        "",
    );

    fs::write(site.path("limit"), "QOSMaxSubmitJobPerUserLimit").unwrap();
    let (began, runner) = (std::time::Instant::now(), site.start("run j.job.toml", 0));
    wait_until("each step is refused, and one keeps trying", || {
        site.read("refusals").len() > 16
    });
    fs::remove_file(site.path("limit")).unwrap();
    assert_eq!((runner.code(), &*site.tried()), (Some(0), "1 at tier 1"));
    let polls = site.read("polls");
    assert!(polls.lines().count() as f64 <= 1.0 + began.elapsed().as_secs_f64() * 4.0);
    assert!(
        polls.lines().all(|poll| poll.contains("--user=")),
        "{polls}"
    );

    fs::write(site.path("limit"), "QOSMaxWallDurationPerJobLimit").unwrap();
    let cause = site.json("run j.job.toml --executor slurm", 1)["cause"].to_string();
    assert!(
        cause.contains("cannot start its job") && cause.contains("QOSMaxWall"),
        "{cause}"
    );
}

#[test]
#[ignore = "needs Slurm"]
fn time_spent_suspended_is_not_the_steps() {
    let site = Site::new();
    site.job("", &format!("{WAIT}; touch out/o"), "timeout = '7s'");
    site.wrap("squeue", r#"$REAL -h -o %T >>"$SITE/states""#);
    site.hold(true);
    let runner = site.start("run j.job.toml", 1);
    site.slurm.run("scontrol suspend 1");
    std::thread::sleep(std::time::Duration::from_secs(8));
    site.slurm.run("scontrol resume 1");
    fs::write(site.path("states"), "").unwrap();
    wait_until("the runner has seen it run again", || {
        site.read("states").matches("RUNNING").count() > 1
    });
    site.hold(false);
    assert_eq!((runner.code(), &*site.jobs()), (Some(0), "COMPLETED"));
}

/// A second cluster needs `slurmdbd`, so the scripts demand `--clusters` and take it out.
#[test]
#[ignore = "needs Slurm"]
fn a_runner_with_another_environment_looks_on_the_cluster_that_took_the_job() {
    let site = Site::new();
    for program in ["sbatch", "squeue", "scancel"] {
        site.wrap(program, r#"[ "$1" = --clusters=gpu ] || { echo "not on this cluster" >&2; touch "$SITE/astray"; exit 1; }; shift"#);
    }
    site.job("", &format!("{WAIT}; touch out/o"), "");
    site.hold(true);
    let mut command = site.command("run j.job.toml --executor slurm -q");
    let runner = Running(command.env("SBATCH_CLUSTERS", "gpu").spawn().unwrap());
    wait_until("the step starts", || site.starts().len() == 1);
    drop(runner);
    site.json("cancel last", 0);
    assert_eq!(
        (&*site.jobs(), site.path("astray").exists()),
        ("CANCELLED", false)
    );
}

#[test]
#[ignore = "needs Slurm"]
fn a_controller_that_restarts_costs_no_attempt() {
    let mut site = Site::new();
    site.job("", &format!("{WAIT}; touch out/o $SITE/ended"), "");
    site.hold(true);
    let runner = site.start("run j.job.toml", 1);
    // Unlike a crash, this saves its state, though only after its port has closed.
    site.slurm.run("scontrol shutdown slurmctld");
    site.slurm.controller().wait_exit();
    site.hold(false);
    wait_until("the step ends", || site.path("ended").exists());
    site.slurm.controller().restart();
    assert_eq!((runner.code(), &*site.tried()), (Some(0), "1 at tier 1"));
}

#[test]
#[ignore = "needs Slurm"]
fn a_backfill_publishes_each_partition_once_although_a_node_and_the_runner_are_killed() {
    const DAYS: usize = 30;
    let mut site = Site::new();
    // Days 11 to 14 fill both nodes. What a lost job writes late must reach no release.
    let script = format!(
        "echo half >out/o; [ {{{{day}}}} -le 10 ] || {WAIT}; echo {{{{day}}}} >out/o; \
         [ ! -e $SITE/lost-$SLURMD_NODENAME ] || echo late >out/o"
    );
    site.job("params.day = {}\npublish.to = 'site/{{day}}'", &script, "");
    let backfill = format!("backfill j.job.toml --each day=1..{DAYS} --jobs 4");
    site.hold(true);
    let runner = site.start(&backfill, 14);
    site.slurm.kill_node("n2");
    fs::write(site.path("lost-n2"), "").unwrap();
    wait_until("the lost steps are queued again", || {
        site.jobs().matches("PENDING").count() == 2
    });
    drop(runner);
    site.hold(false);

    let backfilled = site.json(&format!("{backfill} --executor slurm"), 0);
    let partitions = backfilled["partitions"].as_array().unwrap();
    let states = ["COMPLETED", "NODE_FAIL", ""].map(|state| {
        site.jobs()
            .split(' ')
            .filter(|it| it.contains(state))
            .count()
    });
    assert_eq!(
        (partitions.len(), site.starts().len(), states),
        (DAYS, DAYS + 2, [DAYS, 2, DAYS + 2])
    );
    for (day, partition) in (1..).zip(partitions) {
        assert_eq!(partition["skipped"], day <= 10);
        assert_eq!(
            site.read(&format!("site/{day}/current/a/o")),
            format!("{day}\n")
        );
        assert_eq!(
            site.path(&format!("site/{day}/history"))
                .read_dir()
                .unwrap()
                .count(),
            1
        );
        let id = partition["run_id"].as_str().unwrap();
        assert_eq!(
            site.json(&format!("replay {id} --reason audit"), 0)["steps_matched"],
            1
        );
    }
}
