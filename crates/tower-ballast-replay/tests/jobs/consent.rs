use tower_ballast_replay::{Outcome, State};
use tower_ballast_store::{ConsentStore, LedgerStore};

use crate::site::{Site, json, says, step, until};

const CONSENT: &str = "consent = { subjects = ['farm-7'], purpose = 'research' }\n";

#[tokio::test]
async fn a_replay_needs_consent_as_of_today() {
    let site = Site::new().await;
    let consents = ConsentStore::new(&site.database);
    let job = site.job(&format!("{CONSENT}{}", step("a", "true", "")));
    says(
        site.runner.run(&job).await.unwrap_err(),
        &["no consent to `research`"],
    );

    consents
        .grant("farm-7", Some("research"), None)
        .await
        .unwrap();
    let run = site.runner.run(&job).await.unwrap();
    assert_eq!(site.replay(&run).await.state(), State::Complete);
    consents.revoke("farm-7", None).await.unwrap();
    let refused = site.replay(&run).await;
    assert_eq!((refused.outcome(), site.starts("a")), (Outcome::Failed, 2));
    says(refused, &["in force today"]);
}

#[tokio::test]
async fn consent_withdrawn_during_a_run_stops_the_next_attempt_and_the_publish() {
    for ending in ["exit 75", "true"] {
        let site = Site::new().await;
        let consents = ConsentStore::new(&site.database);
        consents.grant("farm-7", None, None).await.unwrap();
        let job = site.job(&format!(
            "{CONSENT}{}",
            step(
                "a",
                &format!("until [ -e $SITE/go ]; do sleep 0.01; done; {ending}"),
                ""
            )
        ));
        let withdraw = async {
            until("the step runs", || site.starts("a") == 1).await;
            consents.revoke("farm-7", None).await.unwrap();
            site.write("go", "");
        };
        let run = tokio::join!(site.runner.run(&job), withdraw).0.unwrap();
        assert_eq!(
            (json(&run)["cause"]["category"].as_str(), site.starts("a")),
            (Some("refused"), 1)
        );
        assert!(!site.path("site/current").exists());
    }
}

#[tokio::test]
async fn publishes_approvals_and_rollbacks_are_in_the_ledger() {
    let site = Site::new().await;
    site.run(&step("a", "true", "")).await;
    let second = site.run(&step("a", "true", "")).await;
    site.runner.rollback(second.run_id()).await.unwrap();
    site.approve(&second).await;
    site.runner.rollback(second.run_id()).await.unwrap();

    let entries: Vec<_> = LedgerStore::new(&site.database)
        .page(0)
        .await
        .unwrap()
        .iter()
        .map(json)
        .collect();
    assert_eq!(
        entries
            .iter()
            .map(|entry| &entry["event"])
            .collect::<Vec<_>>(),
        ["publish", "publish", "approve", "rollback"]
    );
    assert_eq!(entries[2]["actor"], "reviewer");
    assert!(
        entries[0]["payload"].is_string() && entries[3]["payload"] == entries[0]["payload"],
        "{entries:?}"
    );
}
