//! Jobs against a real lakeFS server. No other command runs this:
//!
//! ```sh
//! LAKEFS_TEST_URL=http://127.0.0.1:8000 LAKEFS_TEST_REPOSITORY=scratch \
//! LAKEFS_TEST_KEY=... LAKEFS_TEST_SECRET=... cargo test -p ballast-tests --test real_lakefs -- --ignored
//! ```
//!
//! It commits to the repository's `main`, under new prefixes, and leaves a `replay-*` branch.

#[path = "jobs/lakefs_scenario.rs"]
mod lakefs_scenario;
#[path = "jobs/site.rs"]
mod site;

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs the lakeFS server that LAKEFS_TEST_URL names"]
async fn every_scenario_of_the_double_holds_on_a_real_lakefs() {
    let [url, repository, key, secret] = ["URL", "REPOSITORY", "KEY", "SECRET"].map(|name| {
        std::env::var(format!("LAKEFS_TEST_{name}"))
            .unwrap_or_else(|_| panic!("set LAKEFS_TEST_{name}"))
    });
    let lake = lakefs_scenario::Lake {
        url,
        key,
        secret,
        repository,
    };
    // One after another, since uncommitted changes hold up everybody on the branch.
    lake.publish_read_replay_and_roll_back().await;
    lake.share_the_branch().await;
    lake.race().await;
    lake.repeat_requests();
}
