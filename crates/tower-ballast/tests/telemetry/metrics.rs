use std::time::Duration;

use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusRecorder};
use tower_ballast::policy::PolicySet;
use tower_ballast::{Event, EventKind, Names, Repeat, Stop};

use crate::{HANG, call, service};

fn recorder() -> PrometheusRecorder {
    PrometheusBuilder::new().build_recorder()
}

/// The sum of the series of `name` whose labels hold `label`.
fn sum(recorder: &PrometheusRecorder, name: &str, label: &str) -> f64 {
    let text = recorder.handle().render();
    let series = text
        .lines()
        .filter(|line| line.starts_with(&format!("ballast_{name}{{")) && line.contains(label));
    series
        .map(|line| line.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap())
        .sum()
}

#[tokio::test(start_paused = true)]
async fn each_call_and_attempt_is_counted_once() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (_, api) = service("breaker = { on_open = 'refuse', failure_threshold = 3 }");

    call(&api, "a", &["HTTP_500", HANG]).await.unwrap();
    call(&api, "a", &["HTTP_404"]).await.unwrap_err();
    // The third failure opens the breaker, so the third retry is never sent.
    call(&api, "b", &["HTTP_500"; 5]).await.unwrap_err();
    let dropped = tokio::time::timeout(Duration::from_secs(1), call(&api, "a", &[HANG]));
    dropped.await.unwrap_err();

    for (name, label, expected) in [
        ("calls_total", "", 4.0),
        ("calls_total", "\"ok\"", 1.0),
        ("calls_total", "rejected", 1.0),
        ("calls_total", "refused", 1.0),
        ("calls_total", "cancelled", 1.0),
        ("call_duration_seconds_count", "operation=\"load\"", 4.0),
        ("calls_in_flight", "", 0.0),
        ("attempts_total", "service=\"api\"", 8.0),
        ("retries_total", "", 4.0),
        ("attempt_failures_total", "HTTP_500", 4.0),
        ("timeouts_total", "", 1.0),
        ("refusals_total", "BreakerOpen", 1.0),
        ("give_ups_total", "permanent", 1.0),
        ("breaker_transitions_total", "node=\"b\"", 1.0),
    ] {
        assert_eq!(sum(&recorder, name, label), expected, "{name} {label}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorder_installed_after_the_first_call_is_used() {
    let (_, api) = service("");
    call(&api, "", &["HTTP_500"]).await.unwrap();

    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    call(&api, "", &[]).await.unwrap();
    assert_eq!(sum(&recorder, "calls_total", ""), 1.0);
}

#[tokio::test(start_paused = true)]
async fn distinct_nodes_operations_and_codes_stop_adding_series() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (_, api) = service("breaker = { on_open = 'refuse', failure_threshold = 1 }");
    let mut lines = Vec::new();
    for round in [0..200, 200..2_000] {
        for n in round {
            let call = api
                .call()
                .node(format!("node-{n}"))
                .operation(format!("op-{n}"));
            let call = call
                .repeat(Repeat::Safe)
                .classifier(move |_| Some(tower_ballast::Failure::permanent(format!("code-{n}"))));
            call.run(|| async { Err::<(), _>("no") }).await.unwrap_err();
        }
        lines.push(recorder.handle().render().lines().count());
    }
    assert_eq!(lines[0], lines[1]);
    for name in [
        "calls_total",
        "attempt_failures_total",
        "breaker_transitions_total",
    ] {
        assert_eq!(sum(&recorder, name, ""), 2_000.0, "{name}");
        assert_eq!(sum(&recorder, name, "_OTHER"), 1_900.0, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn open_breakers_are_counted_by_name_until_they_close_or_go() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let timed = "breaker = { on_open = 'refuse', failure_threshold = 1 }";
    let (policies, api) = service(&format!("{timed}\nbreakers.brake.kind = 'cluster'"));
    let open =
        || ["kind=\"node\"", "kind=\"cluster\""].map(|kind| sum(&recorder, "breakers_open", kind));

    for node in ["a", "b", "c"] {
        call(&api, node, &["HTTP_500"]).await.unwrap_err();
    }
    assert_eq!(open(), [3.0, 1.0]);
    assert_eq!(
        sum(&recorder, "breaker_transitions_total", "breaker=\"brake\""),
        1.0
    );

    // Half-open still counts, and only once.
    tokio::time::advance(Duration::from_secs(300)).await;
    for expected in [[3.0, 1.0], [2.0, 1.0]] {
        call(&api, "a", &[]).await.unwrap();
        assert_eq!(open(), expected);
    }
    policies
        .replace(PolicySet::parse("api", "breaker.enabled = false").unwrap())
        .unwrap();
    assert_eq!(open(), [0.0, 0.0]);
}

#[tokio::test(start_paused = true)]
async fn each_call_that_waits_for_a_start_is_reported_once_and_not_as_a_retry() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (policies, api) = service("warmup.max = '1m'");
    let mut events = policies.subscribe();

    // The second call is held back, and never meets the starting node itself.
    let starting = ["S3_XMinioServerNotInitialized"; 4];
    let (first, second) = tokio::join!(call(&api, "a", &starting), call(&api, "a", &[]));
    assert!(first.is_ok() && second.is_ok());

    let events: Vec<_> = std::iter::from_fn(|| events.try_recv()).collect();
    let waits = |event: &Event| matches!(event.kind(), EventKind::WarmingUp { .. });
    assert!(events.len() == 2 && events.iter().all(waits), "{events:?}");
    assert_eq!(sum(&recorder, "warmup_waits_total", ""), 2.0);
    assert_eq!(sum(&recorder, "retries_total", ""), 0.0);
}

#[tokio::test(start_paused = true)]
async fn a_failover_that_an_open_node_refuses_is_counted() {
    let recorder = recorder();
    let _installed = metrics::set_default_local_recorder(&recorder);
    let (_, api) = service("");
    api.breaker("default")
        .unwrap()
        .force_open(Names::new().with_node("a"));

    let call = api
        .call()
        .node("a")
        .failover(&["http", "tcp"], |_| async { std::io::Result::Ok(()) });
    assert_eq!(call.await.unwrap_err().stop(), Some(Stop::Refused));
    for (name, label) in [
        ("calls_total", "refused"),
        ("refusals_total", "BreakerOpen"),
        ("give_ups_total", "refused"),
    ] {
        assert_eq!(sum(&recorder, name, label), 1.0, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_recorder_with_no_fields_is_not_taken_for_a_missing_one() {
    use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, SharedString, Unit};
    use std::sync::atomic::{AtomicU64, Ordering};
    use std::sync::{Arc, LazyLock};

    static COUNTED: LazyLock<Arc<AtomicU64>> = LazyLock::new(Arc::default);
    struct Fieldless;
    impl metrics::Recorder for Fieldless {
        fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
        fn register_counter(&self, _: &Key, _: &Metadata<'_>) -> Counter {
            Counter::from_arc(COUNTED.clone())
        }
        fn register_gauge(&self, _: &Key, _: &Metadata<'_>) -> Gauge {
            Gauge::noop()
        }
        fn register_histogram(&self, _: &Key, _: &Metadata<'_>) -> Histogram {
            Histogram::noop()
        }
    }

    // As `set_global_recorder` keeps it.
    let _installed = metrics::set_default_local_recorder(Box::leak(Box::new(Fieldless)));
    call(&service("").1, "a", &[]).await.unwrap();
    assert!(COUNTED.load(Ordering::Relaxed) > 0);
}
