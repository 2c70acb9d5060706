//! The dry run, running part of a job, logs, and the listing.

use std::num::NonZeroUsize;

use serde_json::json;
use tower_ballast_replay::{ErrorKind, Job, Outcome, Query, ReplayOptions, Runner, State};

use crate::site::{Site, json, says, step, until};

fn chain(site: &Site) -> Job {
    site.write("data", "1");
    site.write("code", "1");
    site.job(
        &("reuse = true\ninputs.data.path = 'data'\n".to_owned()
            + &step(
                "a",
                "echo said; cp in/data out/o",
                "inputs = ['data']\noutputs = ['o']",
            )
            + &step(
                "b",
                "cp in/a/o out/o",
                "after = ['a']\ncode = ['code']\noutputs = ['o']",
            )
            + &step("c", "true", "after = ['b']\neffect = 'repeatable'")),
    )
}

/// Each step's action and reason.
async fn foreseen(runner: &Runner, job: &Job) -> Vec<String> {
    let dry_run = json(&runner.dry_run(job).await.unwrap());
    let steps = dry_run["steps"].as_array().unwrap().iter();
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    steps
        .map(|step| text(&step["action"]) + ": " + &text(&step["why"]))
        .collect()
}

#[tokio::test]
async fn a_dry_run_says_what_would_run_and_why_and_leaves_nothing() {
    let site = Site::new().await;
    let job = chain(&site);
    assert_eq!(
        foreseen(&site.runner, &job).await[0],
        "run: the job has not run before"
    );
    assert!(!site.path("state.jobs").exists() && site.starts("a") == 0);

    let run = site.runner.run(&job).await.unwrap();
    let reused = format!("reuse: as in run {}", run.run_id());
    let always = "run: its effect is `repeatable`";
    assert_eq!(
        foreseen(&site.runner, &job).await,
        [&reused, &reused, always]
    );
    site.write("code", "2");
    let edited = "run: code `code` has changed";
    assert_eq!(
        foreseen(&site.runner, &job).await,
        [&reused, edited, always]
    );
    site.write("code", "1");
    site.write("data", "2");
    assert_eq!(
        foreseen(&site.runner.clone().until("b"), &job).await,
        [
            "run: input `data` has changed",
            "maybe: reused if this is as before: what `a` makes",
            "skip: --until leaves it out"
        ]
    );
    assert_eq!(site.runner.list(&Query::default()).await.unwrap().len(), 1);
}

#[tokio::test]
async fn a_run_until_a_step_publishes_nothing_and_can_be_resumed() {
    let site = Site::new().await;
    let job = chain(&site);
    let wrong = site.runner.clone().until("z").run(&job).await.unwrap_err();
    assert_eq!(wrong.kind(), ErrorKind::Usage);
    let run = site.runner.clone().until("b").run(&job).await.unwrap();
    assert_eq!((run.outcome(), site.starts("c")), (Outcome::Paused, 0));
    assert!(run.folder().join("outputs/b/o").exists() && !site.path("site").exists());

    assert_eq!(
        site.runner.retry("last").await.unwrap().outcome(),
        Outcome::Complete
    );
    assert_eq!(["a", "b", "c"].map(|name| site.starts(name)), [1; 3]);
}

#[tokio::test]
async fn logs_are_of_the_last_attempt_or_of_the_run_that_made_a_reused_output() {
    let site = Site::new().await;
    let script = "echo out $n; echo err $n >&2; [ $n = 2 ] || exit 75";
    let job = format!("reuse = true\n{}", step("a", script, ""));
    let first = site.run(&job).await;
    site.run(&job).await;
    let logs = async |attempt| {
        site.runner
            .logs("last", "a", attempt)
            .await
            .map(|it| json(&it))
    };
    let last = logs(None).await.unwrap();
    assert_eq!(
        json!([last["run_id"], last["stdout"], last["stderr"]]),
        json!([first.run_id(), "out 2\n", "err 2\n"])
    );
    assert_eq!(logs(Some(1)).await.unwrap()["stdout"], "out 1\n");
    says(logs(Some(3)).await.unwrap_err(), &["attempts 1 to 2"]);
}

#[tokio::test]
async fn runs_are_found_by_parameter_state_and_the_start_of_their_id() {
    let site = Site::new().await;
    let text = "name = 'j'\nparams.day = {}\npublish.to = '{{day}}'\n\
                steps.a = { run = ['test', '{{day}}', '!=', '2'], effect = 'pure' }";
    let job = Job::parse(text, site.path("")).unwrap();
    let days = ["1", "2", "3"].map(String::from);
    let backfill = site
        .runner
        .backfill(&job, "day", &days, NonZeroUsize::MIN, |_| {});
    let ids: Vec<_> = (backfill.await.unwrap().iter())
        .map(|it| it.run_id().unwrap().to_owned())
        .collect();
    let all = Query::default;
    for (query, expected) in [
        (all().param("day", "1").limit(1), vec![0]),
        (all().state(State::Escalate), vec![1]),
        (
            all().job("j").state(State::Complete).state(State::Unknown),
            vec![2, 0],
        ),
        (all().prefix(&ids[2][..35]), vec![2]),
        (all().job("other"), vec![]),
    ] {
        let listed = site.runner.list(&query).await.unwrap();
        let expected = expected.into_iter().map(|index| &ids[index]);
        assert!(
            listed.iter().map(|run| run.run_id()).eq(expected),
            "{query:?}"
        );
    }
    says(
        &site.runner.list(&all()).await.unwrap()[0],
        &["COMPLETE", "j day=3"],
    );
    assert_eq!(
        site.runner.status(&ids[0][..35]).await.unwrap().run_id(),
        ids[0]
    );
    says(
        site.runner.status("0").await.unwrap_err(),
        &["several runs", &ids[0]],
    );

    let afresh = site.runner.clone().fresh(true);
    let again = afresh.backfill(&job, "day", &days[..1], NonZeroUsize::MIN, |_| {});
    assert_ne!(again.await.unwrap()[0].run_id(), Some(&*ids[0]));
}

#[tokio::test]
async fn a_run_whose_runner_has_gone_is_told_from_a_live_one() {
    let site = Site::new().await;
    let job = site.job(&step("a", "sleep 600", ""));
    let seen = async || {
        let listed = site.runner.list(&Query::default()).await.unwrap().remove(0);
        let story = json(&site.runner.story("last").await.unwrap());
        let is_marked = listed.to_string().contains("no runner");
        json!([
            json(&listed)["state"],
            listed.is_live(),
            is_marked,
            story["steps"][0]["status"]
        ])
    };
    let alive = async {
        until("the step runs", || site.starts("a") == 1).await;
        seen().await
    };
    tokio::select! {
        _ = site.runner.run(&job) => panic!("the step never ends"),
        alive = alive => assert_eq!(alive, json!(["EXECUTE", true, false, "running"])),
    }
    assert_eq!(seen().await, json!(["EXECUTE", false, true, "interrupted"]));
}

#[tokio::test]
async fn a_reason_cannot_add_a_line_to_the_story() {
    let site = Site::new().await;
    site.run(&step("a", "true", "")).await;
    let reason = ReplayOptions::new("audit\n  2027-01-01 00:00:00.000  approved");
    site.runner.replay("last", reason).await.unwrap();
    let story = site.runner.story("last").await.unwrap().to_string();
    let mut forged = story.lines().filter(|line| line.ends_with("approved"));
    assert!(forged.all(|line| line.contains(r"audit\n")), "{story}");
    says(story, &["approved"]);
}
