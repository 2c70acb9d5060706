use std::fs;

use tower_ballast_replay::{ErrorKind, Outcome, ReplayOptions, State};

use crate::site::{Site, json, lineage, says, step};

const OUT: &str = "outputs = ['o']";

#[tokio::test]
async fn a_replay_uses_the_frozen_inputs_code_and_job_and_writes_to_a_parallel_place() {
    let site = Site::new().await;
    site.write("data/deep/x", "first");
    site.write("bin/copy", "#!/bin/sh\ncp in/data/deep/x out/o");
    fs::set_permissions(
        site.path("bin/copy"),
        std::os::unix::fs::PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    let step = "steps.a = { run = ['sh', '-c', 'test -x bin/copy && sh bin/copy'], code = ['bin'], inputs = ['data'], outputs = ['o'] }";
    let run = site
        .run(&format!("inputs.data.path = 'data'\n{step}"))
        .await;
    let original_lineage = lineage(&run);
    site.write("data/deep/x", "edited");
    fs::remove_dir_all(site.path("bin")).unwrap();
    fs::remove_file(site.path("test.job.toml")).unwrap();

    let replay = site.replay(&run).await;
    assert_eq!(replay.delta_ok(), Some(true), "{replay}");
    assert_eq!(
        site.moves(replay.run_id()).await,
        "SNAPSHOT VALIDATE EXECUTE VERIFY COMPLETE"
    );
    assert_eq!(
        site.read(&format!("site.replays/{}/current/a/o", replay.run_id())),
        "first"
    );
    assert!(
        fs::read_link(site.path("site/current"))
            .unwrap()
            .ends_with(run.run_id())
    );
    assert_eq!(lineage(&run), original_lineage);
    assert_ne!(
        site.replay(&run).await.run_id(),
        replay.run_id(),
        "each request is a new replay"
    );
}

#[tokio::test]
async fn verify_names_the_first_step_that_diverged_and_shows_the_difference() {
    let site = Site::new().await;
    let steps = [
        step("z", "echo same >out/o", OUT),
        step(
            "m",
            "echo kept >out/o; echo start $n >>out/o",
            "after = ['z']\noutputs = ['o']",
        ),
        step("a", "cp in/m/o out/o", "after = ['m']\noutputs = ['o']"),
    ];
    let replay = site.replay(&site.run(&steps.concat()).await).await;
    assert_eq!(
        (replay.outcome(), replay.delta_ok()),
        (Outcome::Diverged, Some(false))
    );
    assert_eq!(
        site.moves(replay.run_id()).await,
        "SNAPSHOT VALIDATE EXECUTE VERIFY FAIL ESCALATE"
    );
    assert_eq!(json(&replay)["first_diverged_step"], "m");
    says(&replay, &["m/o\n", " kept\n-start 1\n+start 2"]);
    assert_eq!(site.read("site/current/m/o"), "kept\nstart 1\n");
    assert_eq!(
        fs::read_to_string(replay.folder().join("outputs/m/o")).unwrap(),
        "kept\nstart 2\n"
    );
}

#[tokio::test]
async fn each_comparison_ignores_only_what_it_was_told_to() {
    let ignoring = "compare = { json = { ignore = ['/id', '/rows/*/ms'] } }";
    let by_length = r#"compare = { command = ['sh', '-c', 'echo lengths differ; [ $(wc -c <$0) = $(wc -c <$1) ]'] }"#;
    for (compare, first, second, difference) in [
        (
            ignoring,
            r#"{"id":1,"rows":[{"ms":1,"v":"é"}]}"#,
            r#"{"rows": [{"v": "\u00e9", "ms": 2}]}"#,
            None,
        ),
        (
            ignoring,
            r#"{"id":1,"rows":[{"v":1}]}"#,
            r#"{"id":2,"rows":[{"v":2}]}"#,
            Some("/rows/0/v: 1 -> 2"),
        ),
        (
            ignoring,
            r#"{"idle":1}"#,
            "{}",
            Some("/idle: 1 -> (absent)"),
        ),
        (
            ignoring,
            "[123456789012345678901]",
            "[123456789012345678902]",
            Some("/0: "),
        ),
        (ignoring, "not json", "not JSON", Some("+not JSON")),
        ("", "a\n", "a\r\n", Some("+a\\r")),
        ("", "ab\0c", "ab\0de", Some("first difference at byte 3")),
        (by_length, "one", "two", None),
        (by_length, "one", "three", Some("lengths differ")),
        (
            "compare = { command = ['no-such-program'] }",
            "one",
            "two",
            Some("did not run"),
        ),
    ] {
        let site = Site::new().await;
        site.write("1", first);
        site.write("2", second);
        let replay = site
            .replay(
                &site
                    .run(&step(
                        "a",
                        "cp $SITE/$n out/o",
                        &format!("{OUT}\n{compare}"),
                    ))
                    .await,
            )
            .await;
        assert_eq!(
            replay.delta_ok(),
            Some(difference.is_none()),
            "{second}: {replay}"
        );
        says(&replay, difference.as_slice());
    }
}

#[tokio::test]
async fn a_file_that_only_one_run_wrote_is_a_difference() {
    let site = Site::new().await;
    let replay = site
        .replay(
            &site
                .run(&step("a", "mkdir out/o; touch out/o/$n", OUT))
                .await,
        )
        .await;
    says(
        &replay,
        &["a/o/1\nonly in the original", "a/o/2\nonly in the replay"],
    );
}

#[tokio::test]
async fn captures_and_steps_before_from_are_reused() {
    let site = Site::new().await;
    let steps = [
        step(
            "live",
            "echo $n >out/o",
            "effect = 'capture'\noutputs = ['o']",
        ),
        step(
            "middle",
            "cp in/live/o out/o",
            "after = ['live']\noutputs = ['o']",
        ),
        step(
            "last",
            "cp in/middle/o out/o",
            "after = ['middle']\noutputs = ['o']",
        ),
    ];
    let run = site.run(&steps.concat()).await;
    assert_eq!(site.replay(&run).await.delta_ok(), Some(true));
    let from = |step: &str| {
        site.runner
            .replay(run.run_id(), ReplayOptions::new("why").from_step(step))
    };
    assert_eq!(from("last").await.unwrap().delta_ok(), Some(true));
    assert_eq!(
        ["live", "middle", "last"].map(|name| site.starts(name)),
        [1, 2, 3]
    );

    let error = from("midle").await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Usage);
    says(error, &["did you mean `middle`?"]);
}

