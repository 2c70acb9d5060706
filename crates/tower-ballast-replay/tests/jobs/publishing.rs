//! Which run gets to publish, and where.

use std::{fs, path::Path, process::Command};

use tower_ballast_replay::{Job, Outcome, ReplayOptions, Runner, State};
use tower_ballast_store::Database;

use crate::site::{Site, env, json, lineage, open, says, step, until};

#[tokio::test]
async fn a_run_does_not_replace_the_release_of_a_later_one_even_from_another_store() {
    let (site, elsewhere) = (Site::new().await, Site::new().await);
    let slow = step(
        "a",
        "until [ -e $SITE/go ]; do sleep 0.01; done; echo old >out/o",
        "outputs = ['o']",
    );
    let overtake = async {
        until("it runs", || site.starts("a") == 1).await;
        let job = site.job(&step("a", "echo new >out/o", "outputs = ['o']"));
        elsewhere.runner.run(&job).await.unwrap();
        site.write("go", "");
    };
    let late = tokio::join!(site.run(&slow), overtake).0;
    let resumed = site.runner.resume(late.run_id()).await.unwrap();
    assert_eq!(
        (resumed.outcome(), &*site.read("site/current/a/o")),
        (Outcome::Superseded, "new\n")
    );
    assert_eq!(site.path("site/releases").read_dir().unwrap().count(), 1);

    let insisting = site.runner.clone().overwrite_newer(true);
    let done = insisting.resume(late.run_id()).await.unwrap();
    assert_eq!(
        (
            done.state(),
            &*site.read("site/current/a/o"),
            site.starts("a")
        ),
        (State::Complete, "old\n", 2)
    );
    let told: Vec<_> = lineage(&done)
        .iter()
        .map(|it| format!("{} {}", it["job"]["name"], it["eventType"]).replace('"', ""))
        .collect();
    assert_eq!(
        told[3..],
        [
            "test ABORT",
            "test:overwrite START",
            "test:overwrite COMPLETE"
        ]
    );
}

const JOB: &str = "name = 'j'\npublish.to = 'site'\ninputs.x.path = 'x'\n\
    steps.a = { run = ['cp', 'in/x', 'out/o'], inputs = ['x'], outputs = ['o'] }";

/// Two releases, and a third run that has yet to publish.
async fn project(site: &Site, runner: &Runner) -> Vec<String> {
    site.write("old/jobs/j.job.toml", JOB);
    let job = Job::load(site.path("old/jobs/j.job.toml")).unwrap();
    let mut ids = Vec::new();
    for data in ["1", "2", "3"] {
        site.write("old/jobs/x", data);
        let _ = runner.run(&job).await;
        ids.push(runner.status("last").await.unwrap().run_id().to_owned());
        if data == "2" {
            fs::rename(site.path("old/jobs/site/current"), site.path("link")).unwrap();
            site.write("old/jobs/site/current", "in the way");
        }
    }
    fs::rename(site.path("link"), site.path("old/jobs/site/current")).unwrap();
    ids
}

fn listing(folder: &Path) -> Vec<u8> {
    Command::new("ls")
        .arg("-lR")
        .arg(folder)
        .output()
        .unwrap()
        .stdout
}

#[tokio::test]
async fn after_a_move_or_a_copy_everything_acts_on_the_new_folder() {
    for how in [&["mv"][..], &["cp", "-RP"]] {
        let site = Site::new().await;
        let (database, runner) = open(&site.path("old/.ballast")).await;
        let ids = project(&site, &runner).await;
        database.close().await;
        let mut command = Command::new(how[0]);
        assert!(
            command
                .args(&how[1..])
                .args([site.path("old"), site.path("new")])
                .status()
                .unwrap()
                .success()
        );
        let before = listing(&site.path("old"));

        let runner = open(&site.path("new/.ballast")).await.1;
        runner.resume(&ids[2]).await.unwrap();
        assert_eq!(site.read("new/jobs/site/current/a/o"), "3");
        runner
            .replay(&ids[0], ReplayOptions::new("audit"))
            .await
            .unwrap();
        assert!(site.path("new/jobs/site.replays").exists());
        for id in [&ids[2], &ids[1]] {
            runner.rollback(id).await.unwrap();
            runner
                .approve(id, "reviewer", "bad data", None)
                .await
                .unwrap();
            runner.rollback(id).await.unwrap();
        }
        assert_eq!(site.read("new/jobs/site/current/a/o"), "1");
        says(
            &json(&runner.status(&ids[0]).await.unwrap())["published"],
            &["/new/jobs/site/"],
        );
        assert_eq!(listing(&site.path("old")), before, "{how:?}");
    }
}

#[tokio::test]
async fn a_project_that_moved_without_its_runs_is_not_made_again_at_its_old_path() {
    let site = Site::new().await;
    let ids = project(&site, &site.runner).await;
    fs::rename(site.path("old"), site.path("new")).unwrap();
    says(
        site.runner.resume(&ids[2]).await.unwrap_err(),
        &["is gone", "symbolic link"],
    );
    assert!(!site.path("old").exists());
    std::os::unix::fs::symlink("new", site.path("old")).unwrap();
    site.runner.resume(&ids[2]).await.unwrap();
    assert_eq!(site.read("new/jobs/site/current/a/o"), "3");
}

#[tokio::test]
async fn runs_that_moved_without_their_project_still_publish_in_it() {
    let site = Site::new().await;
    let database = Database::open(site.path("other.db").to_str().unwrap())
        .await
        .unwrap();
    let runner = |folder| Runner::new(&database, site.path(folder)).environment(env(&[]));
    let ids = project(&site, &runner("old/jobs/.ballast")).await;
    fs::create_dir(site.path("disk")).unwrap();
    fs::rename(site.path("old/jobs/.ballast"), site.path("disk/.ballast")).unwrap();
    runner("disk/.ballast").resume(&ids[2]).await.unwrap();
    assert_eq!(site.read("old/jobs/site/current/a/o"), "3");
}

#[tokio::test]
async fn the_gate_reads_what_readers_get() {
    let site = Site::new().await;
    let counter = step("a", "echo $n >out/o", "outputs = ['o']");
    let (first, second) = (site.run(&counter).await, site.run(&counter).await);
    fs::remove_file(site.path("site/current")).unwrap();
    std::os::unix::fs::symlink(
        format!("releases/{}", first.run_id()),
        site.path("site/current"),
    )
    .unwrap();
    says(site.errors(&second).await, &["current does not lead to it"]);
    fs::remove_dir_all(site.path("site")).unwrap();
    says(site.errors(&second).await, &["site is missing"]);
}
