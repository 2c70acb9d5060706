//! The HTTP client stack against a scripted upstream, on paused time.

use std::io::ErrorKind::{ConnectionRefused, ConnectionReset};
use std::sync::Mutex;
use std::time::{Duration, SystemTime};

use http::Request;
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::time::{Instant, sleep};
use tower::ServiceExt;
use tower_ballast::http::{Body, Operation};
use tower_ballast::{Effect, Repeat, Stop};

use crate::backend;
use crate::scripted::*;

#[tokio::test(start_paused = true)]
async fn a_keyless_post_that_may_have_been_applied_is_sent_once() {
    let (stalls, log) = client("", |_| backend::hang());
    let error = stalls.oneshot(post("charge")).await.unwrap_err();
    assert_eq!((log.count(), error.is_outcome_unknown()), (1, true));

    let (refuses_once, log) = client("", |n| {
        if n == 0 {
            backend::fault(ConnectionRefused)
        } else {
            reply(201, &[], "")
        }
    });
    let response = refuses_once.oneshot(post("charge")).await.unwrap();
    assert_eq!(
        (
            response.status().as_u16(),
            log.count(),
            report(&response).attempts()
        ),
        (201, 2, 2)
    );
}

#[tokio::test(start_paused = true)]
async fn a_post_is_retried_only_on_a_status_that_proves_it_was_not_applied() {
    let retry_after: &[_] = &[("retry-after", "1")];
    for (code, headers, attempts, effect) in [
        (408, &[][..], 1, Effect::Unknown),
        (429, &[], 5, Effect::NotApplied),
        (503, retry_after, 5, Effect::NotApplied),
        (401, &[], 1, Effect::NotApplied),
        (403, &[], 1, Effect::NotApplied),
        (503, &[], 1, Effect::Unknown),
        (500, retry_after, 1, Effect::Unknown),
        (502, &[("x-should-retry", "true")], 1, Effect::Unknown),
        (
            503,
            &[("retry-after", "1"), ("ballast-effect", "unknown")],
            1,
            Effect::Unknown,
        ),
        (429, &[("x-should-retry", "false")], 1, Effect::NotApplied),
    ] {
        let (client, _) = client("", move |_| reply(code, headers, "why"));
        let response = client.oneshot(post("charge")).await.unwrap();
        let report = report(&response);
        assert_eq!(
            (report.attempts(), report.effect()),
            (attempts, effect),
            "{code} {headers:?}"
        );
        assert_eq!(response.into_body().bytes(10).await.unwrap(), "why");
    }
}

#[tokio::test(start_paused = true)]
async fn the_method_says_what_is_safe_unless_the_request_is_marked() {
    let safe = ["GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE"].map(|method| (method, None, 5));
    let others = [
        ("PATCH", None, 1),
        ("POST", Some(Repeat::Safe), 5),
        ("GET", Some(Repeat::Never), 1),
    ];
    for (method, mark, attempts) in safe.into_iter().chain(others) {
        let mut request = Request::builder()
            .method(method)
            .body(Body::empty())
            .unwrap();
        mark.map(|mark| request.extensions_mut().insert(mark));
        let (client, log) = client("", |_| backend::fault(ConnectionReset));
        client.oneshot(request).await.unwrap_err();
        assert_eq!(log.count(), attempts, "{method} {mark:?}");
    }
}

