use serde_json::{Value, json};
use tower_ballast::Context;
use tower_ballast::telemetry::RunSummary;

use crate::{HANG, call, service};

fn in_run<F: Future>(run_id: &str, work: F) -> impl Future<Output = F::Output> + use<F> {
    Context::current().with_run_id(run_id).scope(work)
}

/// The summary as JSON, once the schema has accepted it.
fn checked(summary: &RunSummary) -> Value {
    let json = serde_json::to_value(summary).unwrap();
    jsonschema::validate(&serde_json::from_str(RunSummary::SCHEMA).unwrap(), &json).unwrap();
    json
}

#[tokio::test(start_paused = true)]
async fn a_summary_counts_its_own_run_and_fits_the_schema() {
    let (policies, api) = service("breaker = { on_open = 'refuse', failure_threshold = 3 }");
    let tally = policies.tally();

    in_run("other", call(&api, "a", &["HTTP_503"]))
        .await
        .unwrap();
    in_run("etl", async {
        call(&api, "a", &["HTTP_404"]).await.unwrap_err();
        // Three attempts open the breaker, which refuses the fourth.
        call(&api, "b", &["HTTP_500"; 5]).await.unwrap_err();
        call(&api, "a", &[HANG, "HTTP_429"]).await.unwrap();
    })
    .await;

    let backoff = json!({ "service": "api", "max_attempts": 5, "base_delay_ms": 500, "max_delay_ms": 30_000 });
    assert_eq!(
        checked(&tally.run("etl").unwrap()),
        json!({
            "schema_version": 1, "pipeline_id": "etl", "retry_attempts": 4, "retry_failures": 1,
            "backoff_profile": "exp_full_jitter", "backoff_parameters": [backoff],
            "timeout_events": 1, "timeouts_total": 1, "circuit_breaker_trips": 1,
            "transient_errors_encountered": 5, "transient_error_type": "HTTP_429",
            "unknown_outcomes": 0, "governance_blocks": 0, "governance_ref": null,
        })
    );
    assert_eq!(checked(&tally.total("all"))["retry_attempts"], 5);
    assert_eq!(checked(&tally.run("quiet").unwrap())["retry_attempts"], 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn counts_are_exact_under_a_load_that_a_subscriber_cannot_keep_up_with() {
    let policy = "breaker.enabled = false\ntimeout.enabled = false\n\
                  retry = { base_delay = '1ms', max_delay = '1ms', budget.burst = 100000 }";
    let (policies, api) = service(policy);
    let (tally, mut subscriber) = (policies.tally(), policies.subscribe());

    let calls = (0..2_000).map(|n| {
        let api = api.clone();
        let work = async move { call(&api, "", &["HTTP_503"; 5]).await.unwrap_err() };
        tokio::spawn(in_run(["even", "odd"][n % 2], work))
    });
    for call in calls.collect::<Vec<_>>() {
        call.await.unwrap();
    }

    assert!(subscriber.try_recv().is_some() && subscriber.missed() > 0);
    let counts = |run: &RunSummary| {
        (
            run.retry_attempts,
            run.retry_failures,
            run.transient_errors_encountered,
        )
    };
    assert_eq!(
        tally.runs().iter().map(counts).collect::<Vec<_>>(),
        [(4_000, 1_000, 5_000); 2]
    );
}

#[tokio::test(start_paused = true)]
async fn a_run_past_the_limit_has_no_summary_rather_than_a_wrong_one() {
    let (policies, api) = service("breaker.enabled = false\nretry.max_attempts = 1");
    let tally = policies.tally();
    for n in 0..=10_000 {
        in_run(&n.to_string(), call(&api, "", &["HTTP_503"]))
            .await
            .unwrap_err();
    }
    assert_eq!(tally.run("9999").unwrap().retry_failures, 1);
    assert_eq!(tally.run("10000"), None);
    assert_eq!(tally.total("all").retry_failures, 10_001);
}
