//! Feeds seeded mutations of good input to the parsers, through the stacks that use them.

use std::io::{self, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use http::{HeaderValue, Request, Response};
use http_body_util::BodyExt;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};
use tower_ballast::http::Body;
use tower_ballast::policy::{PolicySet, Severity};
use tower_ballast::{Context, Policies, Repeat, ServicePolicy};

use crate::scenario::pick;

const LIMIT: Duration = Duration::from_secs(10);

#[rustfmt::skip]
const PIECES: [&str; 28] = [
    "0", "9", "-", "+", ".", "e308", "nan", "inf", " ", "\r\n", "\"", "'", "\\", "\\u", "[", "]", "{", "}", "<", "</",
    "=", ",", "*", "é", "\u{feff}", "4294967296", "18446744073709551615", "99999999999999999999999999999999999999999",
];

/// `count` inputs, each a sample with one to three edits.
fn mutations<S: AsRef<[u8]>>(samples: &[S], count: usize) -> impl Iterator<Item = Vec<u8>> {
    let mut rng = SmallRng::seed_from_u64(7);
    (0..count).map(move |index| {
        let mut bytes = samples[index % samples.len()].as_ref().to_vec();
        for _ in 0..pick(&mut rng, &[1, 1, 2, 3]) {
            let start = rng.random_range(0..=bytes.len());
            let end = bytes
                .len()
                .min(start + pick(&mut rng, &[0, 0, 1, 4, 1_000]));
            let new = match rng.random_range(0..6) {
                0 => Vec::new(),
                1 => vec![rng.random()],
                2 => bytes[start..end].repeat(pick(&mut rng, &[2, 200])),
                _ => pick(&mut rng, &PIECES).into(),
            };
            bytes.splice(start..end, new);
        }
        bytes
    })
}

fn header_values(samples: &[&str], count: usize) -> impl Iterator<Item = HeaderValue> {
    mutations(samples, count).filter_map(|bytes| HeaderValue::from_bytes(&bytes).ok())
}

fn whole_number(text: &[u8]) -> Option<u64> {
    let digits = text.iter().all(u8::is_ascii_digit).then_some(text)?;
    str::from_utf8(digits).ok()?.parse().ok()
}

fn policy() -> ServicePolicy {
    let toml = "adaptive = false
        breaker.enabled = false
        timeout = { attempt = '10s', total = '10s' }
        retry = { max_attempts = 2, budget = { ratio = 1 } }";
    Policies::parse("test", toml)
        .unwrap()
        .with_seed(7)
        .service("test")
        .unwrap()
}

/// POSTs to a backend that always gives `reply`, and gives the response and the attempts made.
async fn post(
    policy: &ServicePolicy,
    url: &str,
    reply: impl Fn() -> Response<Body> + Clone + Send + 'static,
) -> (Response<Body>, u32) {
    let attempts = Arc::new(AtomicU32::new(0));
    let counted = attempts.clone();
    let backend = service_fn(move |_: Request<Body>| {
        counted.fetch_add(1, Ordering::Relaxed);
        std::future::ready(io::Result::Ok(reply()))
    });
    let request = Request::post(url).body(Body::empty()).unwrap();
    let response = policy.http_client().layer(backend).oneshot(request).await;
    (response.unwrap(), attempts.load(Ordering::Relaxed))
}

