use tempfile::TempDir;
use tower_ballast_replay::{Error, Job, ReplayOptions, Report, Runner};
use tower_ballast_store::Database;

/// A runner that sees `PATH` and the given variables, and a folder for its jobs.
pub(crate) struct Site {
    pub(crate) folder: TempDir,
    pub(crate) runner: Runner,
}

impl Site {
    pub(crate) async fn new(store: Option<&str>, env: &[(&str, String)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let database =
            Database::open(store.unwrap_or(folder.path().join("state.db").to_str().unwrap()))
                .await
                .unwrap();
        let env = env
            .iter()
            .cloned()
            .chain([("PATH", std::env::var("PATH").unwrap())]);
        Self {
            runner: Runner::new(&database, folder.path().join("state.jobs")).environment(env),
            folder,
        }
    }

    /// Runs a job whose one step, `a`, reads the input `x` if there is one and writes `o`.
    pub(crate) async fn run(&self, top: &str, script: &str) -> Result<Report, Error> {
        let inputs = if top.contains("inputs.x") {
            "['x']"
        } else {
            "[]"
        };
        let step = format!(
            "steps.a = {{ run = ['sh', '-c', '{script}'], inputs = {inputs}, outputs = ['o'] }}"
        );
        self.runner
            .run(&Job::parse(
                &format!("name = 'test'\n{top}\n{step}"),
                self.folder.path(),
            )?)
            .await
    }

    pub(crate) async fn replay(&self, run: &Report) -> Report {
        self.runner
            .replay(run.run_id(), ReplayOptions::new("test"))
            .await
            .unwrap()
    }

    pub(crate) async fn roll_back(&self, run: &Report) -> Report {
        self.runner.rollback(run.run_id()).await.unwrap();
        self.runner
            .approve(run.run_id(), "reviewer", "bad data", None)
            .await
            .unwrap();
        self.runner.rollback(run.run_id()).await.unwrap()
    }

    /// Deletes the snapshot of this content, so that a replay has to fetch it again.
    pub(crate) fn forget(&self, content: &str) {
        let digest = tower_ballast::governance::Digest::of(content).to_string();
        let digest = digest.trim_start_matches("sha256:");
        std::fs::remove_file(
            self.folder
                .path()
                .join("state.jobs/snapshots")
                .join(&digest[..2])
                .join(digest),
        )
        .unwrap();
    }
}

pub(crate) fn published(run: &Report) -> String {
    serde_json::to_value(run).unwrap()["published"]
        .as_str()
        .unwrap_or_else(|| panic!("{run}"))
        .into()
}

/// The output of a run that published nothing.
pub(crate) fn output(run: &Report) -> String {
    std::fs::read_to_string(run.folder().join("outputs/a/o")).unwrap_or_else(|_| panic!("{run}"))
}
