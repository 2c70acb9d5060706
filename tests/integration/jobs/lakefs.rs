//! The lakeFS client against the double.

use crate::lakefs_double::Double;

const TO: &str = "publish.to = 'lakefs://weather/main/out'";

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn a_job_publishes_reads_replays_and_rolls_back_within_the_contract() {
    let double = Double::start().await;
    double.lake.publish_read_replay_and_roll_back().await;
    let repository = double.repository();
    assert!(repository.further_pages > 0);
    assert_eq!(
        repository.branches.len(),
        2,
        "only `main` and the replay's branch remain"
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn a_job_shares_its_branch_with_other_people() {
    let double = Double::start().await;
    double.lake.share_the_branch().await;
    assert_eq!(double.repository().branches.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn of_runs_that_race_the_newest_ends_up_current() {
    let double = Double::start().await;
    double.lake.race().await;
    assert_eq!(double.repository().branches.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn a_lost_reply_to_any_write_changes_nothing() {
    let double = Double::start().await;
    double.lake.repeat_requests();
    double.repository().lose_reply.extend([
        "createBranch",
        "uploadObject",
        "deleteObject",
        "commit",
        "mergeIntoBranch",
        "deleteBranch",
    ]);
    double.lake.publish_read_replay_and_roll_back().await;
    assert!(double.repository().lose_reply.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn a_publisher_that_loses_a_race_mixes_nothing_in_and_can_be_resumed() {
    let double = Double::start().await;
    let marker = br#"{"format": 1, "release": "rival", "previous": null}"#;
    double.repository().rival = Some(
        [
            ("out/.release.json".into(), marker.into()),
            (
                "out/.provenance.intoto.json".into(),
                br#"{"subject": [{"name": "theirs"}]}"#.into(),
            ),
            ("out/theirs".into(), Vec::new()),
        ]
        .into(),
    );
    let site = double.lake.site().await;
    let error = site.run(TO, "touch out/o").await.unwrap_err();
    assert!(
        error.to_string().contains("changed the same objects"),
        "{error}"
    );
    let has = |path: &str| double.repository().branches["main"].1.contains_key(path);
    assert!(has("out/theirs") && !has("out/a/o"));
    site.runner.resume("last").await.unwrap();
    assert!(!has("out/theirs") && has("out/a/o"));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn a_release_in_a_newer_format_is_refused_whatever_its_fields() {
    let double = Double::start().await;
    let marker = ("out/.release.json".to_owned(), br#"{"format": 2}"#.into());
    double
        .repository()
        .commit("main", Vec::new(), [marker].into());
    let site = double.lake.site().await;
    let error = site.run(TO, "touch out/o").await.unwrap_err();
    assert!(error.to_string().contains("in format 2"), "{error}");
    assert_eq!(double.repository().branches["main"].1.len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the reference data"]
async fn what_is_mutable_missing_or_someone_elses_is_refused() {
    let double = Double::start().await;
    let hex_branch = "f".repeat(64);
    let objects = [
        ("out/a/o".to_owned(), Vec::new()),
        ("odd/../x".to_owned(), Vec::new()),
    ];
    let commit = double
        .repository()
        .commit("main", Vec::new(), objects.clone().into());
    double
        .repository()
        .commit(&hex_branch, Vec::new(), objects.into());
    let site = double.lake.site().await;
    let input = |at: String| format!("inputs.x.uri = 'lakefs://weather/{at}'");
    for (top, message) in [
        (input(format!("{hex_branch}/out/a/o")), "is a branch or tag"),
        (input(format!("{}/out/a/o", "e".repeat(64))), "is missing"),
        (input(format!("{commit}/gone")), "is missing"),
        (input(format!("{commit}/gone/")), "is missing"),
        (input(format!("{commit}/odd/")), "cannot be a file"),
        (TO.into(), "an object that no job published"),
    ] {
        let error = site.run(&top, "touch out/o").await.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
    assert!(
        double.repository().branches["main"]
            .1
            .contains_key("out/a/o")
    );
}
