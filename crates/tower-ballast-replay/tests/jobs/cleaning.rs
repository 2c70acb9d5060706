use std::fs;

use tower_ballast_replay::{Cleanup, Outcome, ReplayOptions, Report, Runner, State};
use tower_ballast_store::Database;

use crate::site::{Site, json, says, step, until};

async fn release(site: &Site, data: &str) -> Report {
    site.write("data", data);
    let copy = step(
        "a",
        "echo said; cat in/data in/data >out/o",
        "inputs = ['data']\noutputs = ['o']",
    );
    site.run(&format!("reuse = true\ninputs.data.path = 'data'\n{copy}"))
        .await
}

async fn keep(site: &Site, releases: usize) -> Vec<String> {
    let cleaned = site.runner.gc(Cleanup::default().keep(releases)).await;
    cleaned.unwrap().removed_runs().into()
}

fn has_files(site: &Site, run: &Report, data: &str) -> [bool; 4] {
    let published = site.path(&format!("site/releases/{}", run.run_id()));
    [
        site.snapshot(data),
        site.snapshot(&data.repeat(2)),
        published,
        run.folder().join("steps"),
    ]
    .map(|path| path.exists())
}

#[tokio::test]
async fn a_retired_run_keeps_only_its_story_and_the_others_check_replay_and_roll_back() {
    let site = Site::new().await;
    let old = release(&site, "1").await;
    let replay = site.replay(&old).await;
    let kept = [release(&site, "2").await, release(&site, "3").await];
    let planned = site
        .runner
        .gc(Cleanup::default().keep(0).dry_run(true))
        .await
        .unwrap();
    assert_eq!(has_files(&site, &old, "1"), [true; 4]);

    let cleaned = site.runner.gc(Cleanup::default().keep(0)).await.unwrap();
    assert_eq!(cleaned.removed_runs(), [old.run_id(), replay.run_id()]);
    assert_eq!(
        (planned.removed_runs(), planned.freed_bytes()),
        (cleaned.removed_runs(), cleaned.freed_bytes())
    );
    assert_eq!(has_files(&site, &old, "1"), [false; 4]);
    assert_eq!(site.path("site.replays").read_dir().unwrap().count(), 0);
    says(
        site.runner.story(old.run_id()).await.unwrap(),
        &["COMPLETE", "a: finished", "retired"],
    );
    let refused = site
        .runner
        .replay(old.run_id(), ReplayOptions::new("audit"))
        .await;
    says(refused.unwrap_err(), &["was retired"]);
    assert_eq!(
        site.runner
            .gc(Cleanup::default().keep(0))
            .await
            .unwrap()
            .freed_bytes(),
        0
    );

    for run in &kept {
        assert_eq!(site.errors(run).await, "");
        assert_eq!(site.replay(run).await.delta_ok(), Some(true));
    }
    assert_eq!(
        site.roll_back(&kept[1]).await.outcome(),
        Outcome::RolledBack
    );
    says(
        site.runner.rollback(kept[0].run_id()).await.unwrap_err(),
        &["was retired"],
    );
}

#[tokio::test]
async fn a_release_that_is_current_again_stays_with_its_predecessor_and_so_does_what_was_reused() {
    let site = Site::new().await;
    let mut runs = Vec::new();
    for data in ["1", "1", "2", "3"] {
        runs.push(release(&site, data).await);
    }
    site.roll_back(&runs[3]).await;
    assert_eq!(keep(&site, 0).await, [runs[0].run_id(), runs[3].run_id()]);
    assert_eq!(site.replay(&runs[1]).await.delta_ok(), Some(true));
    site.roll_back(&runs[2]).await;
    assert_eq!(site.read("site/current/a/o"), "11");
}

#[tokio::test]
async fn each_target_keeps_its_own_releases() {
    let site = Site::new().await;
    let text = "name = 'j'\nparams.day = {}\npublish.to = '{{day}}'\nsteps.a = { run = ['true'], effect = 'pure' }";
    let job = tower_ballast_replay::Job::parse(text, site.path("")).unwrap();
    let mut ids = Vec::new();
    for day in ["1", "2", "2", "2", "2"] {
        let run = site
            .runner
            .run(&job.with_params([("day", day)]).unwrap())
            .await
            .unwrap();
        ids.push(run.run_id().to_owned());
    }
    assert_eq!(keep(&site, 3).await, ids[1..2]);
}

