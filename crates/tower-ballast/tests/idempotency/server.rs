use axum::response::{IntoResponse, Response};
use axum::{Extension, Router, body::Body, extract::Request, routing::any};
use http::{StatusCode, request::Builder};
use tokio::time::{sleep, timeout};
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::idempotency::Claim;
use tower_ballast::{Effect, Policies};

use crate::{Runs, SECOND, memory, policies, post, states, summary};

/// A server whose handler is given the number of its run.
fn server<F>(
    policies: &Policies,
    handler: impl Fn(usize) -> F + Clone + Send + Sync + 'static,
) -> (Router, Runs)
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    let runs = Runs::default();
    let counted = runs.clone();
    let handler = any(async move || handler(counted.add()).await.into_response());
    (
        Router::new()
            .fallback_service(handler)
            .layer(policies.service("pay").unwrap().http_server()),
        runs,
    )
}

async fn numbered(run: usize) -> String {
    format!("run {run}")
}

async fn slow(run: usize) -> String {
    sleep(5 * SECOND).await;
    numbered(run).await
}

async fn respond(app: &Router, request: Builder, body: impl Into<Body>) -> Response {
    app.clone()
        .oneshot(request.body(body.into()).unwrap())
        .await
        .unwrap()
}

async fn send(app: &Router, request: Builder) -> String {
    summary(respond(app, request, "").await).await
}

