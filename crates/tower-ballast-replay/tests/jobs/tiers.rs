use std::fs;

use tower_ballast_replay::{Outcome, Resolution, State, Transient};

use crate::site::{Site, is_alive, json, lineage, says, step, until};

#[tokio::test]
async fn tier_one_retries_in_a_fresh_folder_and_failed_attempts_leave_nothing() {
    let site = Site::new().await;
    let script =
        "echo try $n >&2; echo $n >>out/o; [ $n = 1 ] && exit 75; [ $n = 2 ] && exit 9; true";
    let run = site
        .run(&step(
            "a",
            script,
            "outputs = ['o']\nretry.exit_codes = [9]",
        ))
        .await;
    assert_eq!(
        (run.state(), site.tiers(&run).await.as_str()),
        (State::Complete, "111")
    );
    assert_eq!(site.read("site/current/a/o"), "3\n");
    assert_eq!(
        fs::read_to_string(run.folder().join("steps/a/2/stderr.log")).unwrap(),
        "try 2\n"
    );
    let kinds: Vec<_> = lineage(&run)
        .iter()
        .map(|event| event["eventType"].clone())
        .collect();
    assert_eq!(kinds, ["START", "START", "COMPLETE", "COMPLETE"]);
}

#[tokio::test]
async fn each_failure_climbs_exactly_its_tiers() {
    for (script, settings, tiers, state, category) in [
        ("[ $n = 4 ] || exit 75", "", "1112", State::Complete, None),
        ("exit 75", "", "1112", State::Escalate, Some("transient")),
        (
            "exit 75",
            "retry.max_attempts = 1",
            "12",
            State::Escalate,
            Some("transient"),
        ),
        (
            "[ $n = 2 ] || kill -s KILL $$",
            "",
            "12",
            State::Complete,
            None,
        ),
        ("kill -s KILL $$", "", "12", State::Escalate, Some("killed")),
        (
            "[ $n = 1 ] && kill $$; exit 75",
            "",
            "12",
            State::Escalate,
            Some("transient"),
        ),
        (
            "sleep 600",
            "timeout = '20ms'",
            "1112",
            State::Escalate,
            Some("timeout"),
        ),
        ("exit 1", "", "1", State::Escalate, Some("deterministic")),
        (
            "[ $n = 1 ] && exit 75; exit 1",
            "effect = 'repeatable'",
            "11",
            State::Escalate,
            Some("deterministic"),
        ),
        (
            "true",
            "outputs = ['forgotten']",
            "1",
            State::Escalate,
            Some("deterministic"),
        ),
        (
            "ln -s $SITE/state.db out/o",
            "outputs = ['o']",
            "1",
            State::Escalate,
            Some("deterministic"),
        ),
    ] {
        let site = Site::new().await;
        let run = site.run(&step("a", script, settings)).await;
        assert_eq!(
            (site.tiers(&run).await.as_str(), run.state()),
            (tiers, state),
            "{script}"
        );
        assert_eq!(
            json(&run)["cause"]["category"].as_str(),
            category,
            "{script}"
        );
        assert_eq!(
            site.path("site/current").exists(),
            state == State::Complete,
            "{script}"
        );
    }
}

#[tokio::test]
async fn tier_three_opens_a_pending_replay_and_blocks_further_attempts() {
    let site = Site::new().await;
    let run = site
        .run(
            &(step("a", "echo no such column >&2; exit 3", "")
                + &step("b", "true", "after = ['a']")),
        )
        .await;
    assert_eq!(site.moves(run.run_id()).await, "FAIL ESCALATE");
    says(
        site.runner.status("last").await.unwrap(),
        &["exited with 3", "a/1/stderr.log", "no such column\n"],
    );
    let request = site
        .runner
        .status(json(&run)["replay_request"].as_str().unwrap())
        .await
        .unwrap();
    assert_eq!(
        (request.state(), request.original_run_id()),
        (State::Pending, Some(run.run_id()))
    );

    assert_eq!(
        site.runner.resume(run.run_id()).await.unwrap().outcome(),
        Outcome::Failed
    );
    assert_eq!((site.starts("a"), site.starts("b")), (1, 0));

    let replay = site.replay(&run).await;
    assert_eq!(
        (replay.run_id(), replay.state()),
        (request.run_id(), State::Escalate)
    );
    assert!(
        json(&replay)["replay_request"].is_null(),
        "a failed replay opens no other"
    );
    site.replay(&replay).await;
    assert_eq!(site.starts("a"), 2, "a failed replay is never retried");
}

#[tokio::test]
async fn a_corrupt_snapshot_is_fetched_anew_unless_its_source_has_changed_too() {
    for (also, state) in [
        ("", State::Complete),
        ("echo edited >$SITE/data", State::Escalate),
    ] {
        let site = Site::new().await;
        site.write("data", "frozen");
        let damage = format!("echo bad >{}; {also}", site.snapshot("frozen").display());
        let copy = step(
            "b",
            "cp in/data out/o",
            "after = ['a']\ninputs = ['data']\noutputs = ['o']",
        );
        let run = site
            .run(&format!(
                "inputs.data.path = 'data'\n{}{copy}",
                step("a", &damage, "")
            ))
            .await;
        assert_eq!(
            (run.state(), site.tiers(&run).await.as_str()),
            (state, "112")
        );
        if state == State::Complete {
            assert_eq!(
                (site.read("site/current/b/o").as_str(), site.starts("b")),
                ("frozen", 1)
            );
        } else {
            says(&run, &["input `data`", "has changed since the run"]);
            assert_eq!(site.starts("b"), 0);
        }
    }
}

