use std::time::{Duration, Instant};

use ballast_tests::Llama;
use futures_util::future::join_all;
use metrics_exporter_prometheus::PrometheusBuilder;
use serde_json::{Value, json};
use tower_ballast::{ServicePolicy, Stop};
use tower_ballast_clients::reqwest::{SendThrough, Sending};

use crate::{client, policy, report, run_example};

/// One paid retry, or one failure counted by the breaker, would fail a call under this policy.
const STRICT: &str = "
    retry.max_attempts = 1
    breaker = { on_open = 'refuse', failure_threshold = 1 }
    timeout = { attempt = '5m', total = '10m', idle = '2m' }
    warmup = { max = '5m', refused = true }
";

fn complete(llama: &Llama, service: &ServicePolicy, tokens: u32, stream: bool) -> Sending {
    let ask = json!({ "prompt": "One", "n_predict": tokens, "ignore_eos": true, "stream": stream });
    let request = client().post(llama.http_url() + "/completion").json(&ask);
    request.send_through(service)
}

async fn tokens_predicted(sending: Sending) -> Value {
    let reply: Value = sending.await.unwrap().json().await.unwrap();
    reply["tokens_predicted"].clone()
}

#[tokio::test]
#[ignore = "needs llama.cpp"]
async fn llamas_loading_reply_is_a_start() {
    let mut llama = Llama::stopped(&[]);
    let once = policy("retry.enabled = false\nbreaker.enabled = false");
    let request = client().get(llama.http_url() + "/v1/chat/completions");
    llama.launch();
    let deadline = Instant::now() + Duration::from_secs(120);
    let first = loop {
        match request.try_clone().unwrap().send_through(&once).await {
            Ok(response) => break response,
            Err(error) => assert!(Instant::now() < deadline, "{error:#}"),
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    };
    assert_eq!(report(&first).failure().code(), "model_loading");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs llama.cpp"]
async fn callers_wait_for_llama_to_start_and_load() {
    let (mut llama, service) = (Llama::stopped(&[]), policy(STRICT));
    let calls = (0..4).map(|_| tokens_predicted(complete(&llama, &service, 1, false)));
    let calls = tokio::spawn(join_all(calls));
    tokio::time::sleep(Duration::from_millis(500)).await;
    llama.launch();
    assert_eq!(calls.await.unwrap(), [1; 4]);
}

#[tokio::test]
#[ignore = "needs llama.cpp"]
async fn llamas_500_for_bad_json_is_permanent_and_leaves_the_breaker_closed() {
    let llama = Llama::start();
    let service =
        policy("preset = 'model'\nbreaker = { on_open = 'refuse', failure_threshold = 1 }");
    for _ in 0..2 {
        let request = client()
            .post(llama.http_url() + "/v1/chat/completions")
            .body("{oops");
        let response = request.send_through(&service).await.unwrap();
        let report = report(&response);
        assert_eq!(response.status(), 500);
        assert_eq!(report.failure().code(), "model_invalid_json");
        assert_eq!(
            (report.attempts(), report.stop()),
            (1, Some(Stop::Permanent))
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs llama.cpp"]
async fn a_killed_llama_fails_its_stream_and_a_waiting_call_outlasts_the_restart() {
    let mut llama = Llama::start();
    let service = policy(
        "preset = 'model'
         timeout = { attempt = '5m', idle = '2m' }
         warmup.refused = true",
    );
    let mut stream = complete(&llama, &service, 400, true).await.unwrap();
    // A token is here while hundreds are still to be made, so nothing has buffered them.
    let token = stream.chunk().await.unwrap().unwrap();
    assert!(token.starts_with(b"data: "), "{token:?}");

    // The only slot is taken, so this one waits in the server's queue.
    let queued = tokio::spawn(complete(&llama, &service, 1, false).into_future());
    stream.chunk().await.unwrap().unwrap();
    llama.stop();
    assert!(stream.bytes().await.is_err());
    llama.launch();
    let reply: Value = queued.await.unwrap().unwrap().json().await.unwrap();
    assert_eq!(reply["tokens_predicted"], 1);
}

#[test]
#[ignore = "needs llama.cpp"]
fn the_model_example_runs_against_a_llama_that_is_still_loading() {
    let mut llama = Llama::stopped(&[]);
    // Built first, or the model would load meanwhile.
    drop(ballast_tests::example("model"));
    llama.launch();
    let printed = run_example("model", &[&llama.http_url()]);
    assert!(printed.contains("Paris"), "{printed}");
}

#[tokio::test]
#[ignore = "needs llama.cpp"]
async fn llamas_tokens_are_counted_from_its_replies_streamed_and_not() {
    let llama = Llama::start();
    let messages = json!([{ "role": "user", "content": "Count to ten." }]);
    let chat = json!({ "messages": messages, "max_tokens": 3, "ignore_eos": true });
    let native = json!({ "prompt": "One two three", "n_predict": 3, "ignore_eos": true });
    for (path, mut ask, input_at) in [
        ("/v1/chat/completions", chat, "/usage/prompt_tokens"),
        ("/completion", native, "/tokens_evaluated"),
    ] {
        let mut input = None;
        for (stream, include_usage) in [(false, false), (true, false), (true, true)] {
            let recorder = PrometheusBuilder::new().build_recorder();
            let _recording = metrics::set_default_local_recorder(&recorder);
            ask["stream"] = stream.into();
            ask["stream_options"] = json!({ "include_usage": include_usage });
            let request = client().post(llama.http_url() + path).json(&ask);
            // Recorders are told apart by their address, which this loop reuses.
            let service = policy(&format!("{STRICT}limit.max_tokens = '9000/s'"));
            let text = request
                .send_through(&service)
                .await
                .unwrap()
                .text()
                .await
                .unwrap();
            let stated = || {
                serde_json::from_str::<Value>(&text)
                    .unwrap()
                    .pointer(input_at)
                    .unwrap()
                    .as_u64()
            };
            let input = *input.get_or_insert_with(|| stated().unwrap());

            let metrics = recorder.handle().render();
            for (direction, tokens) in [("input", input), ("output", 3)] {
                let line = format!("direction=\"{direction}\",source=\"usage\"}} {tokens}\n");
                assert!(
                    metrics.contains(&line),
                    "{line} after {ask}:\n{text}\n{metrics}"
                );
            }
        }
    }
}
