use tower_ballast_replay::{Outcome, Report, State};

use crate::site::{Site, json, says, step};

async fn two_releases(site: &Site) -> (Report, Report) {
    let steps = step("a", "echo $n >out/o", "outputs = ['o']")
        + &step("mail", "true", "effect = 'irreversible'");
    (site.run(&steps).await, site.run(&steps).await)
}

#[tokio::test]
async fn rollback_moves_the_pointer_once_approved_and_lists_what_it_cannot_undo() {
    let site = Site::new().await;
    let (first, second) = two_releases(&site).await;
    says(
        site.runner.rollback(first.run_id()).await.unwrap_err(),
        &["was the first"],
    );
    assert_eq!(
        site.runner
            .rollback(second.run_id())
            .await
            .unwrap()
            .outcome(),
        Outcome::AwaitingApproval
    );
    assert_eq!(site.read("site/current/a/o"), "2\n");

    site.approve(&second).await;
    let done = site.runner.rollback(second.run_id()).await.unwrap();
    assert_eq!(
        (done.outcome(), site.read("site/current/a/o").as_str()),
        (Outcome::RolledBack, "1\n")
    );
    assert_eq!(
        json(&done)["rollback"]["cannot_undo"][0],
        "mail (irreversible)"
    );

    site.run(&step("a", "echo $n >out/o", "outputs = ['o']"))
        .await;
    site.runner.rollback(second.run_id()).await.unwrap();
    assert_eq!(
        site.read("site/current/a/o"),
        "3\n",
        "a repeat moves nothing"
    );
}

#[tokio::test]
async fn a_damaged_bundle_is_never_made_current() {
    let site = Site::new().await;
    let (first, second) = two_releases(&site).await;
    site.runner.rollback(second.run_id()).await.unwrap();
    site.approve(&second).await;
    site.write(&format!("site/releases/{}/a/o", first.run_id()), "9\n");
    says(
        site.runner.rollback(second.run_id()).await.unwrap_err(),
        &["the bundle of", "a/o"],
    );
    assert_eq!(site.read("site/current/a/o"), "2\n");
    says(
        format!("{:?}", site.runner.check(second.run_id()).await.unwrap()),
        &["could not be restored"],
    );
}

#[tokio::test]
async fn an_approval_does_not_withdraw_a_later_release() {
    let site = Site::new().await;
    let (_, second) = two_releases(&site).await;
    site.runner.rollback(second.run_id()).await.unwrap();
    site.approve(&second).await;
    site.run(&step("a", "echo $n >out/o", "outputs = ['o']"))
        .await;
    says(
        site.runner.rollback(second.run_id()).await.unwrap_err(),
        &["roll that one back first"],
    );
    assert_eq!(site.read("site/current/a/o"), "3\n");
}

#[tokio::test]
async fn a_replay_that_escalated_can_roll_its_original_back() {
    let site = Site::new().await;
    let counter = step("a", "echo $n >out/o", "outputs = ['o']");
    site.run(&counter).await;
    let second = site.run(&counter).await;
    let replay = site.replay(&second).await;
    site.runner.rollback(replay.run_id()).await.unwrap();
    site.approve(&replay).await;
    site.runner.rollback(replay.run_id()).await.unwrap();
    assert!(
        site.moves(replay.run_id())
            .await
            .ends_with("FAIL ESCALATE ROLLBACK")
    );
    assert_eq!(
        site.runner.status(second.run_id()).await.unwrap().state(),
        State::Rollback
    );
    assert_eq!(site.read("site/current/a/o"), "1\n");
}