#[tokio::test]
async fn runs_that_are_running_or_await_a_person_stay() {
    let site = Site::new().await;
    let unknown = site
        .run(&step("pay", "false", "effect = 'irreversible'"))
        .await;
    let unapproved = site
        .run(&step("mail", "true", "effect = 'repeatable'"))
        .await;
    site.replay(&unapproved).await;
    let held = step("first", "echo early >out/o", "outputs = ['o']")
        + &step(
            "held",
            "until [ -e $SITE/go ]; do sleep 0.01; done",
            "after = ['first']",
        );
    let meanwhile = async {
        until("it is held", || site.starts("held") == 1).await;
        release(&site, "1").await;
        release(&site, "2").await;
        let cleaned = site.runner.gc(Cleanup::default().keep(0)).await.unwrap();
        site.write("go", "");
        json(&cleaned)
    };
    let (running, cleaned) = tokio::join!(site.run(&held), meanwhile);
    let waiting = [&unknown, &unapproved, &running].map(Report::run_id);
    assert_eq!(
        (&cleaned["waiting_runs"], &cleaned["removed_runs"]),
        (&json(&waiting), &json(&[0; 0]))
    );
    assert!(site.snapshot("early\n").exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn cleaning_without_a_pause_never_takes_a_file_from_under_a_run() {
    let site = Site::new().await;
    let runner = site.runner.clone();
    let cleaning = tokio::spawn(async move {
        loop {
            runner.gc(Cleanup::default().keep(0)).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(15)).await;
        }
    });
    for data in ["1", "2", "3", "1", "2", "3"] {
        let run = release(&site, data).await;
        assert_eq!(
            (run.state(), &*site.tiers(&run).await.replace('1', "")),
            (State::Complete, "")
        );
        assert_eq!(site.replay(&run).await.delta_ok(), Some(true));
    }
    assert!(!cleaning.is_finished());
    cleaning.abort();
}

#[tokio::test]
async fn alone_it_removes_only_what_no_run_needs_and_finishes_a_retirement_that_was_cut_short() {
    let site = Site::new().await;
    let old = release(&site, "1").await;
    release(&site, "2").await;
    release(&site, "3").await;
    site.write("lone", "stray");
    let refused = "inputs = { a.path = 'lone', b.path = 'absent' }\nsteps.s = { run = ['true'], effect = 'pure' }";
    site.runner.run(&site.job(refused)).await.unwrap_err();
    assert_eq!(
        site.runner
            .gc(Cleanup::default())
            .await
            .unwrap()
            .freed_bytes(),
        5
    );
    assert_eq!(has_files(&site, &old, "1"), [true; 4]);

    fs::rename(site.path("site/manifests"), site.path("aside")).unwrap();
    site.write("site/manifests", "in the way");
    site.runner
        .gc(Cleanup::default().keep(0))
        .await
        .unwrap_err();
    fs::remove_file(site.path("site/manifests")).unwrap();
    fs::rename(site.path("aside"), site.path("site/manifests")).unwrap();
    fs::rename(site.path("site"), site.path("off")).unwrap();
    says(
        site.runner.gc(Cleanup::default()).await.unwrap(),
        &["cannot be read"],
    );
    fs::rename(site.path("off"), site.path("site")).unwrap();
    site.runner.gc(Cleanup::default()).await.unwrap();
    assert_eq!(has_files(&site, &old, "1"), [false; 4]);
}

#[tokio::test]
async fn another_stores_snapshots_are_not_taken_for_unneeded() {
    let site = Site::new().await;
    let run = release(&site, "1").await;
    let other = Database::open(site.path("other.db").to_str().unwrap())
        .await
        .unwrap();
    let refused = Runner::new(&other, site.path("state.jobs"))
        .gc(Cleanup::default())
        .await;
    says(refused.unwrap_err(), &["this store does not know"]);
    assert_eq!(has_files(&site, &run, "1"), [true; 4]);
}

#[tokio::test]
async fn a_target_that_cannot_be_read_keeps_its_runs_and_the_others_are_cleaned() {
    let site = Site::new().await;
    let old = release(&site, "1").await;
    release(&site, "2").await;
    release(&site, "3").await;
    fs::rename(site.path("site"), site.path("off")).unwrap();
    let other = "name = 'other'\nsteps.a = { run = ['true'], effect = 'pure' }";
    let other = tower_ballast_replay::Job::parse(other, site.path("")).unwrap();
    // Absent, an empty mount point, and a copy in which `current` is a folder.
    for made in ["", "site", "site/current"] {
        fs::create_dir_all(site.path(made)).unwrap();
        let run = site.runner.run(&other).await.unwrap();
        let cleaned = site.runner.gc(Cleanup::default().keep(0)).await.unwrap();
        assert_eq!(cleaned.removed_runs(), [run.run_id()]);
        says(cleaned, &["site, which cannot be read"]);
    }
    fs::remove_dir_all(site.path("site")).unwrap();
    fs::rename(site.path("off"), site.path("site")).unwrap();
    assert_eq!(keep(&site, 0).await, [old.run_id()]);
    assert_eq!(has_files(&site, &old, "1"), [false; 4]);
}

#[tokio::test]
async fn the_release_that_current_was_pointed_at_by_hand_stays() {
    let site = Site::new().await;
    let mut runs = Vec::new();
    for data in ["1", "2", "3", "4"] {
        runs.push(release(&site, data).await);
    }
    fs::remove_file(site.path("site/current")).unwrap();
    let oldest = format!("releases/{}", runs[0].run_id());
    std::os::unix::fs::symlink(oldest, site.path("site/current")).unwrap();
    assert_eq!(keep(&site, 1).await, [runs[1].run_id()]);
    assert_eq!(site.read("site/current/a/o"), "11");
}

#[tokio::test]
async fn job_files_of_one_name_that_publish_nothing_are_counted_apart() {
    let site = Site::new().await;
    let mut runs = Vec::new();
    for file in [
        "x/etl.job.toml",
        "y/b.job.toml",
        "y/etl.job.toml",
        "y/etl.job.toml",
    ] {
        site.write(
            file,
            "name = 'etl'\nsteps.a = { run = ['true'], effect = 'pure' }",
        );
        let job = tower_ballast_replay::Job::load(site.path(file)).unwrap();
        runs.push(site.runner.run(&job).await.unwrap());
    }
    assert_eq!(keep(&site, 1).await, [runs[2].run_id()]);
}

#[tokio::test]
async fn a_failed_or_paused_run_goes_once_a_later_one_has_completed() {
    let site = Site::new().await;
    let failed = site.run(&step("bad", "false", "")).await;
    let pausing = site.runner.clone().until("a");
    let paused = pausing
        .run(&site.job(&step("a", "true", "")))
        .await
        .unwrap();
    assert_eq!(keep(&site, 0).await, [""; 0]);

    release(&site, "1").await;
    let request = json(&failed)["replay_request"].as_str().unwrap().to_owned();
    assert_eq!(
        keep(&site, 0).await,
        [failed.run_id(), &request, paused.run_id()]
    );
    says(
        site.runner.retry(failed.run_id()).await.unwrap_err(),
        &["was retired"],
    );
}

#[tokio::test]
async fn a_failure_after_an_irreversible_step_stays_until_its_own_parameters_have_completed() {
    let site = Site::new().await;
    let steps = step("pay", "true", "effect = 'irreversible'")
        + &step("report", "[ $n != 1 ]", "after = ['pay']");
    let job = site.job(&format!("params.day = {{}}\n{steps}"));
    for day in ["1", "2"] {
        let job = job.with_params([("day", day)]).unwrap();
        site.runner.run(&job).await.unwrap();
    }
    assert_eq!(keep(&site, 0).await, [""; 0]);
}
