use std::num::NonZeroUsize;

use tower_ballast_replay::{Error, ErrorKind, Job, Partition};

use crate::site::{Site, json, says, step};

const DAILY: &str = r#"
    name = "daily"
    params = { day = {}, region = { default = "north" } }
    inputs.rain.path = "data/{{day}}"
    publish.to = "site/day={{ day }}"
    [steps.a]
    run = ["sh", "-c", "grep -q . in/rain && printf '%s|' \"$@\" >out/o", "sh", "{{region}}", "{{{day}}} {{other}}"]
    inputs = ["rain"]
    outputs = ["o"]
"#;

fn daily(site: &Site) -> Job {
    Job::parse(DAILY, site.path("")).unwrap()
}

async fn backfill(site: &Site, job: &Job, days: &str) -> Result<Vec<Partition>, Error> {
    let days: Vec<_> = days.split(' ').map(Into::into).collect();
    let at_once = NonZeroUsize::new(2).unwrap();
    site.runner
        .backfill(job, "day", &days, at_once, |_| {})
        .await
}

fn summary(partitions: Result<Vec<Partition>, Error>) -> String {
    let word = |it: &Partition| match it.error() {
        Some(_) => "failed",
        None if it.skipped() => "skipped",
        None => "ran",
    };
    partitions
        .unwrap()
        .iter()
        .map(word)
        .collect::<Vec<_>>()
        .join(" ")
}

#[tokio::test]
async fn a_value_stays_one_argument_and_is_recorded_for_the_replay() {
    let site = Site::new().await;
    site.write("data/2024/02", "4");
    let odd = "a b; $(x) '{{day}}'";
    let job = daily(&site)
        .with_params([("day", "2024/02"), ("region", odd)])
        .unwrap();
    let run = site.runner.run(&job).await.unwrap();
    assert_eq!(
        site.read("site/day=2024/02/current/a/o"),
        format!("{odd}|{{2024/02}} {{{{other}}}}|")
    );
    let replay = json(&site.replay(&run).await);
    assert_eq!(
        (&replay["params"]["region"], &replay["steps_matched"]),
        (&odd.into(), &1.into())
    );
}

#[tokio::test]
async fn a_missing_unknown_or_straying_value_is_a_wrong_call() {
    let site = Site::new().await;
    let missing = site.runner.run(&daily(&site)).await.unwrap_err();
    let unknown = daily(&site).with_params([("dya", "1")]).unwrap_err();
    assert_eq!([missing.kind(), unknown.kind()], [ErrorKind::Usage; 2]);
    says(
        format!("{missing} {unknown}"),
        &["--param day=", "no parameter `dya`"],
    );
    for value in [
        "..",
        "../x",
        "a/../../x",
        "/etc",
        "",
        ".",
        "a//b",
        "%2e%2e",
        "a\\b",
        "a\n",
        "a\0",
    ] {
        let error = daily(&site).with_params([("day", value)]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Usage, "{value:?}");
    }
}

#[tokio::test]
async fn a_commit_may_be_a_parameter_and_is_judged_once_it_is_given() {
    let site = Site::new().await;
    let top = "params.at = {}\ninputs.x.uri = 'lakefs://weather/{{at}}/rain'\n";
    let job = site.job(&(top.to_owned() + &step("a", "true", "inputs = ['x']")));
    assert!(Job::check(site.path("test.job.toml")).is_empty());
    says(
        job.with_params([("at", "main")]).unwrap_err(),
        &["`main` is mutable"],
    );
    job.with_params([("at", "a".repeat(64))]).unwrap();
}

#[tokio::test]
async fn a_backfill_goes_on_past_failures_and_when_repeated_runs_only_what_is_missing() {
    let site = Site::new().await;
    for (day, rain) in [(1, "4"), (2, ""), (4, "7")] {
        site.write(&format!("data/{day}"), rain);
    }
    let job = daily(&site);
    assert_eq!(
        summary(backfill(&site, &job, "1 2 3 4").await),
        "ran failed failed ran"
    );
    site.write("data/2", "1");
    site.write("data/3", "1");
    assert_eq!(
        summary(backfill(&site, &job, "1 2 3 4").await),
        "skipped ran ran skipped"
    );
    let south = job.with_params([("region", "south")]).unwrap();
    assert_eq!(summary(backfill(&site, &south, "1").await), "ran");
}

#[tokio::test]
async fn a_backfill_resumes_a_run_that_could_not_publish() {
    let site = Site::new().await;
    site.write("data/1", "4");
    site.write("site/day=1/releases", "in the way");
    let stopped = backfill(&site, &daily(&site), "1").await.unwrap();
    says(&stopped[0], &["1: failed", "cannot publish"]);
    std::fs::remove_file(site.path("site/day=1/releases")).unwrap();
    let resumed = backfill(&site, &daily(&site), "1").await.unwrap();
    assert_eq!(
        (resumed[0].run_id(), resumed[0].error()),
        (stopped[0].run_id(), None)
    );
}

#[tokio::test]
async fn a_backfill_refuses_values_that_would_share_a_release_before_anything_runs() {
    let site = Site::new().await;
    let one_place = site.job(&format!("params.day = {{}}\n{}", step("a", "true", "")));
    for (job, days) in [(&one_place, "1 2"), (&daily(&site), "1 2 1")] {
        says(
            backfill(&site, job, days).await.unwrap_err(),
            &["would both publish to"],
        );
    }
    says(
        site.runner.status("last").await.unwrap_err(),
        &["no runs yet"],
    );
}

#[tokio::test]
async fn a_backfill_does_not_skip_a_release_that_is_gone_or_of_another_job() {
    let site = Site::new().await;
    site.write("data/1", "4");
    let other = Job::parse(&DAILY.replace("daily", "other"), site.path("")).unwrap();
    let job = daily(&site);
    backfill(&site, &other, "1").await.unwrap();
    assert_eq!(summary(backfill(&site, &job, "1").await), "ran");
    for lost in ["site/day=1/current", "site/day=1/current/a"] {
        std::fs::remove_dir_all(site.path(lost).canonicalize().unwrap()).unwrap();
        assert_eq!(summary(backfill(&site, &job, "1").await), "ran");
        assert!(site.path("site/day=1/current/a/o").exists());
    }
    assert_eq!(summary(backfill(&site, &job, "1").await), "skipped");
}

#[tokio::test]
async fn a_value_that_a_shell_would_read_as_code_is_refused() {
    let site = Site::new().await;
    for shell in ["'sh', '-c'", "'env', '/bin/bash', '-euo', 'pipefail', '-c'"] {
        let step =
            format!("steps.a = {{ run = [{shell}, 'echo {{{{who}}}} >out/o'], outputs = ['o'] }}");
        let job = site.job(&format!("params.who = {{}}\n{step}"));
        job.with_params([("who", "2024-02-29")]).unwrap();
        says(
            job.with_params([("who", "O'Neil & sons")]).unwrap_err(),
            &["`who` as code"],
        );
    }
}