#[tokio::test(start_paused = true)]
async fn quoted_and_bare_keys_are_one_key() {
    let (app, _) = server(&policies(&memory(), ""), numbered);
    assert_eq!(send(&app, post(r#"a"b\c"#)).await, "200 run 1");
    for same in [r#""a\"b\\c""#, r#" "a\"b\\c";v=1"#] {
        assert_eq!(send(&app, post(same)).await, "200 replayed run 1");
    }
    assert_eq!(
        send(&app, post(&format!("\"{}\"", "k".repeat(255)))).await,
        "200 run 2"
    );
}

#[tokio::test(start_paused = true)]
async fn a_missing_or_malformed_key_runs_nothing() {
    let (app, runs) = server(&policies(&memory(), "required = true"), numbered);
    for bad in [
        "",
        "\"\"",
        "\"open",
        "\"a\"b",
        "\"a\\n\"",
        "a\tb",
        "é",
        &"k".repeat(256),
    ] {
        assert_eq!(send(&app, post(bad)).await, "400 KeyMalformed", "{bad:?}");
    }
    assert_eq!(
        send(&app, post("a").header("idempotency-key", "b")).await,
        "400 KeyMalformed"
    );
    assert_eq!(send(&app, Request::post("/pay")).await, "400 KeyMissing");
    assert_eq!(runs.count(), 0);

    assert_eq!(send(&app, Request::get("/pay")).await, "200 run 1");
    assert_eq!(send(&app, post("a").method("GET")).await, "200 run 2");
    assert_eq!(send(&app, post("a").method("GET")).await, "200 run 3");
}

#[tokio::test(start_paused = true)]
async fn a_key_is_bound_to_its_method_path_query_and_body() {
    let (app, runs) = server(&policies(&memory(), ""), numbered);
    assert_eq!(send(&app, post("k")).await, "200 run 1");
    for other in [
        post("k").method("PATCH"),
        post("k").uri("/refund"),
        post("k").uri("/pay?twice"),
    ] {
        assert_eq!(send(&app, other).await, "422 KeyReused");
    }
    assert_eq!(
        summary(respond(&app, post("k"), "more").await).await,
        "422 KeyReused"
    );
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_token_that_rotates_between_tries_does_not_charge_twice() {
    let (app, _) = server(&policies(&memory(), "scope = 'header:X-Tenant'"), numbered);
    let from = |tenant, token| {
        post("k")
            .header("x-tenant", tenant)
            .header("authorization", token)
            .header("traceparent", token)
    };
    assert_eq!(send(&app, from("a", "old")).await, "200 run 1");
    assert_eq!(send(&app, from("a", "new")).await, "422 KeyOfAnotherCaller");
    assert_eq!(send(&app, from("a", "old")).await, "200 replayed run 1");
    assert_eq!(send(&app, from("b", "new")).await, "200 run 2");
    for unclear in [
        post("k"),
        from("", "new"),
        from("a", "new").header("x-tenant", "b"),
    ] {
        assert_eq!(send(&app, unclear).await, "400 ScopeMissing");
    }
    let by_token =
        Policies::parse("pay", "idempotency.scope = 'header:Authorization'").unwrap_err();
    assert!(by_token.to_string().contains("credential"), "{by_token}");
}

#[tokio::test(start_paused = true)]
async fn a_closure_scopes_keys_and_the_handler_gets_its_body_and_claim() {
    let layer = policies(&memory(), "scope = 'code'")
        .service("pay")
        .unwrap()
        .http_server();
    let handler = async |body: String| format!("{body} {}", Claim::current().unwrap().key.scope());
    let app = Router::new()
        .route("/pay", any(handler))
        .layer(layer.scope(|_, extensions| extensions.get().cloned()));
    let pieces = Body::from_stream(futures_util::stream::iter(
        ["he", "llo"].map(std::io::Result::Ok),
    ));
    let request = || post("k").extension(String::from("ada"));
    assert_eq!(
        summary(respond(&app, request(), pieces).await).await,
        "200 hello ada"
    );
    assert_eq!(
        summary(respond(&app, request(), "hello").await).await,
        "200 replayed hello ada"
    );
    assert_eq!(send(&app, post("k")).await, "400 ScopeMissing");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_is_endless_or_cut_claims_nothing() {
    let store = memory();
    let (app, runs) = server(&policies(&store, "[http]\nreplay_limit = '1KiB'"), numbered);
    let endless = Body::from_stream(futures_util::stream::repeat_with(|| {
        std::io::Result::Ok("more")
    }));
    assert_eq!(
        summary(respond(&app, post("k"), endless).await).await,
        "413 KeyedRequestTooLong"
    );
    let cut = Body::from_stream(futures_util::stream::iter([
        Ok("half"),
        Err(std::io::Error::other("cut")),
    ]));
    assert_eq!(
        summary(respond(&app, post("k"), cut).await).await,
        "400 RequestUnreadable"
    );
    assert_eq!((runs.count(), &*states(&store).await), (0, ""));
}

#[tokio::test(start_paused = true)]
async fn a_callers_deadline_or_hang_up_ends_only_its_wait() {
    let (app, runs) = server(&policies(&memory(), "lease = '1s'"), slow);
    assert!(
        send(&app, post("a").header("x-request-timeout-ms", "100"))
            .await
            .starts_with("504")
    );
    timeout(3 * SECOND, send(&app, post("b")))
        .await
        .unwrap_err();

    let busy = respond(&app, post("a"), "").await;
    assert_eq!(busy.headers()["retry-after"], "1");
    assert_eq!(summary(busy).await, "409 idempotency_key_in_use");
    sleep(5 * SECOND).await;
    assert_eq!(send(&app, post("a")).await, "200 replayed run 1");
    assert_eq!(send(&app, post("b")).await, "200 replayed run 2");
    assert_eq!(runs.count(), 2);
}

#[tokio::test(start_paused = true)]
async fn only_the_handlers_mark_frees_a_key() {
    for status in [429, 500, 503].map(|status| StatusCode::from_u16(status).unwrap()) {
        let (app, _) = server(&policies(&memory(), ""), move |_| async move {
            (status, [("retry-after", "1")])
        });
        send(&app, post("k")).await;
        assert_eq!(
            send(&app, post("k")).await,
            format!("{} replayed ", status.as_u16())
        );
    }
    for (effect, repeat) in [
        (Effect::NotApplied, "200 run 2"),
        (Effect::Unknown, "409 OutcomeUnknown"),
    ] {
        let (app, _) = server(&policies(&memory(), ""), move |run| async move {
            (Extension(effect), numbered(run).await)
        });
        send(&app, post("k")).await;
        assert_eq!(send(&app, post("k")).await, repeat);
    }
}

#[tokio::test(start_paused = true)]
async fn a_handler_that_charges_and_relays_a_nested_503_does_not_charge_twice() {
    let refuse = service_fn(async |_: Request| {
        Response::builder()
            .status(503)
            .header("retry-after", "1")
            .body(Body::empty())
    });
    let nested = Policies::parse("mail", "retry.max_attempts = 2")
        .unwrap()
        .service("mail")
        .unwrap()
        .http_client()
        .layer(refuse);
    let relay = move |_| {
        let nested = nested.clone();
        async move { nested.oneshot(Request::new(Body::empty())).await }
    };
    let (app, runs) = server(&policies(&memory(), ""), relay);
    assert_eq!(send(&app, post("k")).await, "503 ");
    assert_eq!(send(&app, post("k")).await, "409 OutcomeUnknown");
    assert_eq!(runs.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_timeout_followed_by_an_open_breaker_does_not_charge_twice() {
    let store = memory();
    let policy = "ttl = '1m'\n[timeout]\nattempt = '1s'\n[breaker]\nfailure_threshold = 1\nrecovery_timeout = '10s'";
    let (app, runs) = server(&policies(&store, policy), slow);
    assert!(send(&app, post("k")).await.starts_with("504"));
    assert!(send(&app, post("never started")).await.starts_with("503"));
    for wait in [0, 3600] {
        sleep(wait * SECOND).await;
        let blocked = respond(&app, post("k"), "").await;
        assert_eq!(blocked.headers()["x-should-retry"], "false");
        assert_eq!(summary(blocked).await, "409 OutcomeUnknown");
    }
    assert_eq!((runs.count(), &*states(&store).await), (1, "unknown"));
}

#[tokio::test(start_paused = true)]
async fn refused_keys_never_open_the_breaker() {
    let (app, _) = server(
        &policies(
            &memory(),
            "[breaker]\non_open = 'refuse'\nfailure_threshold = 1",
        ),
        numbered,
    );
    send(&app, post("k")).await;
    assert_eq!(send(&app, post("k").uri("/other")).await, "422 KeyReused");
    assert_eq!(send(&app, post("")).await, "400 KeyMalformed");
    assert_eq!(send(&app, post("new")).await, "200 run 2");
}

#[tokio::test(start_paused = true)]
async fn a_replay_keeps_headers_and_trailers_but_no_cookie() {
    let (app, _) = server(&policies(&memory(), ""), async |_| {
        let trailers = http::HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
        let frames = [
            http_body::Frame::data(bytes::Bytes::from("a\nb")),
            http_body::Frame::trailers(trailers),
        ];
        let body = http_body_util::StreamBody::new(futures_util::stream::iter(
            frames.map(std::io::Result::Ok),
        ));
        let head = Response::builder()
            .header("link", "1")
            .header("link", &b"\xff"[..])
            .header("set-cookie", "secret");
        head.body(Body::new(body)).unwrap()
    });
    for is_first in [true, false] {
        let (head, body) = respond(&app, post("k"), "").await.into_parts();
        assert!(
            head.headers
                .get_all("link")
                .iter()
                .map(|value| value.as_bytes())
                .eq([b"1", b"\xff"])
        );
        assert_eq!(head.headers.contains_key("set-cookie"), is_first);
        let body = http_body_util::BodyExt::collect(body).await.unwrap();
        assert_eq!(body.trailers().unwrap()["grpc-status"], "0");
        assert_eq!(body.to_bytes(), "a\nb");
    }
}

#[tokio::test(start_paused = true)]
async fn shutdown_waits_for_work_whose_caller_has_gone() {
    let store = memory();
    let policies = policies(&store, "");
    let (app, _) = server(&policies, slow);
    timeout(SECOND, send(&app, post("k"))).await.unwrap_err();
    policies.shutdown().await;
    assert_eq!(states(&store).await, "done");
    assert_eq!(send(&app, post("late")).await, "503 ShuttingDown");
}

#[tokio::test(start_paused = true)]
async fn under_a_nested_router_a_key_is_bound_to_the_whole_path() {
    let layer = policies(&memory(), "")
        .service("pay")
        .unwrap()
        .http_server();
    let account = Router::new()
        .route("/pay", any(async || "paid"))
        .layer(layer);
    let app = Router::new().nest("/accounts/{id}", account);
    for (path, answer) in [
        ("/accounts/1/pay", "200 paid"),
        ("/accounts/2/pay", "422 KeyReused"),
        ("/accounts/1/pay", "200 replayed paid"),
    ] {
        assert_eq!(send(&app, post("k").uri(path)).await, answer);
    }
}

#[tokio::test(start_paused = true)]
async fn a_grpc_caller_gets_each_refusal_as_a_status() {
    let policies = policies(&memory(), "required = true\nmax_result = '200B'");
    let (app, runs) = server(&policies, async |run| match run {
        1 => slow(run).await.into_response(),
        2 => (Extension(Effect::Unknown), "perhaps").into_response(),
        _ => "long".repeat(100).into_response(),
    });
    // The status, the code and the pushback.
    let call = async |request: Builder| {
        let request = request.header("content-type", "application/grpc");
        let (head, _) = respond(&app, request, "").await.into_parts();
        assert_eq!(head.status, 200);
        let names = ["grpc-status", "ballast-code", "grpc-retry-pushback-ms"];
        let values = names
            .iter()
            .filter_map(|name| head.headers.get(*name)?.to_str().ok());
        values.collect::<Vec<_>>().join(" ")
    };
    timeout(SECOND, call(post("slow"))).await.unwrap_err();
    assert_eq!(call(post("slow")).await, "10 idempotency_key_in_use 1000");
    assert_eq!(call(post("slow").uri("/refund")).await, "3 KeyReused");
    assert_eq!(call(Request::post("/pay")).await, "3 KeyMissing");
    assert_eq!(call(post("")).await, "3 KeyMalformed");
    for (key, repeat) in [
        ("lost", "9 OutcomeUnknown -1"),
        ("long", "9 ResultTooLarge -1"),
    ] {
        assert_eq!(call(post(key)).await, "");
        assert_eq!(call(post(key)).await, repeat);
    }
    policies.shutdown().await;
    assert_eq!(call(post("late")).await, "14 ShuttingDown 1000");
    assert_eq!(runs.count(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_scope_from_code_serves_a_repeat_with_a_fresh_token() {
    let service = policies(&memory(), "scope = 'code'")
        .service("pay")
        .unwrap();
    let layer = service.http_server().scope(|_, _| Some("acme".into()));
    let app = Router::new().fallback(async || "paid").layer(layer);
    for (token, answer) in [("old", "200 paid"), ("new", "200 replayed paid")] {
        let request = post("k").header("authorization", token);
        assert_eq!(send(&app, request).await, answer);
    }
}

#[tokio::test(start_paused = true)]
async fn a_401_frees_the_key() {
    let statuses = [StatusCode::UNAUTHORIZED, StatusCode::OK];
    let (app, _) = server(&policies(&memory(), ""), move |run| async move {
        statuses[run - 1]
    });
    for (token, answer) in [("expired", "401 "), ("fresh", "200 ")] {
        let request = post("k").header("authorization", token);
        assert_eq!(send(&app, request).await, answer);
    }
}

#[tokio::test(start_paused = true)]
async fn a_nested_calls_error_leaves_the_key_unknown() {
    for is_passed_on in [true, false] {
        let (store, bank) = (
            memory(),
            Policies::parse("bank", "")
                .unwrap()
                .service("bank")
                .unwrap(),
        );
        let (app, _) = server(&policies(&store, ""), move |_| {
            let bank = bank.clone();
            async move {
                let reset = || async {
                    Err::<(), _>(std::io::Error::from(std::io::ErrorKind::ConnectionReset))
                };
                let error = bank.call().run(reset).await.unwrap_err();
                match is_passed_on {
                    true => error.into_response(),
                    false => StatusCode::BAD_GATEWAY.into_response(),
                }
            }
        });
        assert!(send(&app, post("k")).await.starts_with("502"));
        assert_eq!(states(&store).await, "unknown", "{is_passed_on}");
    }
}
