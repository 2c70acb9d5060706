//! The formats that release 0.2.0 added: its journal, the cache, a job in Slurm, and a pruned ledger.

use std::time::Duration;

use ballast_tests::{Slurm, ballast};
use serde_json::{Value, json};
use tower_ballast_replay::{Job, Outcome, ReplayOptions, Runner};
use tower_ballast_store::LedgerStore;

use crate::{Fixture, runs::open};

crate::on_both!(for ["0.2.0", "0.3.0"]: records_stand_as_they_were_left);

async fn fixture() -> Fixture {
    Fixture::of("0.2.0").aged(Duration::ZERO).await
}

async fn story(runner: &Runner, id: &str) -> Value {
    json!(runner.story(id).await.unwrap())
}

async fn records_stand_as_they_were_left(fixture: Fixture) {
    let fixture = fixture.aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let mut found = Vec::new();
    for id in &ids[9..14] {
        let story = story(&runner, id).await;
        let step = &story["steps"][0];
        found.push(json!([
            story["state"],
            story["params"]["day"],
            step["attempts"],
            step["reused_from"]
        ]));
    }
    let expected = [
        json!(["COMPLETE", "monday", 1, null]),
        json!(["SUPERSEDED", "monday", 2, null]),
        json!(["COMPLETE", "monday", 0, ids[9]]),
        json!(["COMPLETE", "monday", 0, ids[9]]),
        json!(["EXECUTE", null, 1, null]),
    ];
    assert_eq!(found, expected);

    let ledger = LedgerStore::new(&fixture.open().await);
    assert_eq!(ledger.pruned().await.unwrap().unwrap().entries(), 1);
    assert!(ledger.verify(None).await.unwrap().unwrap().entries() > 1);
}

#[tokio::test]
async fn a_reused_run_replays_and_rolls_back_and_a_retired_one_says_why_not() {
    let fixture = fixture().await;
    let (runner, ids) = open(&fixture).await;
    let replay = async |run: usize| runner.replay(&ids[run], ReplayOptions::new("test")).await;
    assert_eq!(replay(12).await.unwrap().delta_ok(), Some(true));
    assert!(replay(9).await.unwrap_err().to_string().contains("retired"));

    runner.rollback(&ids[12]).await.unwrap();
    runner
        .approve(&ids[12], "operator", "test", None)
        .await
        .unwrap();
    assert_eq!(
        runner.rollback(&ids[12]).await.unwrap().outcome(),
        Outcome::RolledBack
    );
    let current = fixture
        .path("daily/site/monday/current")
        .canonicalize()
        .unwrap();
    assert!(current.ends_with(&ids[11]));
}

/// That release did not record which programs had made an output.
#[tokio::test]
async fn a_step_in_the_old_cache_runs_once_more() {
    let fixture = fixture().await;
    let (runner, _) = open(&fixture).await;
    let job = Job::load(fixture.path("daily/daily.job.toml")).unwrap();
    let job = job.with_params([("day", "monday")]).unwrap();
    for status in ["finished", "reused"] {
        runner.run(&job).await.unwrap();
        assert_eq!(story(&runner, "last").await["steps"][0]["status"], status);
    }
}

#[tokio::test]
#[ignore = "needs Slurm"]
async fn a_job_that_slurm_has_forgotten_is_concluded_from_its_folder() {
    let (fixture, slurm) = (fixture().await, Slurm::start());
    let mut resume = ballast();
    resume.current_dir(fixture.path("")).envs(slurm.env());
    resume.args([
        "run",
        "--resume=last",
        "--executor=slurm",
        "--store=state.db",
    ]);
    let output = resume.output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let (_, ids) = open(&fixture).await;
    assert_eq!(
        fixture.read(&format!("state.jobs/runs/{}/outputs/send/o", ids[13])),
        "sent\n"
    );
    assert_eq!(slurm.run("squeue -h -t all"), "");
}