#[tokio::test(start_paused = true)]
async fn any_deadline_header_is_obeyed_or_ignored() {
    let server = policy()
        .http_server()
        .layer(service_fn(|_: Request<Body>| async {
            let mut response = Response::new(Body::empty());
            response
                .extensions_mut()
                .insert(Context::current().deadline().unwrap() - Instant::now());
            io::Result::Ok(response)
        }));
    for value in header_values(&["250", "9999999999", "5S", "99999999H", "100m"], 600) {
        for name in ["x-request-timeout-ms", "grpc-timeout"] {
            let request = Request::get("/")
                .header(name, &value)
                .body(Body::empty())
                .unwrap();
            let response = server.clone().oneshot(request).await.unwrap();
            let left: Duration = response.extensions().get().copied().unwrap_or_default();
            assert_eq!(
                left.is_zero(),
                response.status() == 504,
                "{name}: {value:?}"
            );

            let bytes = value.as_bytes();
            match (name, bytes.split_last()) {
                ("grpc-timeout", Some((unit, count)))
                    if b"HMSmun".contains(unit) && whole_number(count).is_some() =>
                {
                    assert!(left <= LIMIT, "{value:?}");
                }
                ("grpc-timeout", _) => assert_eq!(left, LIMIT, "{value:?}"),
                _ => {
                    let asked = whole_number(bytes).map_or(LIMIT, Duration::from_millis);
                    assert_eq!(left, asked.min(LIMIT), "{value:?}");
                }
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_retry_after_is_kept_or_ends_the_call_in_time() {
    let policy = policy();
    for value in header_values(&["2", "0.5", "120", "Sun, 06 Nov 1994 08:49:39 GMT"], 600) {
        let (start, sent) = (Instant::now(), value.clone());
        let (response, attempts) = post(&policy, "http://node/", move || {
            let head = Response::builder().status(429).header("retry-after", &sent);
            head.header("date", "Sun, 06 Nov 1994 08:49:37 GMT")
                .body(Body::empty())
                .unwrap()
        })
        .await;
        assert!(
            response.status() == 429 && start.elapsed() < LIMIT,
            "{value:?}"
        );
        if let Some(asked) = whole_number(value.as_bytes()).map(Duration::from_secs) {
            assert_eq!(attempts == 2, asked < LIMIT, "{value:?}");
            assert!(attempts == 1 || start.elapsed() >= asked, "{value:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_error_body_is_handed_on_whole_and_cannot_make_a_500_safe() {
    let plain = [
        r#"{"error":{"message":"Loading model","type":"unavailable_error","code":503}}"#,
        r#"{"error":{"code":403,"errors":[{"reason":"rateLimitExceeded"}]}}"#,
        r#"{"__type":"com.amazon#ThrottlingException"}"#,
        r#"{"errors":[{"code":"Neo.TransientError.Transaction.DeadlockDetected"}]}"#,
        "<?xml version=\"1.0\"?>\n<Error><Code>SlowDown</Code><Message>No</Message></Error>",
    ];
    let zipped = plain.map(|text| {
        let mut zipped = Vec::new();
        let mut encoder = flate2::read::GzEncoder::new(text.as_bytes(), Default::default());
        encoder.read_to_end(&mut zipped).unwrap();
        zipped
    });
    let bodies = mutations(&plain, 300).map(|body| ("identity", body));
    let bodies = bodies.chain(mutations(&zipped, 60).map(|body| ("gzip", body)));
    let policy = policy();
    for (coding, body) in bodies.map(|(coding, body)| (coding, bytes::Bytes::from(body))) {
        for (status, url) in [
            (500, "http://node/"),
            (503, "http://node/"),
            (200, "http://node/bucket/key?uploadId=1"),
            (200, "http://node/db/neo4j/tx/commit"),
        ] {
            let sent = body.clone();
            let (response, attempts) = post(&policy, url, move || {
                let head = Response::builder()
                    .status(status)
                    .header("content-encoding", coding);
                head.header("content-type", "application/json")
                    .body(Body::from(sent.clone()))
                    .unwrap()
            })
            .await;
            assert!(status != 500 || attempts == 1, "{body:?}");
            assert_eq!(
                response.into_body().collect().await.unwrap().to_bytes(),
                body
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn any_policy_is_refused_with_a_reason_or_makes_a_stack_that_works() {
    let samples = [
        "preset = 'http-api'\n[retry]\nmax_attempts = 3\nalso_retry = ['HTTP_4*']",
        "[retry]\nbase_delay = '1.5s'\nbudget = { ratio = 0.2, per_second = 1, burst = 100 }",
        "[timeout]\nattempt = '10s'\ntotal = '1h30m'\nheaders = ['x-time']",
        "[breaker]\nkey = ['node']\nfailure_rate = 0.5\nwindow = 100",
        "http.replay_limit = '16MiB'\nwarmup.max = '5m'",
        "[operations.upload]\nmatch = { method = 'PUT', path = '/a/**' }\ntimeout.attempt = '60s'",
    ];
    let (mut accepted, mut refused) = (0, 0);
    for bytes in mutations(&samples, 1_500) {
        let text = String::from_utf8_lossy(&bytes);
        match PolicySet::parse("test", &text) {
            Err(error) => {
                refused += 1;
                let problems = error.problems();
                assert!(
                    problems
                        .iter()
                        .any(|problem| problem.severity() == Severity::Error),
                    "{text}"
                );
                let is_in_text = |line| line <= text.lines().count() + 1;
                assert!(
                    problems.iter().all(|problem| !problem.message().is_empty()
                        && problem.line().is_none_or(is_in_text)),
                    "{text}"
                );
            }
            Ok(set) => {
                accepted += 1;
                let service = Policies::from(set).service("test").unwrap();
                let call = service.call().repeat(Repeat::Safe);
                let down = || {
                    std::future::ready(Err::<(), _>(io::Error::from(
                        io::ErrorKind::ConnectionRefused,
                    )))
                };
                assert!(call.run(down).await.unwrap_err().attempts() >= 1, "{text}");
            }
        }
    }
    assert!(accepted > 50 && refused > 50, "{accepted} and {refused}");
}
