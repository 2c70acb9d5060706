//! Finishing a run that failed, and the record of its retries.

use serde_json::json;
use tower_ballast_replay::{Cleanup, Query, State};
use tower_ballast_store::LedgerStore;

use crate::site::{Site, json, lineage, says, step};

#[tokio::test]
async fn a_failed_run_gets_new_attempts_on_its_frozen_inputs_and_publishes() {
    let site = Site::new().await;
    site.write("data", "frozen");
    let upload = "[ $n = 9 ] || exit 75; cp in/data out/o";
    let steps = step("pay", "true", "effect = 'irreversible'")
        + &step(
            "upload",
            upload,
            "after = ['pay']\ninputs = ['data']\noutputs = ['o']",
        );
    let failed = site
        .run(&format!("inputs.data.path = 'data'\n{steps}"))
        .await;
    let id = failed.run_id();
    assert_eq!(
        failed.next_command(),
        Some(format!("ballast run --resume {id}"))
    );
    site.write("data", "edited");

    assert_eq!(
        site.runner.retry(id).await.unwrap().state(),
        State::Escalate
    );
    let pending = Query::default().state(State::Pending);
    assert_eq!(site.runner.list(&pending).await.unwrap().len(), 1);
    let run = site.runner.retry(id).await.unwrap();
    assert!(site.runner.list(&pending).await.unwrap().is_empty());
    assert_eq!(
        (run.state(), &*site.tiers(&run).await),
        (State::Complete, "1111211121")
    );
    assert_eq!(
        (&*site.read("site/current/upload/o"), site.starts("pay")),
        ("frozen", 1)
    );
    assert_eq!(
        (&*site.errors(&run).await, &json(&run)["cause"]),
        ("", &json!(null))
    );
    let story = site.runner.story(id).await.unwrap();
    says(
        &story,
        &["resumed after it failed, with new attempts for upload"],
    );
    assert_eq!(json(&story)["replays"].as_array().unwrap().len(), 1);
    let last = lineage(&run).pop().unwrap();
    assert_eq!(
        (&last["job"]["name"], &last["eventType"]),
        (&json!("test:resume"), &json!("COMPLETE"))
    );

    // The request that its failure opened does not keep it for ever.
    for _ in 0..2 {
        site.run(&step("a", "true", "")).await;
    }
    let cleaned = site.runner.gc(Cleanup::default().keep(1)).await.unwrap();
    assert!(cleaned.removed_runs().contains(&id.into()));
}

#[tokio::test]
async fn neither_an_unknown_step_nor_a_failed_replay_gets_another_attempt() {
    let site = Site::new().await;
    site.run(&step("pay", "false", "effect = 'irreversible'"))
        .await;
    assert_eq!(
        site.runner.retry("last").await.unwrap().state(),
        State::Unknown
    );
    let replay = site
        .replay(&site.run(&step("a", "[ $n = 1 ]", "")).await)
        .await;
    assert_eq!(
        site.runner.retry(replay.run_id()).await.unwrap().state(),
        State::Escalate
    );
    assert_eq!((site.starts("pay"), site.starts("a")), (1, 2));
}

#[tokio::test]
async fn each_retry_is_in_the_ledger_and_in_the_summary() {
    let site = Site::new().await;
    let steps = step(
        "flaky",
        "[ $n = 1 ] && exit 75; [ $n = 2 ] && kill -s KILL $$; true",
        "",
    ) + &step(
        "slow",
        "sleep 600",
        "after = ['flaky']\ntimeout = '20ms'\nretry.max_attempts = 1",
    );
    let run = site.run(&steps).await;
    let ledger = LedgerStore::new(&site.database);
    let entries = ledger.page(0).await.unwrap();
    let retries = entries
        .iter()
        .map(json)
        .filter(|entry| entry["event"] == "retry");
    let retries: Vec<_> = retries
        .inspect(|entry| assert_eq!(entry["run_id"], run.run_id()))
        .map(|entry| json!([entry["operation"], entry["attempt"], entry["code"]]))
        .collect();
    let expected = json!([
        ["flaky", 2, "transient"],
        ["flaky", 3, "killed"],
        ["slow", 2, "timeout"]
    ]);
    assert_eq!(json!(retries), expected);

    let summary = &json(&run)["retry_summary"];
    let schema: serde_json::Value = tower_ballast::telemetry::RunSummary::SCHEMA
        .parse()
        .unwrap();
    let fields = |object: &serde_json::Value| {
        std::collections::BTreeSet::from_iter(object.as_object().unwrap().keys().cloned())
    };
    let mut expected = fields(&schema["properties"]);
    // Only the proxy's summary has these.
    expected.remove("runs");
    assert_eq!(fields(summary), expected);
    for (field, value) in [
        ("pipeline_id", json!(run.run_id())),
        ("retry_attempts", json!(3)),
        ("retry_failures", json!(1)),
        ("timeout_events", json!(1)),
        ("timeouts_total", json!(2)),
        ("transient_errors_encountered", json!(4)),
        ("transient_error_type", json!("timeout")),
        ("governance_ref", json!(site.database.to_string())),
    ] {
        assert_eq!(summary[field], value, "{field}");
    }
}
