//! Journals, the folder of snapshots and logs, and published releases.

use std::time::Duration;

use tower_ballast::policy::Severity;
use tower_ballast_clients::publish::Publisher;
use tower_ballast_replay::{Cleanup, Outcome, ReplayOptions, Runner};

use crate::Fixture;

crate::on_both!(for ["0.1.0", "0.2.0", "0.3.0"]: every_run_stands_as_it_was_left);

/// The runner, and the ids in the order of `write_fixture.rs`.
pub(crate) async fn open(fixture: &Fixture) -> (Runner, Vec<String>) {
    let ids = fixture
        .sql("SELECT id FROM ballast_runs ORDER BY number")
        .await;
    let runner = Runner::new(&fixture.open().await, fixture.path("state.jobs"));
    (runner.environment([("PATH", "/usr/bin:/bin")]), ids)
}

async fn every_run_stands_as_it_was_left(fixture: Fixture) {
    let (runner, ids) = open(&fixture).await;
    let mut found = Vec::new();
    for id in &ids[..9] {
        let run = runner.status(id).await.unwrap();
        let original = ids
            .iter()
            .position(|id| Some(&**id) == run.original_run_id());
        found.push((run.job().to_owned(), run.outcome(), original));
    }
    let expected = [
        ("rain", Outcome::Complete, None),
        ("rain", Outcome::Complete, None),
        ("rain", Outcome::RolledBack, None),
        ("mail", Outcome::Complete, None),
        ("mail", Outcome::Unfinished, Some(3)),
        ("broken", Outcome::Failed, None),
        ("broken", Outcome::Failed, Some(5)),
        ("dice", Outcome::Complete, None),
        ("dice", Outcome::Diverged, Some(7)),
    ];
    assert_eq!(
        found,
        expected.map(|(job, outcome, of)| (job.to_owned(), outcome, of))
    );
}

#[tokio::test]
async fn stories_are_told_with_their_logs_and_differences() {
    let fixture = Fixture::sqlite();
    let (runner, ids) = open(&fixture).await;
    for (run, told) in [
        (0, "STAC item rain, version 1"),
        (1, "model version 1"),
        (2, "given by operator: bad data"),
        (3, "resolved as applied by operator: it arrived"),
        (5, "no gauge"),
        (8, "+6"),
    ] {
        let story = runner.story(&ids[run]).await.unwrap().to_string();
        assert!(story.contains(told), "{told:?} is not in:\n{story}");
    }
}

#[tokio::test]
async fn a_run_replays_from_its_snapshots_alone_and_passes_the_gate() {
    let fixture = Fixture::sqlite().aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let replay = runner
        .replay(&ids[0], ReplayOptions::new("test"))
        .await
        .unwrap();
    assert_eq!(
        (replay.outcome(), replay.delta_ok()),
        (Outcome::Complete, Some(true))
    );
    for run in [&ids[1], replay.run_id()] {
        let findings = runner.check(run).await.unwrap();
        assert!(
            findings.iter().all(|f| f.severity() == Severity::Warning),
            "{findings:?}"
        );
    }
}

/// An approval is of a digest of the plan, so a plan must be written out again exactly as it was.
#[tokio::test]
async fn an_approval_still_holds() {
    let fixture = Fixture::sqlite().aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let runner = runner.function("send", |_| async { Ok(()) });
    let replay = runner
        .replay(&ids[3], ReplayOptions::new("audit"))
        .await
        .unwrap();
    assert_eq!(
        (replay.run_id(), replay.outcome()),
        (&*ids[4], Outcome::Complete)
    );
}

#[tokio::test]
async fn releases_verify_and_roll_back() {
    let fixture = Fixture::sqlite().aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let publisher = Publisher::folder(fixture.path("site")).unwrap();
    let history = publisher.history().await.unwrap();
    let moves: Vec<_> = history
        .iter()
        .map(|p| (p.release(), p.is_rollback()))
        .collect();
    let expected = [(0, false), (1, false), (2, false), (1, true)];
    assert_eq!(moves, expected.map(|(run, back)| (&*ids[run], back)));
    for id in &ids[..3] {
        assert_eq!(publisher.verify(id).await.unwrap().files().len(), 2);
    }
    assert_eq!(fixture.read("site/current/count/mm"), "2\nx1\n");

    runner.rollback(&ids[1]).await.unwrap();
    runner
        .approve(&ids[1], "operator", "test", None)
        .await
        .unwrap();
    assert_eq!(
        runner.rollback(&ids[1]).await.unwrap().outcome(),
        Outcome::RolledBack
    );
    assert_eq!(fixture.read("site/current/count/mm"), "1\nx1\n");
}

#[tokio::test]
async fn cleaning_up_keeps_what_the_old_releases_need() {
    let fixture = Fixture::sqlite().aged(Duration::ZERO).await;
    let (runner, ids) = open(&fixture).await;
    let cleaned = runner.gc(Cleanup::default().keep(0)).await.unwrap();
    assert!(cleaned.removed_runs().contains(&ids[2]));
    let withdrawn = format!("{:?}", runner.check(&ids[2]).await.unwrap());
    assert!(!withdrawn.contains("lineage:"), "{withdrawn}");
    for id in &ids[..2] {
        let replay = runner.replay(id, ReplayOptions::new("test")).await.unwrap();
        assert_eq!(replay.delta_ok(), Some(true));
    }
}

/// Its step has no outputs and stated no effect, which a job file can no longer do.
#[tokio::test]
async fn a_failed_run_gets_a_new_attempt() {
    for release in ["0.1.0", "0.2.0"] {
        let fixture = Fixture::of(release).aged(Duration::ZERO).await;
        let (runner, ids) = open(&fixture).await;
        let run = runner.retry(&ids[5]).await.unwrap();
        let story = runner.story(run.run_id()).await.unwrap().to_string();
        assert!(story.contains("broken: attempt 2, tier 1"), "{story}");
        let findings = format!("{:?}", runner.check(run.run_id()).await.unwrap());
        assert!(
            !findings.contains("lineage:") && !findings.contains("retries:"),
            "{findings}"
        );
    }
}
