//! No runner breaks these rules, so the gate is shown journals that were rewritten to break them.

use std::time::Duration;

use tower_ballast_store::runs::Runs;

use crate::site::{Site, says, step};

/// What the gate finds in a copy of the last run, where each entry stands `times` times.
async fn findings(site: &Site, times: impl Fn(&str) -> usize) -> String {
    let runs = Runs::new(&site.database);
    let entries = runs
        .entries(site.runner.status("last").await.unwrap().run_id())
        .await
        .unwrap();
    let entries: Vec<_> = entries
        .iter()
        .flat_map(|entry| vec![entry.clone(); times(entry)])
        .collect();
    runs.create("copy", "test", None, "COMPLETE", &entries[0])
        .await
        .unwrap();
    let lease = runs
        .claim("copy", "test", Duration::ZERO)
        .await
        .unwrap()
        .unwrap();
    runs.append(&lease, 1, &entries[1..], "COMPLETE", Vec::new())
        .await
        .unwrap();
    format!("{:?}", site.runner.check("copy").await.unwrap())
}

#[tokio::test]
async fn too_many_attempts_and_missing_energy_block_a_pipeline() {
    let site = Site::new().await;
    site.run(&step("a", "true", "")).await;
    let times = |entry: &str| {
        if entry.contains("attempt_started") {
            4
        } else {
            usize::from(!entry.contains("joules"))
        }
    };
    says(
        findings(&site, times).await,
        &["over its limit of 3 at tier 1", "no energy was recorded"],
    );
}

#[tokio::test]
async fn an_effect_or_a_divergence_without_approval_blocks_a_pipeline() {
    let site = Site::new().await;
    let run = site
        .run(&step(
            "a",
            "echo $n >out/o",
            "effect = 'repeatable'\noutputs = ['o']",
        ))
        .await;
    for _ in ["the effect", "the exception"] {
        site.approve(&site.replay(&run).await).await;
    }
    let replay = site.replay(&run).await;
    let honest = site.runner.check(replay.run_id()).await.unwrap();
    assert!(!format!("{honest:?}").contains("Error"), "{honest:?}");
    let found = findings(&site, |entry| usize::from(!entry.contains("\"approved\""))).await;
    says(
        found,
        &["changed the world without one", "diverged without one"],
    );
}

#[tokio::test]
async fn a_replay_that_compared_nothing_blocks_a_pipeline() {
    for (script, settings) in [
        ("touch out/o", "outputs = ['o']\neffect = 'capture'"),
        ("true", ""),
        ("[ $n = 2 ] && touch out/o", "outputs = ['o']"),
    ] {
        let site = Site::new().await;
        let replay = site
            .replay(&site.run(&step("a", script, settings)).await)
            .await;
        assert_eq!(replay.delta_ok(), None);
        says(
            site.errors(&replay).await,
            &["no step ran again and had an output"],
        );
    }
}
