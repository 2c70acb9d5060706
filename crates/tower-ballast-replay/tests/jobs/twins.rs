//! Two runs of one job and parameters never both run an irreversible step by accident.

use std::num::NonZeroUsize;

use tower_ballast_replay::{ErrorKind, Job, Resolution, State};

use crate::site::{Site, json, says, step};

/// `before` and `after` fail until the files `early` and `late` are there.
fn billing(site: &Site) -> Job {
    let steps = step("before", "[ -e $SITE/early ]", "")
        + &step(
            "pay",
            "true",
            "effect = 'irreversible'\nafter = ['before']\ninputs = ['order']",
        )
        + &step("after", "[ -e $SITE/late ]", "after = ['pay']");
    site.write("order", "1");
    site.job(&format!(
        "params.day.default = '1'\ninputs.order.path = 'order'\n{steps}"
    ))
}

#[tokio::test]
async fn a_new_run_is_refused_whatever_has_changed_until_the_failed_one_is_finished() {
    let site = Site::new().await;
    let job = billing(&site);
    site.write("early", "");
    let failed = site.runner.run(&job).await.unwrap();
    let id = failed.run_id();
    site.write("order", "2");
    let from_cron = site
        .runner
        .clone()
        .environment([("PATH", "/usr/bin:/bin:/opt/bin")]);
    for runner in [
        from_cron,
        site.runner.clone().fresh(true),
        site.runner.clone().until("before"),
    ] {
        let refusal = runner.run(&job).await.unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::Refused);
        says(
            refusal,
            &[
                "`pay`",
                &format!("--resume {id}"),
                &format!("--despite {id}"),
            ],
        );
    }
    says(site.runner.dry_run(&job).await.unwrap_err(), &["--resume"]);
    assert_eq!(site.starts("pay"), 1);

    site.write("late", "");
    let other_day = job.with_params([("day", "2")]).unwrap();
    assert_eq!(
        site.runner.run(&other_day).await.unwrap().state(),
        State::Complete
    );
    site.runner.run(&job).await.unwrap_err();
    site.runner
        .clone()
        .overwrite_newer(true)
        .retry(id)
        .await
        .unwrap();
    assert_eq!(site.starts("pay"), 2);
    assert_eq!(
        site.runner.run(&job).await.unwrap().state(),
        State::Complete
    );
}

#[tokio::test]
async fn starting_afresh_names_the_run_and_excuses_no_later_one() {
    let site = Site::new().await;
    let job = billing(&site);
    site.write("early", "");
    let first = site.runner.run(&job).await.unwrap();
    let afresh = site.runner.clone().despite(first.run_id());
    let second = afresh.run(&job).await.unwrap();
    says(
        &site.timeline(second.run_id()).await[0],
        &["despite", first.run_id()],
    );
    says(afresh.run(&job).await.unwrap_err(), &[second.run_id()]);
    let standing = site.runner.clone().despite("last");
    assert_eq!(
        standing.run(&job).await.unwrap_err().kind(),
        ErrorKind::Usage
    );
    assert_eq!(site.starts("pay"), 2);
}

#[tokio::test]
async fn a_failure_before_the_step_holds_nothing_up_and_is_not_resumed_past_its_successor() {
    let site = Site::new().await;
    let job = billing(&site);
    let failed = site.runner.run(&job).await.unwrap();
    site.write("early", "");
    site.write("late", "");
    let second = site.runner.run(&job).await.unwrap();
    assert_eq!(second.state(), State::Complete);
    says(
        site.runner.retry(failed.run_id()).await.unwrap_err(),
        &["--despite", second.run_id()],
    );
    assert_eq!(site.starts("pay"), 1);

    let on_purpose = site.runner.clone().despite(second.run_id());
    let late = on_purpose.retry(failed.run_id()).await.unwrap();
    assert_eq!((late.state(), site.starts("pay")), (State::Superseded, 2));
}

