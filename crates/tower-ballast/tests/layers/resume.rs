//! Resuming a download that is cut.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt};
use tower_ballast::http::{Body, ReplayBody, SavedBody};
use tower_ballast::{Context, Error, EventKind, Policies, Repeat};

use crate::backend;
use crate::scripted::*;

const OBJECT: &[u8] = b"0123456789";
const TAG: (&str, &str) = ("etag", "\"v1\"");
const ON: &str = "http.resume = true\nbreaker.enabled = false\n";

/// Sends `bytes` of the object a second apart, and then breaks off unless `end` is reached.
fn body(bytes: Range<usize>, end: usize) -> Body {
    let cut = (bytes.end < end).then(|| Err(ErrorKind::ConnectionReset.into()));
    let each = bytes.map(|at| Ok(Bytes::from_static(&OBJECT[at..=at])));
    drip(each.chain(cut).collect(), secs(1))
}

fn whole(sent: usize) -> Reply {
    reply(200, &[TAG, ("content-length", "10")], body(0..sent, 10))
}

fn part_with(bytes: Range<usize>, body: Body) -> Reply {
    let range = format!("bytes {}-{}/10", bytes.start, bytes.end - 1);
    let length = bytes.len().to_string();
    let headers = [TAG, ("content-range", &range), ("content-length", &length)];
    reply(206, &headers, body)
}

fn part(bytes: Range<usize>, cut_at: usize) -> Reply {
    part_with(bytes.clone(), body(bytes.start..cut_at, bytes.end))
}

/// Sends `bytes` at once, and then nothing.
fn stalling(bytes: Range<usize>) -> Body {
    use futures_util::{StreamExt, stream};
    let data = http_body::Frame::data(Bytes::from_static(&OBJECT[bytes]));
    let frames = stream::iter([io::Result::Ok(data)]).chain(stream::pending());
    Body::new(http_body_util::StreamBody::new(frames))
}

fn changed(mut reply: Reply, name: &'static str, value: Option<&str>) -> Reply {
    match value {
        Some(value) => reply.headers_mut().insert(name, value.parse().unwrap()),
        None => reply.headers_mut().remove(name),
    };
    reply
}

struct Outcome {
    read: Vec<u8>,
    error: Option<Error>,
    seen: Vec<Visit>,
    took: Duration,
}

impl Outcome {
    fn sent(&self, name: &str) -> Vec<&str> {
        let values = self.seen.iter().map(|seen| seen.headers.get(name));
        values
            .map(|value| value.map_or("", |value| value.to_str().unwrap()))
            .collect()
    }

    /// The reader had `read`, and then the reset that cut its body.
    #[track_caller]
    fn assert_cut(&self, read: &str, requests: usize) {
        let cause = self.error.as_ref().and_then(Error::downcast_ref);
        assert_eq!(
            (&*self.read, cause.map(io::Error::kind), self.seen.len()),
            (read.as_bytes(), Some(ErrorKind::ConnectionReset), requests)
        );
    }

    #[track_caller]
    fn assert_read(&self, read: &[u8]) {
        assert!(self.error.is_none(), "{:?}", self.error);
        assert_eq!(self.read, read);
    }
}

async fn read_all(response: Response<Body>) -> (Vec<u8>, Option<Error>) {
    let (mut body, mut read) = (response.into_body(), Vec::new());
    while let Some(frame) = body.frame().await {
        match frame {
            Ok(frame) => read.extend(frame.into_data().unwrap()),
            Err(error) => {
                assert!(!body.is_end_stream());
                return (read, Some(error));
            }
        }
    }
    (read, None)
}

async fn download(
    toml: &str,
    request: Request<Body>,
    script: impl Fn(usize) -> Reply + Send + Sync + 'static,
) -> Outcome {
    let ((client, log), started) = (client(toml, script), Instant::now());
    let (read, error) = read_all(client.oneshot(request).await.unwrap()).await;
    Outcome {
        read,
        error,
        seen: log.all(),
        took: started.elapsed(),
    }
}

fn cut_once(n: usize) -> Reply {
    if n == 0 { whole(4) } else { part(4..10, 10) }
}