#[tokio::test]
async fn steps_that_the_original_never_finished_are_listed_as_not_compared() {
    let site = Site::new().await;
    let replay = site
        .replay(&site.run(&step("a", "[ $n = 2 ]", "")).await)
        .await;
    assert_eq!(
        (replay.state(), json(&replay)["not_compared"][0].as_str()),
        (State::Complete, Some("a"))
    );
}

#[tokio::test]
async fn a_replay_refuses_before_running_when_the_originals_output_is_lost() {
    let site = Site::new().await;
    let run = site.run(&step("a", "printf result >out/o", OUT)).await;
    fs::remove_file(site.snapshot("result")).unwrap();
    says(
        site.replay(&run).await,
        &["the original's output a/o", "put back a published copy"],
    );
    assert_eq!(site.starts("a"), 1);
    fs::copy(site.path("site/current/a/o"), site.snapshot("result")).unwrap();
    assert_eq!(site.replay(&run).await.delta_ok(), Some(true));
}

#[tokio::test]
async fn a_secret_stays_out_of_a_recorded_difference() {
    for compare in [
        "'bytes'",
        "{ command = ['sh', '-xc', 'test $TOKEN = other'] }",
    ] {
        let site = Site::new().await;
        let runner = site
            .runner
            .clone()
            .environment(crate::site::env(&[("TOKEN", "hunter2")]));
        let leak = step(
            "a",
            "echo $n $TOKEN >out/o",
            &format!("{OUT}\ncompare = {compare}"),
        );
        let job = site.job(&format!("secrets = ['TOKEN']\n{leak}"));
        runner.run(&job).await.unwrap();
        runner
            .replay("last", ReplayOptions::new("why"))
            .await
            .unwrap();
        let stored = json(&site.runner.status("last").await.unwrap()).to_string();
        assert!(
            stored.contains("[secret]") && !stored.contains("hunter2"),
            "{stored}"
        );
    }
}

#[tokio::test]
async fn a_replay_that_compared_nothing_does_not_claim_the_same_outputs() {
    let site = Site::new().await;
    let failed = site.run(&step("a", "[ $n = 2 ] && echo >out/o", OUT)).await;
    let replay = site.replay(&failed).await;
    says(&replay, &["COMPLETE", "none was compared"]);
    assert_eq!(json(&replay)["steps_matched"], 0);
    assert_eq!(replay.delta_ok(), None);
}
