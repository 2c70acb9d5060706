use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_ballast::status::Snapshot;
use tower_ballast::{Error, Policies, Repeat, ServicePolicy};

use super::{HANG, call, service};

/// Each call makes one attempt, and nothing holds it back.
const PLAIN: &str = "retry.enabled = false\nbreaker.enabled = false\nlimit.learn = false\n";
const REFUSED: &str = "ConnectionRefusedError";

fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn sentences(policies: &Policies) -> Vec<String> {
    let troubles = policies.status().troubles;
    troubles.into_iter().map(|it| it.sentence).collect()
}

async fn take(api: &ServicePolicy, time: Duration) -> Result<(), Error> {
    let call = api.call().node("db").repeat(Repeat::Safe);
    call.run(|| async {
        sleep(time).await;
        io::Result::Ok(())
    })
    .await
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Log {
    /// Gathers this thread's lines of `INFO` and above, until the guard is dropped.
    fn start() -> (Self, impl Sized) {
        // While there is only one subscriber, another thread's lack of any can switch a callsite off.
        let second = tracing::Dispatch::new(tracing_subscriber::registry());
        let (log, logger) = (Self::default(), tracing_subscriber::fmt());
        let writer = log.clone();
        let logger = logger.with_ansi(false).with_writer(move || writer.clone());
        (
            log,
            (tracing::subscriber::set_default(logger.finish()), second),
        )
    }

    fn take(&self) -> Vec<String> {
        let text = String::from_utf8(std::mem::take(&mut *self.0.lock().unwrap())).unwrap();
        text.lines().map(String::from).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn partial_errors_are_shown_with_their_share_cause_and_start() {
    let (policies, api) = service(PLAIN);
    for _ in 0..12 {
        for codes in [&["HTTP_500"][..], &[], &["HTTP_500"], &[], &["HTTP_404"]] {
            let _ = call(&api, "db:80", codes).await;
        }
        sleep(secs(1)).await;
    }
    let expected = [
        "db:80 has been failing 40% of attempts for 12 s: 24 HTTP_500 replies",
        "40% of calls have been failing for 12 s: 24 HTTP_500 replies",
    ];
    assert_eq!(sentences(&policies), expected);
    let calls = &policies.status().services[0].calls;
    assert_eq!((calls.ok, calls.rejected, calls.failed), (24, 12, 24));
    assert_eq!((calls.codes["HTTP_500"], calls.codes["HTTP_404"]), (24, 12));

    sleep(secs(60)).await;
    let calls = &policies.status().services[0].calls;
    assert_eq!(
        (calls.total(), calls.codes.len()),
        (0, 0),
        "a minute has passed"
    );
    assert_eq!(calls.history.failed.iter().sum::<u32>(), 24);
}

#[tokio::test(start_paused = true)]
async fn rare_failures_and_bad_requests_are_no_trouble() {
    let (policies, api) = service(PLAIN);
    for _ in 0..10 {
        for _ in 0..200 {
            call(&api, "db", &[]).await.unwrap();
            call(&api, "db", &["HTTP_404"]).await.unwrap_err();
        }
        call(&api, "db", &["HTTP_503"]).await.unwrap_err();
        sleep(secs(1)).await;
    }
    assert_eq!(sentences(&policies), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn an_open_breaker_says_why_and_since_when() {
    let (log, _guard) = Log::start();
    let (policies, api) =
        service("retry.enabled = false\nbreaker = { failure_threshold = 20, on_open = 'refuse' }");
    for _ in 0..20 {
        call(&api, "db", &[REFUSED]).await.unwrap_err();
    }
    sleep(secs(12)).await;
    let status = policies.status();
    let expected = "the breaker for db has been open for 12 s: 20 refused connections";
    assert_eq!(status.troubles[0].sentence, expected);
    assert!(
        status.troubles.iter().all(|it| it.kind != "failing"),
        "said once"
    );
    assert_eq!(
        status.services[0].endpoints[0].breaker.as_deref(),
        Some("open")
    );

    for _ in 0..5 {
        sleep(secs(600)).await;
        call(&api, "db", &[REFUSED]).await.unwrap_err();
    }
    let mut lines = log.take();
    lines.retain(|line| line.contains("breaker="));
    assert!(
        matches!(&lines[..], [only] if only.contains("20 refused connections")),
        "{lines:#?}"
    );
}

#[tokio::test(start_paused = true)]
async fn the_start_and_the_end_of_a_flood_are_logged_once_each() {
    let (log, _guard) = Log::start();
    let (policies, api) = service(PLAIN);
    for _ in 0..1_000 {
        call(&api, "db", &["HTTP_503"]).await.unwrap_err();
        sleep(Duration::from_millis(100)).await;
    }
    let lines = log.take();
    assert_eq!(lines.len(), 2, "{lines:#?}");
    assert!(lines[0].contains("INFO") && lines[0].contains("trouble began: calls are given up"));
    assert!(lines[1].contains("attempts are failing") && lines[1].contains("3 HTTP_503 replies"));

    sleep(secs(100)).await;
    assert!(
        sentences(&policies)[0].ends_with("last seen 100 s ago"),
        "silence is no recovery"
    );
    for _ in 0..100 {
        call(&api, "db", &[]).await.unwrap();
        sleep(secs(1)).await;
    }
    let lines = log.take();
    let is_end =
        |line: &String| line.contains("ended after 99 s") && line.contains("1000 HTTP_503");
    assert!(lines.len() == 2 && lines.iter().all(is_end), "{lines:#?}");
    assert_eq!(sentences(&policies), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_shown_with_its_limit_and_the_calls_that_it_sheds() {
    let (policies, api) = service(
        "timeout = { attempt = '1m', total = '10m' }\nlimit = { max_concurrency = 4, max_waiting = 126 }",
    );
    let mut calls = Box::pin(join_all((0..132).map(|_| take(&api, secs(50)))));
    tokio::time::timeout(secs(40), &mut calls)
        .await
        .unwrap_err();
    let expected = "calls to db have been queuing for 40 s: \
                    they wait for a limit of 4 at once, set by the policy; 126 waiting now";
    assert_eq!(sentences(&policies)[0], expected);
    assert!(sentences(&policies)[1].contains("2 calls found the queue full"));
    let waiting = |status: Snapshot| status.services[0].endpoints[0].attempts.waiting.clone();
    assert_eq!(waiting(policies.status())["concurrency"], 126);

    drop(calls);
    assert!(waiting(policies.status()).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_report_names_the_service_the_endpoint_and_where_the_time_went() {
    let (_, api) = service(
        "retry = { max_attempts = 2, base_delay = '1s' }\ntimeout.attempt = '2s'\nlimit.learn = false",
    );
    let started = tokio::time::Instant::now();
    let error = call(&api, "postgres://me:secret@db", &[HANG, HANG])
        .await
        .unwrap_err();
    let (report, took) = (error.report(), started.elapsed());
    assert_eq!(
        (report.service(), report.endpoint()),
        (Some("api"), Some("db"))
    );
    assert_eq!((report.elapsed(), report.waited()), (took, took - secs(4)));
    let (text, times) = (
        error.to_string(),
        format!("took {took:.1?}, waited {:.1?})", report.waited()),
    );
    assert!(
        text.starts_with("api at db: ") && text.ends_with(&times),
        "{text}"
    );

    let (_, api) = service("limit = { max_concurrency = 1, max_wait = '1s' }");
    let (_, refused) = tokio::join!(biased; take(&api, secs(2)), take(&api, secs(2)));
    let report = refused.unwrap_err().report().clone();
    assert_eq!((report.endpoint(), report.waited()), (Some("db"), secs(1)));
}

#[tokio::test(start_paused = true)]
async fn a_sample_gives_the_latency_of_many_calls() {
    let (policies, api) = service(PLAIN);
    let time = |number| Duration::from_millis(if number % 20 == 0 { 400 } else { 10 });
    for _ in 0..10 {
        join_all((0..2_000).map(|number| take(&api, time(number)))).await;
    }
    let calls = &policies.status().services[0].calls;
    assert_eq!(calls.ok, 20_000);
    assert!((9.0..11.0).contains(&calls.p50_ms.unwrap()), "{calls:?}");
    assert!((360.0..440.0).contains(&calls.p99_ms.unwrap()), "{calls:?}");
}

#[test]
fn every_threads_successes_are_counted() {
    let (policies, api) = service(PLAIN);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..2_000 {
                    runtime.block_on(call(&api, "db", &[])).unwrap();
                }
            });
        }
    });
    let status = runtime.block_on(async { policies.status() });
    assert_eq!(status.services[0].endpoints[0].attempts.ok, 8_000);
}

#[test]
fn memory_is_bounded_for_any_number_of_endpoints_and_codes() {
    // The tests of spans install a global subscriber, which keeps every span.
    let _quiet = tracing::subscriber::set_default(tracing::subscriber::NoSubscriber::new());
    let (policies, api) = service(PLAIN);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    let crawl = |numbers: std::ops::Range<u32>| {
        let used = allocation_counter::measure(|| {
            for number in numbers {
                let (node, code) = (format!("host-{}", number / 2), format!("code-{number}"));
                let codes = &[&*code][..usize::from(number % 2 == 0)];
                let _ = runtime.block_on(call(&api, &node, codes));
            }
        });
        used.bytes_current
    };
    let (at_first, later) = (crawl(0..2_000), crawl(2_000..12_000));
    assert!(
        at_first < 5 << 20 && later < 10_000,
        "{at_first} bytes, then {later}"
    );

    let service = runtime
        .block_on(async { policies.status() })
        .services
        .remove(0);
    assert_eq!(
        (service.endpoints.len(), service.calls.codes.len()),
        (201, 17)
    );
    assert_eq!((service.calls.ok, service.calls.failed), (6_000, 6_000));
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_fails_among_many_healthy_ones_is_named() {
    let (policies, api) = service(PLAIN);
    for number in 0..500 {
        call(&api, &format!("host-{number}"), &[]).await.unwrap();
    }
    for _ in 0..3 {
        call(&api, "host-499", &[REFUSED]).await.unwrap_err();
    }
    assert_eq!(
        policies.status().troubles[0].endpoint.as_deref(),
        Some("host-499")
    );

    sleep(secs(301)).await;
    assert_eq!(
        policies.status().services[0].endpoints,
        [],
        "idle rows are freed"
    );
}

#[tokio::test(start_paused = true)]
async fn names_from_requests_cannot_drive_a_terminal() {
    let (policies, api) = service(PLAIN);
    call(&api, "db\x1b[2J\n", &["\x1b[31m"]).await.unwrap_err();
    let text = policies.status().to_string();
    assert!(
        text.contains(r"db\u{1b}[2J\n") && !text.contains('\x1b'),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_surge_of_load_is_pointed_out() {
    let (policies, api) = service(PLAIN);
    for (per_second, note) in [(4, None), (40, Some("from 4 to 40 calls a second"))] {
        for _ in 0..20 {
            for _ in 0..per_second {
                call(&api, "db", &[]).await.unwrap();
            }
            sleep(secs(1)).await;
        }
        let text = policies.status().to_string();
        let shown = text.split_once("The load has risen ");
        assert_eq!(
            shown.map(|(_, rest)| rest.trim_end_matches(['.', '\n'])),
            note
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_run_of_rejected_credentials_is_trouble_and_a_challenge_is_not() {
    for code in ["HTTP_401", "HTTP_403"] {
        let (policies, api) = service(PLAIN);
        for _ in 0..30 {
            call(&api, "db", &[code]).await.unwrap_err();
            call(&api, "db", &[]).await.unwrap();
        }
        assert_eq!(sentences(&policies), [""; 0]);
        for _ in 0..30 {
            call(&api, "db", &[code]).await.unwrap_err();
        }
        let expected = format!("db has been rejecting credentials for 0 s: 30 {code} replies");
        assert_eq!(sentences(&policies), [expected]);
    }
}