#[tokio::test]
async fn an_irreversible_step_that_may_have_run_is_never_run_again() {
    for script in ["exit 75", "exit 1", "kill -s KILL $$", "true"] {
        let site = Site::new().await;
        let run = site
            .run(&step(
                "pay",
                script,
                "effect = 'irreversible'\noutputs = ['receipt']",
            ))
            .await;
        assert_eq!(run.outcome(), Outcome::Unknown, "{script}");
        assert_eq!(
            site.runner.resume(run.run_id()).await.unwrap().outcome(),
            Outcome::Unknown
        );
        let replay = site
            .runner
            .replay(
                run.run_id(),
                tower_ballast_replay::ReplayOptions::new("why"),
            )
            .await;
        says(replay.unwrap_err(), &["resolve it first"]);
        assert_eq!(site.starts("pay"), 1, "{script}");
    }
}

#[tokio::test]
async fn an_irreversible_step_that_could_not_start_is_not_unknown() {
    let site = Site::new().await;
    let run = site
        .run("steps.pay = { run = ['no-such-program'], effect = 'irreversible' }")
        .await;
    assert_eq!(run.outcome(), Outcome::Failed);
    says(&run, &["cannot start `no-such-program`"]);
}

#[tokio::test]
async fn a_resolution_decides_whether_the_step_runs_again() {
    for (resolution, starts, receipt) in [
        (Resolution::Applied, 1, "by hand"),
        (Resolution::NotApplied, 2, "2\n"),
    ] {
        let site = Site::new().await;
        let pay = step(
            "pay",
            "[ $n = 2 ] && echo $n >out/receipt",
            "effect = 'irreversible'\noutputs = ['receipt']",
        );
        let run = site.run(&pay).await;
        let resolve = || {
            site.runner
                .resolve(run.run_id(), None, resolution, "operator", "asked the bank")
        };
        if resolution == Resolution::Applied {
            says(
                resolve().await.unwrap_err(),
                &["steps/pay/1/work/out/receipt is missing"],
            );
            fs::write(run.folder().join("steps/pay/1/work/out/receipt"), "by hand").unwrap();
        }
        resolve().await.unwrap();
        assert_eq!(
            site.runner.resume(run.run_id()).await.unwrap().state(),
            State::Complete
        );
        assert_eq!(
            (
                site.starts("pay"),
                site.read("site/current/pay/receipt").as_str()
            ),
            (starts, receipt)
        );
    }
}

#[tokio::test]
async fn no_child_outlives_its_attempt() {
    let site = Site::new().await;
    site.run(&step("a", "sleep 600 & echo $! >$SITE/orphan", ""))
        .await;
    until("the orphan of a finished step is gone", || {
        !is_alive(&site.read("orphan"))
    })
    .await;

    let job = site.job(&step(
        "b",
        "sleep 600 & echo $! >$SITE/child; touch $SITE/ready; wait",
        "",
    ));
    tokio::select! {
        _ = site.runner.run(&job) => panic!("the step never ends"),
        () = until("the step runs", || site.path("ready").exists()) => {}
    }
    until("a dropped run's processes are gone", || {
        !is_alive(&site.read("child")) && !is_alive(&site.read("b.starts"))
    })
    .await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_attempt_that_is_cut_short_takes_along_processes_that_left_its_group() {
    let site = Site::new().await;
    let job = site.job(&step(
        "a",
        "setsid sh -c 'echo $$ >$SITE/stray; touch $SITE/ready; exec sleep 600' & wait",
        "",
    ));
    tokio::select! {
        _ = site.runner.run(&job) => panic!("the step never ends"),
        () = until("the step runs", || site.path("ready").exists()) => {}
    }
    until("the stray is gone", || !is_alive(&site.read("stray"))).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn an_attempt_that_succeeds_takes_along_processes_that_left_its_group() {
    let site = Site::new().await;
    let script = "setsid sh -c 'echo $$ >$SITE/stray; touch $SITE/ready; exec sleep 300' & \
                  until [ -e $SITE/ready ]; do sleep 0.01; done";
    assert_eq!(
        site.run(&step("a", script, "")).await.state(),
        State::Complete
    );
    until("the stray is gone", || !is_alive(&site.read("stray"))).await;
}

#[tokio::test]
async fn closures_have_the_same_tiers() {
    let site = Site::new().await;
    let job = site.job("steps.a = { call = 'work', effect = 'pure' }");
    says(
        site.runner.run(&job).await.unwrap_err(),
        &["calls the closure `work`"],
    );

    let busy = site.runner.clone().function("work", |_| async {
        Err(Transient::new("the queue is full").into())
    });
    let run = tokio::spawn(async move { busy.run(&job).await })
        .await
        .unwrap()
        .unwrap();
    assert_eq!(site.tiers(&run).await, "1112");
    says(
        site.runner.story(run.run_id()).await.unwrap(),
        &["| the queue is full"],
    );

    let broken = site
        .runner
        .clone()
        .function("work", |_| async { panic!("a bug") });
    let run = broken
        .run(&site.job("steps.a = { call = 'work', effect = 'pure' }"))
        .await
        .unwrap();
    assert_eq!(
        (run.state(), site.tiers(&run).await.as_str()),
        (State::Escalate, "1")
    );
}
