//! What metrics and the admin router show of waiting, limits and endpoints.

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use serde_json::{Value, json};
use tower_ballast::http::Admin;

use super::rig::*;

/// The sum of the series of `name` whose labels hold `label`.
fn sum(recorder: &PrometheusRecorder, name: &str, label: &str) -> f64 {
    let (text, name) = (recorder.handle().render(), format!("ballast_{name}{{"));
    let series = text
        .lines()
        .filter(|it| it.starts_with(&name) && it.contains(label));
    series
        .map(|it| it.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
        .sum()
}

#[tokio::test(start_paused = true)]
async fn limits_waits_and_refusals_are_measured() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let toml = "limit = { max_concurrency = 1, max_rate = 1000, max_wait = '1500ms' }";
    let rig = Rig::new(toml, |_| status(200).after(secs(1)));
    let look = async {
        sleep(ms(100)).await;
        assert_eq!(
            sum(&recorder, "calls_waiting", "cause=\"concurrency\""),
            3.0
        );
    };
    let dropped = async {
        sleep(ms(50)).await;
        timeout(ms(100), rig.get(3)).await
    };
    let _ = tokio::join!(together(3, ms(0), |n| rig.get(n)), dropped, look);

    for (name, label, expected) in [
        ("calls_waiting", "", 0.0),
        ("wait_duration_seconds_count", "concurrency", 2.0),
        ("wait_duration_seconds_sum", "", 2.5),
        ("concurrency_limit", "side=\"client\",node=\"node\"", 1.0),
        ("rate_limit", "node=\"node\"", 1_000.0),
        ("refusals_total", "ConcurrencyLimit", 1.0),
        ("attempts_total", "", 2.0),
        ("calls_in_flight", "", 0.0),
    ] {
        assert_eq!(sum(&recorder, name, label), expected, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn hedges_fallbacks_injections_and_waits_for_a_breaker_are_counted() {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let slow_first = |visit: &Visit| status(200).after(secs((visit.number == 0).into()));
    Rig::new("hedge.after = '10ms'", slow_first).get(0).await;
    let far_only = |visit: &Visit| status(if visit.node == "far" { 200 } else { 500 });
    Rig::new("fallback = [{ urls = ['http://far'] }]", far_only)
        .get(0)
        .await;
    Rig::new("inject.error_rate = 1", far_only).get(0).await;

    for (name, label, expected) in [
        ("hedges_total", "", 1.0),
        ("fallbacks_total", "group=\"1\"", 1.0),
        ("injected_failures_total", "", 5.0),
        ("calls_total", "", 3.0),
        ("calls_total", "\"ok\"", 2.0),
        ("calls_in_flight", "", 0.0),
    ] {
        assert_eq!(sum(&recorder, name, label), expected, "{name} {label}");
    }

    let down = Rig::new("adaptive = true\nretry.enabled = false", |_| refused());
    together(23, ms(50), |n| down.get(n)).await;
    assert_eq!(
        sum(
            &recorder,
            "wait_duration_seconds_count",
            "cause=\"breaker\""
        ),
        2.0
    );
}

#[tokio::test(start_paused = true)]
async fn the_admin_router_lists_each_limit() {
    let rig = Rig::new("limit.max_concurrency = 1", |_| status(200).after(secs(1)));
    let listed = async || {
        let get = Request::get("/limits").body(Body::empty()).unwrap();
        let response = Admin::new(&rig.policies)
            .router::<()>()
            .oneshot(get)
            .await
            .unwrap();
        let body = axum::body::to_bytes(response.into_body(), 10_000).await;
        serde_json::from_slice::<Value>(&body.unwrap()).unwrap()
    };
    assert_eq!(listed().await, json!({ "limits": [] }));

    let with_password = || {
        Request::get("http://me:secret@a:80/")
            .body(Body::empty())
            .unwrap()
    };
    let _calls = [0, 1, 2].map(|_| tokio::spawn(rig.send(with_password())));
    let _served = tokio::spawn(rig.serve(request("GET", 0)));
    sleep(ms(1)).await;
    let limit = |side, node, waiting| {
        json!({
            "service": "test", "side": side, "node": node, "operation": "",
            "in_flight": 1, "waiting": waiting, "concurrency": 1, "rate": null,
        })
    };
    let limits = [limit("client", "a:80", 2), limit("server", "", 0)];
    assert_eq!(listed().await, json!({ "limits": limits }));
}
