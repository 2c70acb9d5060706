use tower_ballast_replay::{Outcome, ReplayOptions, State};

use crate::site::{Site, json, lineage, says, step};

#[tokio::test]
async fn an_effect_is_replayed_only_once_for_each_approval() {
    for effect in ["repeatable", "irreversible"] {
        let site = Site::new().await;
        let run = site
            .run(
                &(step("pure", "true", "")
                    + &step("send", "true", &format!("effect = '{effect}'"))),
            )
            .await;
        let waiting = site.replay(&run).await;
        assert_eq!(
            (waiting.outcome(), waiting.state()),
            (Outcome::AwaitingApproval, State::Validate)
        );
        says(&waiting, &[&format!("send ({effect})")]);
        assert_eq!(site.replay(&run).await.run_id(), waiting.run_id());
        assert_eq!((site.starts("pure"), site.starts("send")), (1, 1));

        site.approve(&waiting).await;
        assert_eq!(
            (site.replay(&run).await.state(), site.starts("send")),
            (State::Complete, 2)
        );
        says(
            site.runner
                .approve(waiting.run_id(), "reviewer", "again", None)
                .await
                .unwrap_err(),
            &["nothing awaits approval"],
        );
        assert_eq!(
            (site.replay(&run).await.outcome(), site.starts("send")),
            (Outcome::AwaitingApproval, 2)
        );
    }
}

#[tokio::test]
async fn an_approval_is_bound_to_the_plan_that_was_reviewed() {
    let site = Site::new().await;
    let run = site
        .run(
            &["a", "b"]
                .map(|name| step(name, "true", "effect = 'repeatable'"))
                .concat(),
        )
        .await;
    let narrow = site
        .runner
        .replay(run.run_id(), ReplayOptions::new("why").from_step("a"))
        .await
        .unwrap();
    let wide = site.replay(&run).await;
    let digest = json(&narrow)["awaiting"]["digest"]
        .as_str()
        .unwrap()
        .to_owned();
    says(
        site.runner
            .approve(wide.run_id(), "reviewer", "ok", Some(&digest))
            .await
            .unwrap_err(),
        &["no open request has that digest"],
    );

    site.runner
        .approve(narrow.run_id(), "reviewer", "ok", Some(&digest[..12]))
        .await
        .unwrap();
    assert_eq!(site.replay(&run).await.outcome(), Outcome::AwaitingApproval);
    assert_eq!(
        site.runner.resume(narrow.run_id()).await.unwrap().state(),
        State::Complete
    );
    assert_eq!((site.starts("a"), site.starts("b")), (2, 1));
}

#[tokio::test]
async fn skipping_effects_needs_no_approval() {
    let site = Site::new().await;
    let run = site
        .run(
            &(step("pay", "true", "effect = 'irreversible'")
                + &step("b", "true", "after = ['pay']")),
        )
        .await;
    let replay = site
        .runner
        .replay(run.run_id(), ReplayOptions::new("why").skip_effects(true))
        .await
        .unwrap();
    assert_eq!(
        (replay.state(), site.starts("pay"), site.starts("b")),
        (State::Complete, 1, 2)
    );
}

#[tokio::test]
async fn an_approved_effect_never_acts_on_diverged_data() {
    let site = Site::new().await;
    let steps = step("amount", "echo $n >out/o", "outputs = ['o']")
        + &step("pay", "true", "after = ['amount']\neffect = 'irreversible'");
    let run = site.run(&steps).await;
    site.approve(&site.replay(&run).await).await;
    let replay = site.replay(&run).await;
    assert_eq!(
        (replay.outcome(), site.starts("pay")),
        (Outcome::Diverged, 1)
    );
}

#[tokio::test]
async fn a_divergence_passes_only_by_an_approved_exception() {
    let site = Site::new().await;
    let run = site
        .run(&step("a", "echo $n >out/o", "outputs = ['o']"))
        .await;
    let replay = site.replay(&run).await;
    assert_eq!(
        site.runner.resume(replay.run_id()).await.unwrap().outcome(),
        Outcome::Diverged
    );

    site.approve(&replay).await;
    let excepted = site.runner.resume(replay.run_id()).await.unwrap();
    assert_eq!(
        (excepted.state(), excepted.delta_ok(), site.starts("a")),
        (State::Complete, Some(false), 2)
    );
    assert_eq!(site.read("site/current/a/o"), "1\n");
    let own: Vec<_> = lineage(&replay)
        .into_iter()
        .filter(|event| event["job"]["name"] == "test")
        .map(|event| event["eventType"].clone())
        .collect();
    assert_eq!(
        own,
        ["START", "FAIL"],
        "nothing reopens a run that has ended"
    );
    let last = lineage(&replay).pop().unwrap();
    assert_eq!(
        [&last["job"]["name"], &last["eventType"]],
        ["test:exception", "COMPLETE"]
    );
    assert_eq!(
        site.replay(&run).await.outcome(),
        Outcome::Diverged,
        "the exception was for that replay alone"
    );
}

#[tokio::test]
async fn no_replay_gets_ahead_of_one_whose_effect_is_unknown() {
    let site = Site::new().await;
    let run = site
        .run(&step("pay", "[ $n = 1 ]", "effect = 'irreversible'"))
        .await;
    site.approve(&site.replay(&run).await).await;
    let unknown = site.replay(&run).await;
    let next = site
        .runner
        .replay(run.run_id(), ReplayOptions::new("why").from_step("pay"))
        .await
        .unwrap();
    assert_eq!(
        (next.run_id(), next.outcome(), site.starts("pay")),
        (unknown.run_id(), Outcome::Unknown, 2)
    );
}

#[tokio::test]
async fn an_approved_effect_is_held_for_a_divergence_behind_a_step_that_cannot_be_compared() {
    let site = Site::new().await;
    let steps = step("amount", "echo $n >out/o", "outputs = ['o']")
        + &step(
            "bill",
            "[ $n = 2 ] && cp in/amount/o out/o",
            "after = ['amount']\noutputs = ['o']",
        )
        + &step("pay", "true", "after = ['bill']\neffect = 'irreversible'");
    let failed = site.run(&steps).await;
    site.approve(&site.replay(&failed).await).await;
    let replay = site.replay(&failed).await;
    assert_eq!(
        (replay.outcome(), site.starts("bill"), site.starts("pay")),
        (Outcome::Diverged, 2, 0)
    );
}