#[tokio::test(start_paused = true)]
async fn a_download_that_is_cut_twice_arrives_whole_and_no_byte_comes_twice() {
    let request = with_header(get(), "authorization", "Bearer range");
    let outcome = download(ON, request, |n| match n {
        0 => whole(4),
        1 => part(4..10, 7),
        2 => reply(503, &[], ""),
        _ => part(7..10, 10),
    });
    let outcome = outcome.await;
    outcome.assert_read(OBJECT);
    let ranges = ["", "bytes=4-9", "bytes=7-9", "bytes=7-9"];
    assert_eq!(outcome.sent("range"), ranges);
    assert_eq!(outcome.sent("if-range"), ["", TAG.1, TAG.1, TAG.1]);
    assert_eq!(outcome.sent("authorization"), ["Bearer range"; 4]);
}

#[tokio::test(start_paused = true)]
async fn the_policy_and_the_request_can_each_forbid_it() {
    for toml in [
        "http.resume = false",
        "adaptive = false",
        "http = { resume = true, enabled = false }",
        "http.resume = true\nretry.enabled = false",
        "http.resume = true\nrepeat = 'never'",
        "http.resume = true\nretry.never_retry = ['ConnectionResetError']",
        "http.resume = true\n[operations.live]\nmatch.path = '/'\nhttp.resume = false",
    ] {
        download(toml, get(), cut_once).await.assert_cut("0123", 1);
    }
    let mut marked = get();
    marked.extensions_mut().insert(Repeat::Never);
    let keyed = with_header(get(), "idempotency-key", "k");
    let streamed = get().map(|_| drip(pieces(2, 5), ms(1)));
    for request in [marked, keyed, post(""), get().map(|_| "query".into())] {
        download(ON, request, cut_once).await.assert_cut("0123", 1);
    }
    let outcome = download(ON, streamed, cut_once).await;
    outcome.assert_cut("0123", 1);
    assert_eq!(outcome.seen[0].body, joined(pieces(2, 5)));
}

