//! A second provider: it has a model of its own, and never loses a call that the first would serve.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use http::{Request, Response};
use tokio::time::{Instant, sleep};
use tower::util::BoxCloneService;
use tower::{Layer, ServiceExt};
use tower_ballast::Error;
use tower_ballast::http::Body;

use crate::backend::{Backend, Visit};
use crate::quotas::{chat, post};
use crate::script::{Reply, reply, request, service, stream};

const OTHER: &str = "
    [[fallback]]
    urls = 'http://other.test/openai?api-version=2'
    headers.authorization = 'its own'
    model = 'llama'";
const NO_MODEL: &str = r#"{"error":{"code":"model_not_found"}}"#;
const NO_CREDIT: &str = r#"{"error":{"code":"insufficient_quota"}}"#;

struct Providers {
    client: BoxCloneService<Request<Body>, Response<Body>, Error>,
    backend: Backend,
}

impl Providers {
    /// `first` is given the number of its request, from 0.
    fn new(policy: &str, first: fn(usize) -> Reply, other: (u16, &'static str)) -> Self {
        let at_first = AtomicUsize::new(0);
        let backend = Backend::new(move |visit| {
            if let Some(length) = visit.headers.get("content-length") {
                assert_eq!(length, &visit.body.len().to_string());
            }
            match &*visit.node {
                "other.test" => reply(other.0, &[], other.1),
                _ => first(at_first.fetch_add(1, SeqCst)),
            }
        });
        let layer = service(&format!("preset = 'model'\n{policy}{OTHER}")).http_client();
        let client = BoxCloneService::new(layer.layer(backend.service.clone()));
        Self { client, backend }
    }

    async fn status(&self, request: Request<Body>) -> u16 {
        let response = self.client.clone().oneshot(request).await;
        response
            .unwrap_or_else(|error| error.to_response())
            .status()
            .as_u16()
    }

    /// The URL and the body of each request to the fallback.
    fn at_other(&self) -> Vec<(String, String)> {
        let visits = self.backend.visits().into_iter();
        let describe = |visit: Visit| {
            let url = format!("http://{}{}", visit.node, visit.target);
            (url, String::from_utf8(visit.body.to_vec()).unwrap())
        };
        visits
            .filter(|visit| visit.node == "other.test")
            .map(describe)
            .collect()
    }
}

fn down(_: usize) -> Reply {
    reply(500, &[], "")
}

#[tokio::test(start_paused = true)]
async fn a_fallback_gets_its_own_model_and_query_and_no_other_change() {
    let (start, end) = (
        r#"{ "n":1.50, "tools":{"model":"x"}, "model" : "#,
        r#""gpt", "é":1e2}"#,
    );
    let mut streamed = post(
        "/v1/completions?api-version=1&a=b",
        stream(vec![(0, Some(start)), (0, Some(end))]),
    );
    streamed
        .headers_mut()
        .insert("content-length", (start.len() + end.len()).into());
    let providers = Providers::new("repeat = 'safe'", down, (200, ""));
    for request in [
        streamed,
        post("/own", r#"{"model":1}"#),
        post("/own", "model=gpt"),
        post("/own", "{}"),
    ] {
        assert_eq!(providers.status(request).await, 200);
    }
    let (targets, bodies): (Vec<_>, Vec<_>) = providers.at_other().into_iter().unzip();
    assert_eq!(
        targets[0],
        "http://other.test/openai/v1/completions?a=b&api-version=2"
    );
    let changed = format!(r#"{start}"llama", "é":1e2}}"#);
    assert_eq!(
        bodies,
        [&*changed, r#"{"model":"llama"}"#, "model=gpt", "{}"]
    );
}

#[tokio::test(start_paused = true)]
async fn whatever_a_fallback_answers_the_first_provider_keeps_all_of_its_attempts() {
    let serves_the_fifth = |n| reply(if n < 4 { 500 } else { 200 }, &[], "");
    for status in [400, 401, 402, 403, 404, 413, 422, 429, 500, 501, 503] {
        let providers = Providers::new("", serves_the_fifth, (status, ""));
        assert_eq!(providers.status(chat("gpt", 1)).await, 200, "{status}");
        assert!((1..5).contains(&providers.at_other().len()), "{status}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_that_goes_back_keeps_the_wait_that_the_first_provider_asked_for() {
    let throttled_once = |n| reply(if n == 0 { 429 } else { 200 }, &[("retry-after", "20")], "");
    let (providers, began) = (
        Providers::new("", throttled_once, (401, "")),
        Instant::now(),
    );
    assert_eq!(providers.status(chat("gpt", 1)).await, 200);
    assert!((20..22).contains(&began.elapsed().as_secs()));
}

#[tokio::test(start_paused = true)]
async fn a_fallback_at_fault_is_rested_and_the_caller_hears_the_first_provider() {
    let out_of_credit = |_| reply(429, &[], NO_CREDIT);
    // The last says whether calls for another model are still sent to it.
    for (other, takes_others) in [
        ((401, ""), false),
        ((429, NO_CREDIT), false),
        ((404, ""), true),
        ((400, NO_MODEL), true),
    ] {
        let providers = Providers::new("", out_of_credit, other);
        for model in ["gpt", "gpt", "another"] {
            assert_eq!(providers.status(chat(model, 1)).await, 429, "{other:?}");
        }
        let sent = providers.at_other().len();
        assert_eq!(sent, 1 + usize::from(takes_others), "{other:?}");
        sleep(Duration::from_secs(30)).await;
        providers.status(chat("gpt", 1)).await;
        assert_eq!(providers.at_other().len(), sent + 1, "{other:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_ordinary_404_rests_nothing_and_is_the_answer_while_the_first_provider_is_down() {
    let providers = Providers::new("", down, (404, ""));
    for _ in 0..20 {
        let began = Instant::now();
        assert_eq!(providers.status(request("GET /v1/files/7", &[])).await, 404);
        assert!(began.elapsed() < Duration::from_secs(30));
    }
    assert_eq!(providers.at_other().len(), 20);
}

#[tokio::test(start_paused = true)]
async fn work_that_a_fallback_may_have_done_does_not_go_back() {
    let throttled_once = |n| reply(if n == 0 { 429 } else { 200 }, &[], "");
    for (at_other, got) in [(500, 500), (401, 200)] {
        let providers = Providers::new("", throttled_once, (at_other, ""));
        assert_eq!(providers.status(post("/v1/batches", "{}")).await, got);
    }
}

#[tokio::test(start_paused = true)]
async fn a_spent_quota_or_a_402_moves_the_call_on() {
    let refusals: [fn(usize) -> Reply; 2] =
        [|_| reply(429, &[], NO_CREDIT), |_| reply(402, &[], "")];
    for first in refusals {
        let providers = Providers::new("", first, (200, ""));
        assert_eq!(providers.status(chat("gpt", 1)).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_two_seconds_for_its_own_groups_limit_and_no_longer() {
    for limit in ["limit.max_rate = 10", "limit.max_tokens = '10000/s'"] {
        for (calls, moved) in [(16, 0..1), (30, 5..12)] {
            let providers = Providers::new(limit, |_| reply(200, &[], ""), (200, ""));
            join_all((0..calls).map(|_| providers.status(chat("gpt", 1_000)))).await;
            let count = providers.at_other().len();
            assert!(moved.contains(&count), "{limit}: {count} of {calls}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_too_long_to_read_skips_a_fallback_with_its_own_model() {
    let providers = Providers::new("http.replay_limit = '100B'", down, (200, ""));
    assert_ne!(providers.status(chat(&"long".repeat(50), 1)).await, 200);
    assert!(providers.at_other().is_empty());
    assert_eq!(providers.status(chat("gpt", 1)).await, 200);
}

#[tokio::test(start_paused = true)]
async fn the_first_accounts_organization_and_project_stay_with_the_first_provider() {
    let names = ["openai-organization", "openai-project"];
    let providers = Providers::new("", down, (200, ""));
    let call = request("GET /v1/models", &names.map(|name| (name, "ours")));
    assert_eq!(providers.status(call).await, 200);
    for visit in providers.backend.visits() {
        let sent = names.map(|name| visit.headers.contains_key(name));
        assert_eq!(sent, [visit.node != "other.test"; 2]);
    }
}