#[tokio::test]
async fn of_two_runs_at_once_one_pays_and_the_other_does_not_hide_that() {
    let site = Site::new().await;
    let meet = "until [ $(wc -l <$SITE/meet.starts) = 2 ]; do sleep 0.01; done";
    let job = site.job(
        &(step("meet", meet, "")
            + &step("pay", "true", "effect = 'irreversible'\nafter = ['meet']")
            + &step("report", "false", "after = ['pay']")),
    );
    let (one, other) = tokio::join!(site.runner.run(&job), site.runner.run(&job));
    let causes = format!("{} {}", one.unwrap(), other.unwrap());
    says(
        causes,
        &["step `report`", "has begun the irreversible step `pay`"],
    );
    says(site.runner.run(&job).await.unwrap_err(), &["is unfinished"]);
    assert_eq!(site.starts("pay"), 1);
}

#[tokio::test]
async fn a_step_that_an_approved_replay_ran_is_not_run_again_by_a_resume() {
    let site = Site::new().await;
    let failed = site.runner.run(&billing(&site)).await.unwrap();
    site.write("early", "");
    site.approve(&site.replay(&failed).await).await;
    let replay = site.replay(&failed).await;
    says(
        site.runner.retry(failed.run_id()).await.unwrap_err(),
        &[replay.run_id()],
    );
    assert_eq!(site.starts("pay"), 1);
}

#[tokio::test]
async fn a_step_that_was_resolved_as_not_applied_holds_nothing_up() {
    let site = Site::new().await;
    let job = site.job(&step("pay", "[ $n = 2 ]", "effect = 'irreversible'"));
    site.runner.run(&job).await.unwrap();
    let resolved = site
        .runner
        .resolve("last", None, Resolution::NotApplied, "ann", "asked");
    resolved.await.unwrap();
    assert_eq!(
        site.runner.run(&job).await.unwrap().state(),
        State::Complete
    );
}

#[tokio::test]
async fn a_repeated_backfill_pays_neither_for_a_failed_day_nor_afresh_for_a_published_one() {
    let site = Site::new().await;
    billing(&site);
    let text = site
        .read("test.job.toml")
        .replace("'site'", "'site/{{day}}'");
    let job = Job::parse(&text, site.path("")).unwrap();
    let backfill = async |fresh| {
        let runner = site.runner.clone().fresh(fresh);
        let days = ["1".to_owned()];
        let done = runner.backfill(&job, "day", &days, NonZeroUsize::MIN, |_| {});
        done.await.unwrap().remove(0)
    };
    site.write("early", "");
    let failed = backfill(false).await;
    site.write("late", "");
    says(backfill(false).await, &["1: failed", "--resume"]);
    site.runner.retry(failed.run_id().unwrap()).await.unwrap();
    assert_eq!(json(&backfill(false).await)["skipped"], true);
    says(backfill(true).await, &["--fresh would repeat"]);
    let wider = Job::parse(
        &format!("params.limit.default = '5'\n{text}"),
        site.path(""),
    )
    .unwrap();
    let days = ["1".to_owned()];
    let again = site
        .runner
        .backfill(&wider, "day", &days, NonZeroUsize::MIN, |_| {});
    assert!(again.await.unwrap()[0].skipped());
    assert_eq!(site.starts("pay"), 1);
}

#[tokio::test]
async fn adding_or_removing_a_parameter_or_changing_its_default_does_not_lift_the_refusal() {
    let site = Site::new().await;
    let steps =
        step("pay", "true", "effect = 'irreversible'") + &step("after", "false", "after = ['pay']");
    let with = |params: &str| site.job(&format!("{params}\n{steps}"));
    let failed = site
        .runner
        .run(&with("params.day.default = '1'"))
        .await
        .unwrap();
    for params in [
        "params.day.default = '1'\nparams.limit.default = '50'",
        "",
        "params.day.default = '3'",
    ] {
        says(
            site.runner.run(&with(params)).await.unwrap_err(),
            &[failed.run_id()],
        );
    }
    assert_eq!(site.starts("pay"), 1);
    let other_day = with("params.day.default = '1'\nparams.limit.default = '50'");
    let other_day = other_day.with_params([("day", "2")]).unwrap();
    site.runner.run(&other_day).await.unwrap();
    assert_eq!(site.starts("pay"), 2);
}