/// Gives the wait before the retry, or why there was none.
async fn wait_after(toml: &str, headers: Vec<(&'static str, String)>) -> Result<Duration, Stop> {
    let (client, log) = client(toml, move |n| {
        let headers: Vec<_> = headers
            .iter()
            .map(|(name, value)| (*name, &**value))
            .collect();
        reply(if n == 0 { 429 } else { 200 }, &headers, "")
    });
    let start = Instant::now();
    let response = client.oneshot(get()).await.unwrap();
    if let Some(stop) = report(&response).stop() {
        assert_eq!((response.status().as_u16(), start.elapsed()), (429, ms(0)));
        return Err(stop);
    }
    Ok(log.all()[1].at)
}

#[tokio::test(start_paused = true)]
async fn a_retry_is_never_earlier_than_the_server_asked() {
    let servers_now = ("date", "Sun, 06 Nov 1994 08:49:37 GMT".to_owned());
    for (name, value, least) in [
        ("retry-after", "7", 7_000),
        ("retry-after", "1.5", 1_500),
        ("retry-after", "Sun, 06 Nov 1994 08:50:07 GMT", 30_000),
        ("retry-after", "Sunday, 06-Nov-94 08:50:07 GMT", 30_000),
        ("retry-after", "Sun Nov  6 08:50:07 1994", 30_000),
        ("retry-after", "Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("retry-after", "soon", 0),
        ("retry-after", "-3", 0),
        ("retry-after", "inf", 0),
        ("retry-after-ms", "2500.5", 2_500),
        ("x-amz-retry-after", "1200", 1_200),
    ] {
        let headers = vec![(name, value.to_owned()), servers_now.clone()];
        let wait = wait_after("limit.learn = false", headers).await.unwrap();
        assert!(
            (ms(least)..=ms(least + 502)).contains(&wait),
            "{value}: {wait:?}"
        );
    }

    let by_our_clock = httpdate::fmt_http_date(SystemTime::now() + secs(100_000));
    let toml = "retry.max_hint = '1h'\ntimeout.total = '48h'";
    assert_eq!(
        wait_after(toml, vec![("retry-after", by_our_clock)]).await,
        Err(Stop::HintTooLong)
    );
}

#[tokio::test(start_paused = true)]
async fn a_wait_that_is_too_long_returns_the_response_at_once() {
    let asks_for = |wait: &str| vec![("retry-after", wait.to_owned())];
    let short = "timeout = { attempt = '1s', total = '5s' }";
    assert_eq!(wait_after(short, asks_for("5")).await, Err(Stop::Deadline));
    assert_eq!(
        wait_after("", asks_for("121")).await,
        Err(Stop::HintTooLong)
    );
    assert_eq!(
        wait_after("", asks_for(&"9".repeat(400))).await,
        Err(Stop::HintTooLong)
    );
}

#[tokio::test(start_paused = true)]
async fn a_keyed_post_rides_out_a_timeout_and_a_key_in_use() {
    let in_use = r#"{"error":{"type":"idempotency_error","code":"idempotency_key_in_use"}}"#;
    for own_key in [None, Some("order-17")] {
        let (client, log) = client("retry.upstream_honors_key = true", move |n| match n {
            0 => backend::hang(),
            1 => reply(409, &[("content-type", "application/json")], in_use),
            _ => reply(200, &[], ""),
        });
        let request = own_key.into_iter().fold(post("charge"), |request, key| {
            with_header(request, "idempotency-key", key)
        });
        assert_eq!(client.oneshot(request).await.unwrap().status(), 200);

        let sent: Vec<_> = log
            .all()
            .into_iter()
            .map(|s| (s.headers["idempotency-key"].clone(), s.body))
            .collect();
        assert_eq!(sent, vec![(sent[0].0.clone(), "charge".into()); 3]);
        assert!(own_key.is_none_or(|key| sent[0].0 == key));
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_conflict_is_sent_once_and_each_call_has_its_own_key() {
    let (client, log) = client("retry.upstream_honors_key = true", |_| {
        reply(409, &[], "taken")
    });
    for _ in 0..2 {
        assert_eq!(
            client.clone().oneshot(post("")).await.unwrap().status(),
            409
        );
    }
    let [first, second] = log.all().try_into().unwrap();
    assert_ne!(
        first.headers["idempotency-key"],
        second.headers["idempotency-key"]
    );
}

#[tokio::test(start_paused = true)]
async fn an_operation_is_chosen_by_its_match_or_by_name() {
    let toml = "[operations.search]\nmatch = { method = 'POST', path = '/v1/**' }\nrepeat = 'safe'";
    for (path, name, attempts) in [
        ("/v1/a/b?q", None, 5),
        ("/v2", None, 1),
        ("/v2", Some("search"), 5),
    ] {
        let mut request = Request::post(path).body(Body::empty()).unwrap();
        name.map(|name| request.extensions_mut().insert(Operation::new(name)));
        let (client, log) = client(toml, |_| reply(500, &[], ""));
        client.oneshot(request).await.unwrap();
        assert_eq!(log.count(), attempts, "{path} {name:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_operation_named_after_a_method_takes_only_what_it_matches() {
    let toml = "[operations.POST]\nmatch = { path = '/search' }\nrepeat = 'safe'";
    for (path, attempts) in [("/search", 5), ("/charge", 1)] {
        let (client, log) = client(toml, |_| reply(500, &[], ""));
        let request = Request::post(path).body(Body::empty()).unwrap();
        client.oneshot(request).await.unwrap();
        assert_eq!(log.count(), attempts, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn only_an_upstream_that_got_nothing_is_called_unreachable() {
    for (fault, unreached) in [
        (std::io::ErrorKind::ConnectionRefused, true),
        (ConnectionReset, false),
    ] {
        let (client, _) = client("", move |_| backend::fault(fault));
        let error = client.oneshot(post("charge")).await.unwrap_err();
        let problem = error.to_response().into_body().bytes(1_000).await.unwrap();
        let problem = String::from_utf8_lossy(&problem);
        assert_eq!(problem.contains("not be reached"), unreached, "{problem}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_password_in_the_url_stays_out_of_errors() {
    let timed = "breaker = { on_open = 'refuse', failure_threshold = 1 }";
    let (client, _) = client(timed, |_| reply(500, &[], ""));
    let request = || {
        Request::get("http://user:hunter2@node:81/")
            .body(Body::empty())
            .unwrap()
    };
    client.clone().oneshot(request()).await.unwrap();
    let error = client.oneshot(request()).await.unwrap_err();
    let printed = format!("{error:#} {error:?}");
    assert!(
        printed.contains("node:81") && !printed.contains("hunter2"),
        "{printed}"
    );
}

#[tokio::test(start_paused = true)]
async fn with_three_replies_in_ten_failing_99_percent_of_gets_succeed() {
    for seed in 0..3 {
        let rng = Mutex::new(SmallRng::seed_from_u64(seed));
        let (client, log) = client("preset = 'http-api'", move |_| {
            reply(
                if rng.lock().unwrap().random_bool(0.3) {
                    503
                } else {
                    200
                },
                &[],
                "",
            )
        });
        let mut calls = tokio::task::JoinSet::new();
        for _ in 0..1_000 {
            calls.spawn(client.clone().oneshot(get()));
            sleep(ms(200)).await;
        }
        let results = calls.join_all().await;
        let succeeded = results
            .iter()
            .flatten()
            .filter(|response| response.status() == 200)
            .count();
        println!(
            "seed {seed}: {succeeded} of 1,000 succeeded, with {} requests",
            log.count()
        );
        assert!(succeeded >= 990 && log.count() > 1_300);
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_sent_even_when_the_policy_calls_the_request_safe() {
    let (client, log) = client("repeat = 'safe'\nretry.upstream_honors_key = true", |_| {
        reply(200, &[], "")
    });
    client.oneshot(post("prompt")).await.unwrap();
    assert!(log.all()[0].headers.contains_key("idempotency-key"));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_caller_never_saw_does_not_make_its_rerun_safe() {
    let toml = "retry.upstream_honors_key = true\nlimit.learn = false";
    let hangs = || client(toml, |_| backend::hang()).0;
    let generated = hangs().oneshot(post("charge")).await.unwrap_err();
    assert_eq!(
        (generated.attempts(), generated.is_outcome_unknown()),
        (5, true)
    );
    let own = hangs()
        .oneshot(with_header(post("charge"), "idempotency-key", "k"))
        .await;
    assert!(!own.unwrap_err().is_outcome_unknown());
}

#[tokio::test(start_paused = true)]
async fn callers_gathered_by_a_run_of_pauses_do_not_return_in_one_burst() {
    let start = Instant::now();
    let toml = "retry.pause_on_throttle = true\nlimit.learn = false";
    let (client, log) = client(toml, move |_| {
        let status = if start.elapsed() < secs(40) { 429 } else { 200 };
        reply(status, &[("retry-after", "2")], "")
    });
    let mut calls = tokio::task::JoinSet::new();
    for _ in 0..800 {
        calls.spawn(client.clone().oneshot(get()));
        sleep(ms(50)).await;
    }
    calls.join_all().await;
    let seconds: Vec<_> = log.all().iter().map(|seen| seen.at.as_secs()).collect();
    let peak = seconds
        .chunk_by(|a, b| a == b)
        .map(<[_]>::len)
        .max()
        .unwrap();
    assert!(peak < 200, "{peak} of 800 calls came in one second");
}

#[tokio::test(start_paused = true)]
async fn ready_needs_no_annotation_and_still_waits_for_the_client() {
    use futures_util::FutureExt;
    use tower::{Layer, Service};

    /// Knows nothing of the client inside.
    async fn generic<S: Clone + Send + 'static>(client: &mut tower_ballast::http::HttpClient<S>)
    where
        tower_ballast::http::HttpClient<S>: Service<http::Request<Body>>,
    {
        assert!(client.ready().await.is_ok());
    }

    let (backend, _) = upstream(|_| reply(200, &[], ""));
    let one_at_a_time = tower::limit::ConcurrencyLimit::new(backend, 1);
    let mut client = policy("").http_client().layer(one_at_a_time);
    let call = client.ready().await.unwrap().call(get());
    assert!(client.ready().now_or_never().is_none());
    assert_eq!(call.await.unwrap().status(), 200);
    generic(&mut client).await;
}

#[tokio::test(start_paused = true)]
async fn a_buffered_response_still_tells_the_proxy_its_deadline() {
    let toml = "http.buffer_limit = '1KiB'\ntimeout.attempt = '3s'";
    let (client, _) = client(toml, |_| reply(200, &[], drip(pieces(2, 4), ms(1))));
    let started = Instant::now();
    let response = client.oneshot(get()).await.unwrap();
    let deadline = response.body().deadline();
    assert_eq!(deadline, Some(started + secs(3)));
}
