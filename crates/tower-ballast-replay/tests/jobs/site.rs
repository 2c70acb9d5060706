//! A folder with a store, in which tests write jobs and watch what their steps do.

use std::{
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::TempDir;
use tower_ballast::policy::Severity;
use tower_ballast_replay::{Job, ReplayOptions, Report, Runner};
use tower_ballast_store::Database;

pub(crate) struct Site {
    folder: TempDir,
    pub(crate) database: Database,
    pub(crate) runner: Runner,
}

pub(crate) async fn open(folder: &Path) -> (Database, Runner) {
    let database = Database::open(folder.join("state.db").to_str().unwrap())
        .await
        .unwrap();
    let runner = Runner::new(&database, folder.join("state.jobs")).environment(env(&[]));
    (database, runner)
}

/// `PATH`, and `extra`: nothing else of the real environment reaches a test.
pub(crate) fn env(extra: &[(&str, &str)]) -> Vec<(String, String)> {
    let extra = extra
        .iter()
        .map(|&(name, value)| (name.into(), value.into()));
    extra
        .chain([("PATH".into(), std::env::var("PATH").unwrap())])
        .collect()
}

/// A step that notes each start in `$SITE/NAME.starts`, and then runs `script`, where `$n` counts the starts.
/// It is pure unless `settings` say otherwise.
pub(crate) fn step(name: &str, script: &str, settings: &str) -> String {
    let effect = if settings.contains("effect") {
        ""
    } else {
        "effect = 'pure'"
    };
    format!(
        "[steps.{name}]\nrun = ['sh', '-c', '''echo $$ >>$SITE/{name}.starts; n=$(($(wc -l <$SITE/{name}.starts))); {script} ''']\n{settings}\n{effect}\n"
    )
}

impl Site {
    pub(crate) async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (database, runner) = open(folder.path()).await;
        Self {
            folder,
            database,
            runner,
        }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Writes `test.job.toml`, which publishes to `site/`, and loads it.
    pub(crate) fn job(&self, body: &str) -> Job {
        let body = body.replace("$SITE", self.folder.path().to_str().unwrap());
        self.write(
            "test.job.toml",
            format!("name = 'test'\nretry.base_delay = '1ms'\npublish.to = 'site'\n{body}"),
        );
        Job::load(self.path("test.job.toml")).unwrap()
    }

    pub(crate) async fn run(&self, body: &str) -> Report {
        self.runner.run(&self.job(body)).await.unwrap()
    }

    pub(crate) async fn replay(&self, run: &Report) -> Report {
        self.runner
            .replay(run.run_id(), ReplayOptions::new("test"))
            .await
            .unwrap()
    }

    pub(crate) async fn approve(&self, run: &Report) {
        self.runner
            .approve(run.run_id(), "reviewer", "checked", None)
            .await
            .unwrap();
    }

    pub(crate) async fn roll_back(&self, run: &Report) -> Report {
        self.runner.rollback(run.run_id()).await.unwrap();
        self.approve(run).await;
        self.runner.rollback(run.run_id()).await.unwrap()
    }

    /// What the gate fails a run for.
    pub(crate) async fn errors(&self, run: &Report) -> String {
        let mut problems = self.runner.check(run.run_id()).await.unwrap();
        problems.retain(|problem| problem.severity() == Severity::Error);
        problems.iter().map(ToString::to_string).collect()
    }

    pub(crate) fn starts(&self, step: &str) -> usize {
        fs::read_to_string(self.path(&format!("{step}.starts")))
            .map_or(0, |text| text.lines().count())
    }

    pub(crate) async fn timeline(&self, run: &str) -> Vec<String> {
        let story = json(&self.runner.story(run).await.unwrap());
        story["timeline"]
            .as_array()
            .unwrap()
            .iter()
            .map(|moment| moment["what"].as_str().unwrap().into())
            .collect()
    }

    /// The states that a run has moved through.
    pub(crate) async fn moves(&self, run: &str) -> String {
        let mut timeline = self.timeline(run).await;
        timeline.retain(|what| what.bytes().all(|byte| byte.is_ascii_uppercase()));
        timeline.join(" ")
    }

    /// The tier of each attempt.
    pub(crate) async fn tiers(&self, run: &Report) -> String {
        let timeline = self.timeline(run.run_id()).await;
        timeline
            .iter()
            .filter_map(|what| Some(what.split_once(", tier ")?.1))
            .collect()
    }

    /// The file in which this content is kept.
    pub(crate) fn snapshot(&self, content: &str) -> PathBuf {
        let digest = sha256(content);
        self.path(&format!("state.jobs/snapshots/{}/{digest}", &digest[..2]))
    }
}

pub(crate) fn sha256(content: &str) -> String {
    hex::encode(<sha2::Sha256 as sha2::Digest>::digest(content))
}

pub(crate) fn json(value: &impl serde::Serialize) -> Value {
    serde_json::to_value(value).unwrap()
}

pub(crate) fn lineage(run: &Report) -> Vec<Value> {
    let text = fs::read_to_string(run.folder().join("lineage.jsonl")).unwrap();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

#[track_caller]
pub(crate) fn says(text: impl ToString, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub(crate) async fn until(what: &str, condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed() < Duration::from_secs(120),
            "waited in vain until {what}"
        );
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

/// A killed orphan stays a zombie where nothing reaps it, as in many containers.
pub(crate) fn is_alive(pid: &str) -> bool {
    let pid = rustix::process::Pid::from_raw(pid.trim().parse().unwrap()).unwrap();
    let zombie = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_nonzero()))
        .is_ok_and(|stat| stat.contains(") Z "));
    !zombie && rustix::process::test_kill_process(pid).is_ok()
}
