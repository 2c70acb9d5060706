//! The dashboard and the alert rules, against what the layers really emit.

use std::io::{self, Write};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, future};

use ballast_tests::{Nginx, Prometheus, repo_root, wait_until};
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::Value;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::idempotency::MemoryStore;
use tower_ballast::quota::Cost;
use tower_ballast::{FnProtocol, Names, Policies, Repeat, Stamp};

const POLICY: &str = "
    retry.budget = { burst = 1, ratio = 0, per_second = 0 }
    breaker = { failure_threshold = 2, success_threshold = 1 }
    breakers.brake.kind = 'cluster'
    idempotency.scope = 'none'
    operations.narrow.limit = { max_concurrency = 1, max_wait = '1s', max_waiting = 1 }
    operations.paced.limit = { max_rate = '1/h', max_wait = '1s' }
    operations.metered.limit.max_tokens = '100/s'
    operations.spare.fallback = [{ urls = ['tcp://spare'] }]";

fn read(file: &str) -> String {
    fs::read_to_string(repo_root().join(file)).unwrap()
}

/// The metrics after one of each thing that can go wrong.
#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn emitted() -> String {
    let recorder = PrometheusBuilder::new()
        .set_buckets(&[1.0])
        .unwrap()
        .build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let policies = Policies::parse("api", POLICY)
        .unwrap()
        .with_store(MemoryStore::new(0, 0));
    let api = policies.service("api").unwrap();
    let call = || api.call().node("db").repeat(Repeat::Safe);
    let succeed = || future::ready(io::Result::Ok(()));

    // Two timeouts spend the budget and open the breaker, which refuses a call and later closes.
    call()
        .run(future::pending::<io::Result<()>>)
        .await
        .unwrap_err();
    call().run(succeed).await.unwrap_err();
    tokio::time::sleep(Duration::from_secs(301)).await;
    call().run(succeed).await.unwrap();
    call()
        .run_once("no room in the store", succeed)
        .await
        .unwrap_err();

    // One call holds the only slot, the next waits in vain, and the last finds the queue full.
    let slow = || async {
        tokio::time::sleep(Duration::from_secs(2)).await;
        io::Result::Ok(())
    };
    let narrow = || call().operation("narrow").run(slow);
    let (held, waited, turned_away) = tokio::join!(biased; narrow(), narrow(), narrow());
    assert!(held.is_ok() && waited.is_err() && turned_away.is_err());
    call().operation("paced").run(succeed).await.unwrap();
    call().operation("paced").run(succeed).await.unwrap_err();
    let metered = call().operation("metered").cost(Cost::tokens(1));
    metered.run(succeed).await.unwrap();

    let protocol = FnProtocol::<String, ()>::new()
        .repeat(|_| tower_ballast::Repeat::Safe)
        .names(|node| Names::new().with_node(node).with_operation("spare"))
        .strips_credentials()
        .stamp(|node, stamp| {
            if let Stamp::Endpoint(endpoint) = stamp {
                *node = endpoint.node().to_owned();
            }
        });
    let only_spare_is_up = service_fn(move |node: String| match node.as_str() {
        "spare" => succeed(),
        _ => future::ready(Err(io::ErrorKind::ConnectionRefused.into())),
    });
    let client = api.stack(protocol).layer(only_spare_is_up);
    client.oneshot("first".to_owned()).await.unwrap();
    recorder.handle().render()
}

/// Each `ballast_NAME`, with the labels between its braces.
fn selectors(text: &str) -> Vec<(String, Vec<&str>)> {
    let selectors = text.split("ballast_").skip(1).map(|rest| {
        let end = rest
            .find(|c: char| !c.is_ascii_lowercase() && c != '_')
            .unwrap();
        let labels = rest[end..]
            .strip_prefix('{')
            .and_then(|rest| rest.split('}').next());
        let labels = labels
            .into_iter()
            .flat_map(|labels| labels.split(',').map(str::trim));
        (format!("ballast_{}", &rest[..end]), labels.collect())
    });
    selectors.collect()
}

fn dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(&read("monitoring/dashboard.json")).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    queries
        .map(|query| {
            query
                .replace("$service", "api")
                .replace("$__rate_interval", "1m")
        })
        .collect()
}

#[test]
fn every_metric_and_label_that_the_dashboard_alerts_and_manual_name_is_emitted() {
    let emitted = emitted();
    let series = selectors(&emitted);
    for text in [
        dashboard_queries().join("\n"),
        read("monitoring/alerts.yml"),
        read("docs/reference/telemetry.md").replace("tower_ballast_", ""),
    ] {
        let named = selectors(&text);
        assert!(named.len() >= 9, "{named:?}");
        for (name, labels) in named {
            let all = series.iter().filter(|(known, _)| {
                known.starts_with(&name) && ["", "_count"].contains(&&known[name.len()..])
            });
            let known: Vec<_> = all.flat_map(|(_, labels)| labels.iter().copied()).collect();
            assert!(!known.is_empty(), "{name} is not in:\n{emitted}");
            for label in labels {
                let (key, values) = label.split_once('=').unwrap();
                for value in values.trim_matches(['~', '"']).split('|') {
                    assert!(
                        known.contains(&&*format!("{key}=\"{value}\"")),
                        "{name} has no {key} {value}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_query_that_promtool_tests_is_the_dashboards() {
    let tests = read("tests/integration/telemetry/alerts.test.yml");
    let is_tested = |query: &String| tests.contains(&format!("&changes {query}\n"));
    assert!(dashboard_queries().iter().any(is_tested));
}

pub(crate) fn promtool_check_metrics(metrics: &str) {
    assert!(metrics.contains("ballast_calls_total"));
    let mut promtool = Prometheus::promtool()
        .args(["check", "metrics"])
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    promtool
        .stdin
        .take()
        .unwrap()
        .write_all(metrics.as_bytes())
        .unwrap();
    assert!(promtool.wait().unwrap().success());
}

#[test]
#[ignore = "needs Prometheus"]
fn promtool_accepts_the_metrics_and_the_rules_and_sees_alerts_fire() {
    promtool_check_metrics(&emitted());
    for args in [
        ["check", "rules", "monitoring/alerts.yml"],
        [
            "test",
            "rules",
            "tests/integration/telemetry/alerts.test.yml",
        ],
    ] {
        let output = Prometheus::promtool()
            .args(args)
            .current_dir(repo_root())
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
    }
}

#[test]
#[ignore = "needs Prometheus and nginx"]
fn every_dashboard_query_gives_data() {
    let nginx = Nginx::start("");
    fs::write(nginx.dir().join("www/metrics"), emitted()).unwrap();
    let prometheus = Prometheus::start(nginx.addr());
    let gives_data = |promql: &str| !prometheus.query(promql)[0].is_null();
    wait_until("there are two scrapes", || {
        gives_data("rate(ballast_calls_total[1m])")
    });
    for query in dashboard_queries() {
        assert!(gives_data(&query), "{query}");
    }
}
