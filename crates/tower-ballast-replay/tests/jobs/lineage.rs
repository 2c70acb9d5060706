use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use axum::{
    Router,
    http::{HeaderMap, StatusCode},
    routing::post,
};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use serde_json::Value;
use tower_ballast::policy::Severity;
use tower_ballast_replay::{Report, Runner, State};
use tracing_subscriber::layer::SubscriberExt;

use crate::site::{Site, env, lineage, says, sha256, step};

async fn errors(runner: &Runner, run: &Report) -> String {
    let problems = runner.check(run.run_id()).await.unwrap();
    problems
        .iter()
        .filter(|problem| problem.severity() == Severity::Error)
        .map(ToString::to_string)
        .collect()
}

#[tokio::test]
async fn a_replay_names_the_original_and_has_the_same_dag_but_is_not_its_child() {
    let site = Site::new().await;
    let run = site
        .run(&(step("a", "touch out/o", "outputs = ['o']") + &step("b", "true", "after = ['a']")))
        .await;
    let replay = site.replay(&run).await;
    let (original, replayed) = (lineage(&run), lineage(&replay));
    let facets = &replayed[0]["run"]["facets"];
    assert_eq!(facets["ballast_run"]["replayOf"], run.run_id());
    assert_eq!(facets.get("parent"), None);
    let jobs = |events: &[Value]| {
        events
            .iter()
            .map(|event| event["job"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(jobs(&replayed), jobs(&original));
    assert_ne!(
        replayed[2]["outputs"][0]["namespace"],
        original[2]["outputs"][0]["namespace"]
    );
    assert_eq!(errors(&site.runner, &replay).await, "");

    let path = replay.folder().join("lineage.jsonl");
    let altered = std::fs::read_to_string(&path)
        .unwrap()
        .replace(r#""b":["a"]"#, r#""b":[]"#)
        .replace(&sha256(""), &sha256("x"));
    std::fs::write(path, altered).unwrap();
    says(
        errors(&site.runner, &replay).await,
        &[
            "does not match the journal",
            "DAG or inputs are not the original's",
        ],
    );
}

#[tokio::test]
async fn each_publish_carries_a_statement_of_its_outputs_and_inputs() {
    let site = Site::new().await;
    site.write("data", "in");
    site.run(&format!(
        "inputs.data.path = 'data'\n{}",
        step(
            "a",
            "printf out >out/o",
            "inputs = ['data']\noutputs = ['o']"
        )
    ))
    .await;
    let statement: Value =
        serde_json::from_str(&site.read("site/current/.provenance.intoto.json")).unwrap();
    assert_eq!(
        statement["subject"],
        serde_json::json!([{ "name": "a/o", "digest": { "sha256": sha256("out") } }])
    );
    assert_eq!(
        statement["predicate"]["buildDefinition"]["resolvedDependencies"][0]["digest"]["sha256"],
        sha256("in")
    );
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_folders_digest_is_one_that_anybody_can_compute() {
    let site = Site::new().await;
    for name in ["b", "a/z", "a.txt", "é x"] {
        site.write(&format!("data/{name}"), name);
    }
    let script = "cd in/data; find . -type f | cut -c3- | LC_ALL=C sort | tr '\\n' '\\0' | xargs -0 sha256sum | sha256sum >../../out/o";
    let hash = step("a", script, "inputs = ['data']\noutputs = ['o']");
    site.run(&format!("inputs.data.path = 'data'\n{hash}"))
        .await;
    let statement: Value = site
        .read("site/current/.provenance.intoto.json")
        .parse()
        .unwrap();
    assert_eq!(
        statement["predicate"]["buildDefinition"]["resolvedDependencies"][0]["digest"],
        serde_json::json!({ "dirHash": site.read("site/current/a/o")[..64] })
    );
}

#[tokio::test]
async fn no_event_follows_the_end_of_a_run() {
    let site = Site::new().await;
    let counter = step("a", "echo $n >out/o", "outputs = ['o']");
    site.run(&counter).await;
    let run = site.run(&counter).await;
    site.approve(&site.replay(&run).await).await;
    let (excepted, withdrawn) = (site.replay(&run).await, site.roll_back(&run).await);
    for (report, end, sequel) in [
        (excepted, "FAIL", "test:exception"),
        (withdrawn, "COMPLETE", "test:rollback"),
    ] {
        let events = lineage(&report);
        let own = events
            .iter()
            .filter(|event| event["run"]["runId"] == report.run_id());
        assert_eq!(
            own.map(|event| &event["eventType"]).collect::<Vec<_>>(),
            ["START", end]
        );
        let last = events.last().unwrap();
        assert_eq!(
            [&last["job"]["name"], &last["eventType"]],
            [sequel, "COMPLETE"]
        );
    }
}

#[tokio::test]
async fn lineage_waits_in_the_outbox_while_its_server_is_down_and_arrives_in_order() {
    let site = Site::new().await;
    let (received, up) = (
        Arc::new(Mutex::new(Vec::<Value>::new())),
        Arc::new(AtomicBool::new(false)),
    );
    let (inbox, is_up) = (received.clone(), up.clone());
    let receive = move |headers: HeaderMap, event: String| async move {
        if !is_up.load(SeqCst) || headers["authorization"] != "Bearer key" {
            return StatusCode::SERVICE_UNAVAILABLE;
        }
        inbox
            .lock()
            .unwrap()
            .push(serde_json::from_str(&event).unwrap());
        StatusCode::CREATED
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(
        axum::serve(
            listener,
            Router::new().route("/api/v1/lineage", post(receive)),
        )
        .into_future(),
    );
    let runner = site.runner.clone().environment(env(&[
        ("OPENLINEAGE_URL", &url),
        ("OPENLINEAGE_API_KEY", "key"),
    ]));

    let run = runner.run(&site.job(&step("a", "true", ""))).await.unwrap();
    assert_eq!(run.state(), State::Complete);
    says(errors(&runner, &run).await, &["still in the outbox: 4"]);

    up.store(true, SeqCst);
    for _ in 0..600 {
        runner.resume(run.run_id()).await.unwrap();
        if errors(&runner, &run).await.is_empty() {
            break;
        }
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    assert_eq!(*received.lock().unwrap(), lineage(&run));
}

#[derive(Clone, Debug, Default)]
struct Spans(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for Spans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

#[tokio::test]
async fn spans_carry_the_tiers_and_a_replay_links_to_the_original_trace() {
    let (site, spans) = (Site::new().await, Spans::default());
    let provider = SdkTracerProvider::builder()
        .with_simple_exporter(spans.clone())
        .build();
    let subscriber = tracing_subscriber::registry()
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")));
    // With only one subscriber in the process, another test's thread could cache these spans as unwanted.
    let _second = tracing::Dispatch::new(tracing_subscriber::registry());
    let tracing = tracing::subscriber::set_default(subscriber);
    let run = site
        .run(&step(
            "a",
            "[ $n -gt 1 ] || kill -s KILL $$; touch out/o",
            "outputs = ['o']",
        ))
        .await;
    site.replay(&run).await;
    drop(tracing);
    site.database.close().await;

    let spans = spans.0.lock().unwrap().clone();
    let named = |name: &str| {
        spans
            .iter()
            .filter(|span| span.name == name)
            .cloned()
            .collect::<Vec<_>>()
    };
    let attributes = |span: &SpanData| {
        span.attributes
            .iter()
            .map(|pair| format!("{}={} ", pair.key, pair.value))
            .collect::<String>()
    };
    let (original, replay, attempts) = (
        &named("ballast.run")[0],
        &named("ballast.replay")[0],
        named("ballast.step"),
    );
    says(
        attributes(&attempts[0]),
        &[
            "retry.attempt_number=1 ",
            "retry.tier=1 ",
            "error.category=killed",
            "error.transient=true",
        ],
    );
    says(
        attributes(&attempts[1]),
        &["retry.attempt_number=2 ", "retry.tier=2 "],
    );
    let parent = format!("replay.original_run_id={}", run.run_id());
    says(
        attributes(replay),
        &[
            &parent,
            "replay.reason=test",
            "replay.governance_approval=not-required",
            "replay.delta_ok=true",
        ],
    );
    assert_eq!(
        replay.links[0].span_context.span_id(),
        original.span_context.span_id()
    );
    assert_eq!(
        replay.links[0].span_context.trace_id(),
        original.span_context.trace_id()
    );

    let runner = crate::site::open(&site.path("")).await.1;
    let untraced = runner
        .replay(
            run.run_id(),
            tower_ballast_replay::ReplayOptions::new("why"),
        )
        .await
        .unwrap();
    says(errors(&runner, &untraced).await, &["the trace is broken"]);
}

#[tokio::test]
async fn events_that_a_crash_left_ahead_of_the_journal_are_not_written_twice() {
    let site = Site::new().await;
    let job = site.job(&step("a", "true", ""));
    let paused = site.runner.clone().until("a").run(&job).await.unwrap();
    let path = paused.folder().join("lineage.jsonl");
    let ahead = std::fs::read_to_string(&path).unwrap() + "{\"eventType\":\"COMPLETE\"}\n";
    std::fs::write(path, ahead).unwrap();
    let run = site.runner.resume("last").await.unwrap();
    assert_eq!((lineage(&run).len(), &*site.errors(&run).await), (4, ""));
}