#[tokio::test(start_paused = true)]
async fn a_head_that_does_not_prove_its_content_is_not_resumed() {
    for (name, value) in [
        ("etag", None),
        ("etag", Some("W/\"v1\"")),
        ("etag", Some("w/\"v1\"")),
        ("etag", Some("v1")),
        ("etag", Some("\"\"")),
        ("etag", Some("\"v1\", \"v2\"")),
        ("accept-ranges", Some("None")),
        // What a client that decompresses leaves of a head.
        ("content-length", None),
        ("content-encoding", Some("gzip")),
    ] {
        let outcome = download(ON, get(), move |n| changed(cut_once(n), name, value));
        outcome.await.assert_cut("0123", 1);
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_next_bytes_of_the_same_version_are_accepted() {
    for (name, value) in [
        ("etag", Some("\"v2\"")),
        ("etag", Some("W/\"v1\"")),
        ("etag", None),
        ("content-range", None),
        ("content-range", Some("bytes 5-10/*")),
        ("content-range", Some("bytes 4-8/10")),
        ("content-range", Some("bytes 4-9/11")),
        ("content-range", Some("bytes 9-4/10")),
        ("content-range", Some("bytes 4-18446744073709551615/*")),
        ("content-range", Some("rows 4-9/10")),
        ("content-length", Some("5")),
    ] {
        let script = move |n| match n {
            0 => whole(4),
            _ => changed(part(4..10, 10), name, value),
        };
        download(ON, get(), script).await.assert_cut("0123", 2);
    }
    let others: [fn() -> Reply; 7] = [
        || changed(whole(10), "etag", Some("\"v2\"")),
        || changed(whole(10), "content-length", Some("11")),
        || part(5..10, 10),
        || part(0..4, 4),
        || reply(416, &[TAG], ""),
        || backend::fault(ErrorKind::PermissionDenied),
        || {
            changed(
                part_with(4..10, "456789".into()),
                "content-encoding",
                Some("br"),
            )
        },
    ];
    for other in others {
        let script = move |n| if n == 0 { whole(4) } else { other() };
        download(ON, get(), script).await.assert_cut("0123", 2);
    }
}

#[tokio::test(start_paused = true)]
async fn every_valid_answer_is_joined() {
    let answers: [fn() -> Reply; 6] = [
        || whole(10),
        || changed(whole(10), "content-length", None),
        || part(2..10, 10),
        || part(3..8, 8),
        || changed(part(4..10, 10), "content-length", None),
        || changed(part(4..10, 10), "content-range", Some("bytes 4-9/*")),
    ];
    for answer in answers {
        let script = move |n: usize| [|| whole(4), answer, || part(8..10, 10)][n]();
        download(ON, get(), script).await.assert_read(OBJECT);
    }
    // The rest of the object is not waited for.
    let script = |n| if n == 0 { part(2..6, 4) } else { whole(10) };
    let outcome = download(ON, with_header(get(), "range", "bytes=2-5"), script).await;
    outcome.assert_read(b"2345");
    assert!(outcome.took < secs(10));
}

#[tokio::test(start_paused = true)]
async fn only_a_206_of_the_same_length_may_leave_out_the_coding() {
    let answers: [(fn() -> Reply, bool); 3] = [
        (|| part(4..10, 10), true),
        (
            || changed(part(4..10, 10), "content-range", Some("bytes 4-9/*")),
            false,
        ),
        (|| whole(10), false),
    ];
    for (answer, is_joined) in answers {
        let script = move |n| match n {
            0 => {
                let headers = [TAG, ("content-length", "10"), ("content-encoding", "gzip")];
                reply(200, &headers, Body::new(OfLength(body(0..4, 10), 10)))
            }
            _ => answer(),
        };
        let outcome = download(ON, get(), script).await;
        assert_eq!((outcome.read == OBJECT, outcome.seen.len()), (is_joined, 2));
    }
}

/// A body that knows its length, as one does that no client has decoded.
struct OfLength(Body, u64);

impl http_body::Body for OfLength {
    type Data = Bytes;
    type Error = Error;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<http_body::Frame<Bytes>, Error>>> {
        std::pin::Pin::new(&mut self.0).poll_frame(cx)
    }

    fn size_hint(&self) -> http_body::SizeHint {
        http_body::SizeHint::with_exact(self.1)
    }
}

#[tokio::test(start_paused = true)]
async fn a_piece_of_the_wrong_length_never_passes_for_the_rest() {
    let short = download(ON, get(), |n| match n {
        0 => whole(4),
        1 => part_with(4..10, body(4..6, 6)),
        _ => part(6..10, 10),
    });
    short.await.assert_read(OBJECT);

    let long = download(ON, get(), |n| match n {
        0 => whole(4),
        _ => part_with(4..10, drip(pieces(1, 7), ms(1))),
    });
    let long = long.await;
    assert!(long.error.is_some() && long.read == b"0123");
}

#[tokio::test(start_paused = true)]
async fn it_stays_within_the_callers_own_range() {
    let script = |n: usize| part([2..8, 5..8][n].clone(), [5, 8][n]);
    let outcome = download(ON, with_header(get(), "range", "bytes=2-7"), script).await;
    outcome.assert_read(b"234567");
    assert_eq!(outcome.sent("range"), ["bytes=2-7", "bytes=5-7"]);

    let script = |n: usize| part([7..10, 8..10][n].clone(), [8, 10][n]);
    let outcome = download(ON, with_header(get(), "range", "bytes=-3"), script).await;
    outcome.assert_read(b"789");
    assert_eq!(outcome.sent("range"), ["bytes=-3", "bytes=8-9"]);
}

#[tokio::test(start_paused = true)]
async fn a_range_that_cannot_be_changed_is_fetched_again_and_its_start_skipped() {
    let ranged = |uri| {
        let request = Request::get(uri).header("range", "bytes=2-7");
        request.body(Body::empty()).unwrap()
    };
    let signature = "AWS4-HMAC-SHA256 Credential=c, SignedHeaders=host;range, Signature=0";
    for request in [
        with_header(ranged("http://node/"), "authorization", signature),
        with_header(ranged("http://node/"), "signature-input", "s=(\"range\")"),
        ranged("http://node/?X-Amz-SignedHeaders=host%3Brange&a=b"),
        get(),
    ] {
        let range = request.headers().get("range").map_or("", |_| "bytes=2-7");
        let outcome = download(ON, request, |n| match n {
            0 => part(2..8, 5),
            1 => part(2..8, 4),
            _ => part_with(2..8, "234567".into()),
        });
        let outcome = outcome.await;
        outcome.assert_read(b"234567");
        assert_eq!(outcome.sent("range"), [range; 3]);
        assert_eq!(outcome.sent("if-range"), [""; 3]);
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_resume_without_progress_spends_an_attempt_and_the_budget() {
    let strict = format!("{ON}retry.max_attempts = 2\nretry.budget = {{ burst = 0 }}");
    let byte_by_byte = |n| if n == 0 { whole(1) } else { part(n..10, n + 1) };
    let outcome = download(&strict, get(), byte_by_byte).await;
    outcome.assert_read(OBJECT);
    assert_eq!(outcome.seen.len(), 10);

    let never = |n| if n == 0 { whole(0) } else { part(0..10, 0) };
    download(ON, get(), never).await.assert_cut("", 5);
    let poor = format!("{ON}retry.budget = {{ burst = 2, per_second = 0, ratio = 0 }}");
    download(&poor, get(), never).await.assert_cut("", 3);
    let after_retries = move |n| match n {
        0 | 1 => reply(503, &[], ""),
        n => never(n - 2),
    };
    download(ON, get(), after_retries).await.assert_cut("", 5);
}

fn stalls_after_each_byte(n: usize) -> Reply {
    match n {
        0 => reply(200, &[TAG, ("content-length", "10")], stalling(0..1)),
        9 => part(9..10, 10),
        n => part_with(n..10, stalling(n..n + 1)),
    }
}

#[tokio::test(start_paused = true)]
async fn a_stalled_body_is_resumed_until_the_total_limit_or_the_callers_deadline() {
    let limits = |total| format!("{ON}timeout = {{ attempt = '3s', total = '{total}' }}");
    let outcome = download(&limits("1m"), get(), stalls_after_each_byte).await;
    outcome.assert_read(OBJECT);

    let (ample, asking) = (
        limits("1m"),
        with_header(get(), "x-request-timeout-ms", "10000"),
    );
    let by_policy = download(&limits("10s"), get(), stalls_after_each_byte).await;
    let by_header = download(&ample, asking, stalls_after_each_byte).await;
    let context = Context::current().with_timeout(secs(10));
    let by_context = context.scope(download(&ample, get(), stalls_after_each_byte));
    for outcome in [by_policy, by_header, by_context.await] {
        assert_eq!((&*outcome.read, outcome.took), (&b"0123"[..], secs(10)));
        assert_eq!(outcome.sent("x-request-timeout-ms")[3], "1000");
        let kind = outcome.error.unwrap().kind();
        assert_eq!(kind, tower_ballast::ErrorKind::Timeout);
    }
}

#[tokio::test(start_paused = true)]
async fn under_an_idle_limit_the_total_runs_from_the_last_progress() {
    let toml = format!("{ON}timeout = {{ attempt = '3s', total = '5s', idle = '2s' }}");
    let outcome = download(&toml, get(), stalls_after_each_byte).await;
    outcome.assert_read(OBJECT);
    assert_eq!(outcome.took, secs(9 * 2 + 1));

    let hangs = |n| if n == 0 { whole(8) } else { backend::hang() };
    let outcome = download(&toml, get(), hangs).await;
    outcome.assert_cut("01234567", 3);
    assert_eq!(outcome.took, secs(9 + 5));
}

#[tokio::test(start_paused = true)]
async fn a_resume_passes_the_breaker_and_a_dropped_body_sends_none() {
    let toml = "breaker = { on_open = 'refuse', failure_threshold = 1 }";
    download(toml, get(), cut_once).await.assert_cut("0123", 1);

    let (client, log) = client(ON, cut_once);
    drop(client.oneshot(get()).await.unwrap());
    sleep(secs(60)).await;
    assert_eq!(log.count(), 1);
}

#[tokio::test(start_paused = true)]
async fn replicas_share_a_download_and_a_fallback_only_finishes_its_own() {
    let replicas = "endpoints.urls = ['http://a', 'http://b']";
    let fallback = "[[fallback]]\nurls = ['http://other']";
    let down = || backend::fault(ErrorKind::ConnectionRefused);
    let moves_away = move |n| match n {
        0 => whole(4),
        1 => down(),
        _ => part(4..10, 10),
    };
    let outcome = download(&format!("{ON}{replicas}"), get(), moves_away).await;
    outcome.assert_read(OBJECT);
    let outcome = download(&format!("{ON}{fallback}"), get(), moves_away).await;
    outcome.assert_cut("0123", 3);

    let stays_away = move |n| if n % 2 == 0 { down() } else { cut_once(n / 2) };
    let outcome = download(&format!("{ON}{fallback}"), get(), stays_away).await;
    outcome.assert_read(OBJECT);
}

#[tokio::test(start_paused = true)]
async fn a_resume_is_announced_and_counted_in_the_context_of_its_call() {
    let recorder = metrics_exporter_prometheus::PrometheusBuilder::new().build_recorder();
    let _local = metrics::set_default_local_recorder(&recorder);
    let policies = Policies::parse("test", ON).unwrap();
    let mut events = policies.subscribe();
    let (backend, runs) = (upstream(cut_once).0, Log::new());
    let noted = runs.clone();
    let backend = backend.map_request(move |request: Request<Body>| {
        noted.push(Context::current().run_id().map(str::to_owned));
        request
    });
    let client = policies.service("test").unwrap().http_client();
    let call = client.layer(backend).oneshot(get());
    let response = Context::current().with_run_id("nightly").scope(call).await;
    let response = response.unwrap();
    assert_eq!(response.body().size_hint().exact(), Some(10));
    assert_eq!(read_all(response).await.0, OBJECT);

    assert_eq!(runs.all(), vec![Some("nightly".to_owned()); 2]);
    let event = events.try_recv().unwrap();
    assert_eq!(event.run_id(), Some("nightly"));
    assert!(matches!(
        event.kind(),
        EventKind::Resuming { delivered: 4, failure, .. } if failure.code() == "ConnectionResetError"
    ));
    let metrics = recorder.handle().render();
    assert!(metrics.contains("ballast_resumes_total{service=\"test\"} 1\n"));
}

#[tokio::test(start_paused = true)]
async fn with_one_attempt_a_download_is_saved_and_an_upload_is_not() {
    struct Unsaved;
    impl ReplayBody for Unsaved {
        fn save(&mut self, _: usize) -> SavedBody {
            panic!("this request can never be sent again")
        }
        fn restore(_: &SavedBody) -> Option<Self> {
            None
        }
    }
    let toml = format!("{ON}retry.max_attempts = 1");
    download(&toml, get(), cut_once).await.assert_read(OBJECT);

    let accepts =
        tower::service_fn(|_| std::future::ready(io::Result::Ok(Response::new(String::new()))));
    let client = policy(&toml).http_client().layer(accepts);
    let upload = Request::put("http://store/big").body(Unsaved).unwrap();
    assert_eq!(client.oneshot(upload).await.unwrap().status(), 200);
}

#[tokio::test(start_paused = true)]
async fn a_download_that_trickles_backs_off() {
    const SIZE: usize = 10_000_000;
    let requests = std::sync::Arc::new(std::sync::atomic::AtomicUsize::new(0));
    let counter = requests.clone();
    let backend = tower::service_fn(move |_: Request<Body>| {
        let first = 100 * counter.fetch_add(1, std::sync::atomic::Ordering::SeqCst);
        let mut head = Response::builder()
            .header(TAG.0, TAG.1)
            .header("content-length", SIZE - first);
        if first > 0 {
            head = head.status(206).header(
                "content-range",
                format!("bytes {first}-{}/{SIZE}", SIZE - 1),
            );
        }
        let piece = vec![
            Ok(Bytes::from(vec![0; 100])),
            Err(ErrorKind::ConnectionReset.into()),
        ];
        std::future::ready(io::Result::Ok(head.body(drip(piece, ms(1))).unwrap()))
    });
    let policies = Policies::parse("files", "timeout = { attempt = '2s', total = '5s' }").unwrap();
    let client = policies
        .with_seed(7)
        .service("files")
        .unwrap()
        .http_client()
        .layer(backend);
    let request = Request::get("http://node/file")
        .body(Body::empty())
        .unwrap();

    let (read, error) = read_all(client.oneshot(request).await.unwrap()).await;
    let requests = requests.load(std::sync::atomic::Ordering::SeqCst);
    assert!(error.is_some() && (3..12).contains(&requests), "{requests}");
    assert_eq!(read.len(), 100 * requests);
}

#[tokio::test(start_paused = true)]
async fn a_download_counts_once_in_the_status_and_fails_only_if_it_is_not_resumed() {
    for has_breaker in [true, false] {
        for (resumes, is_same, ok) in [(true, true, 1), (true, false, 0), (false, true, 0)] {
            let toml = format!("http.resume = {resumes}\nbreaker.enabled = {has_breaker}");
            let policies = Policies::parse("api", &toml).unwrap();
            // The cut comes in a later step of the figures than the head.
            let (upstream, _) = upstream(move |n| match n {
                0 => whole(7),
                _ if is_same => part(7..10, 10),
                _ => changed(part(7..10, 10), "etag", Some("\"v2\"")),
            });
            let service = policies.service("api").unwrap();
            let client = service.http_client().layer(upstream);
            read_all(client.oneshot(get()).await.unwrap()).await;
            let status = policies.status();
            let calls = &status.services[0].calls;
            assert_eq!((calls.ok, calls.failed), (ok, 1 - ok), "{toml}");
            let gives_up = status.troubles.iter().any(|it| it.kind == "giving-up");
            assert_eq!(gives_up, ok == 0, "{toml}");
        }
    }
}
