//! The metrics and the summary of `ballast proxy`.

use std::fs;

use ballast_tests::{Nginx, Prometheus, curl, free_addr, wait_until};
use serde_json::Value;
use tower_ballast::telemetry::RunSummary;

use crate::monitoring::promtool_check_metrics;
use crate::program::Program;

const ROUTES: &str = "location /ok { return 200; } location /busy { return 429; }";

#[test]
#[ignore = "needs Prometheus and nginx"]
fn prometheus_scrapes_the_proxys_metrics() {
    let (nginx, admin) = (Nginx::start(ROUTES), free_addr());
    let proxy = Program::proxy("", &nginx.http_url(), &["--admin", &admin.to_string()], &[]);
    curl(&[&proxy.url("/ok?[1-3]")]).unwrap();
    curl(&[&proxy.url("/busy")]).unwrap_err();

    promtool_check_metrics(&curl(&[&format!("http://{admin}/metrics")]).unwrap());
    let prometheus = Prometheus::start(admin);
    let value = |promql| prometheus.query(promql)[0]["value"][1].clone();
    wait_until("the proxy is scraped", || value("up") == "1");
    for (promql, expected) in [
        (
            r#"ballast_calls_total{service="api", side="client", operation="GET", outcome="ok"}"#,
            "3",
        ),
        (
            r#"ballast_attempt_failures_total{code="HTTP_429", category="throttled"}"#,
            "5",
        ),
        (r#"ballast_give_ups_total{reason="attempts"}"#, "1"),
        (r#"ballast_call_duration_seconds_bucket{le="+Inf"}"#, "4"),
        ("ballast_retries_total", "4"),
        ("ballast_calls_in_flight", "0"),
    ] {
        assert_eq!(value(promql), expected, "{promql}");
    }
}

#[test]
#[ignore = "needs nginx"]
fn the_proxy_writes_a_summary_of_each_run_that_names_the_ledger() {
    let nginx = Nginx::start(ROUTES);
    let policy = "governance.audit = 'retries'\n\
                  [operations.private]\nmatch = { path = '/private' }\ngovernance.require = ['consent']";
    let mut proxy = Program::proxy(
        policy,
        &nginx.http_url(),
        &["--summary", "out.json", "--store", "state.db"],
        &[],
    );
    curl(&["-H", "ballast-run-id: a", &proxy.url("/busy")]).unwrap_err();
    curl(&["-H", "ballast-run-id: b", &proxy.url("/private")]).unwrap_err();
    proxy.interrupt();

    let summary: Value =
        serde_json::from_slice(&fs::read(proxy.folder.path().join("out.json")).unwrap()).unwrap();
    jsonschema::validate(&serde_json::from_str(RunSummary::SCHEMA).unwrap(), &summary).unwrap();
    let brief = |run: &Value| {
        assert!(
            run["governance_ref"]
                .as_str()
                .unwrap()
                .ends_with("state.db")
        );
        let keys = [
            "pipeline_id",
            "retry_attempts",
            "transient_error_type",
            "governance_blocks",
        ];
        keys.map(|key| run[key].to_string()).join(" ")
    };
    assert_eq!(brief(&summary), r#""api" 4 "HTTP_429" 1"#);
    assert_eq!(brief(&summary["runs"][0]), r#""a" 4 "HTTP_429" 0"#);
    assert_eq!(brief(&summary["runs"][1]), r#""b" 0 null 1"#);
    assert_eq!(nginx.requests().len(), 5);
}
