//! Model servers: warm-up, pauses and token streams.

use std::time::Duration;

use futures_util::future::join_all;
use http::Response;
use http_body_util::BodyExt;
use tokio::time::{Instant, sleep};
use tower_ballast::http::Body;
use tower_ballast::{Effect, Error, ErrorKind, Report, Stop};

use crate::backend::refused;
use crate::script::{Reply, Upstream, reply, report, request, stream};

/// One paid retry, or one failure counted by the breaker, would fail a call under this policy.
const STRICT: &str = "
    retry = { max_attempts = 1, budget = { ratio = 0, per_second = 0, burst = 1 } }
    breaker = { on_open = 'refuse', failure_threshold = 1 }
    timeout.total = '20m'
";

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

fn loading() -> Reply {
    reply(503, &[], r#"{"error":{"message":"Loading model"}}"#)
}

fn ok() -> Reply {
    reply(200, &[], "ok")
}

/// An upstream that answers with `starting` until `ready_at` seconds.
fn starting_until(warmup: &str, starting: fn() -> Reply, ready_at: u64) -> Upstream {
    Upstream::new(&format!("{STRICT}\n{warmup}"), move |_, at| {
        if at < seconds(ready_at) {
            starting()
        } else {
            ok()
        }
    })
}

async fn ask(upstream: &Upstream) -> Result<Response<Body>, Error> {
    upstream.send(request("POST /v1/chat", &[])).await
}

async fn crowd(upstream: &Upstream, callers: usize) -> Vec<Result<Response<Body>, Error>> {
    join_all((0..callers).map(|_| ask(upstream))).await
}

fn succeeded(result: &Result<Response<Body>, Error>) -> bool {
    result.as_ref().is_ok_and(|reply| reply.status() == 200)
}

fn account(result: &Result<Response<Body>, Error>) -> &Report {
    result.as_ref().map_or_else(Error::report, report)
}

#[tokio::test(start_paused = true)]
async fn a_hundred_callers_wait_out_a_three_minute_load_behind_one_probe() {
    let cases = [(loading as fn() -> Reply, false), (refused, true)];
    for (starting, refused) in cases {
        let warmup = format!("warmup = {{ max = '5m', refused = {refused} }}");
        let upstream = starting_until(&warmup, starting, 180);
        let start = Instant::now();
        assert!(crowd(&upstream, 100).await.iter().all(succeeded));
        assert!(start.elapsed() < seconds(184), "{:?}", start.elapsed());

        // Until the first reply, nobody knows that the node is starting.
        let arrivals = upstream.arrivals();
        let during_load = |at: &&Duration| !at.is_zero() && **at < seconds(180);
        let probes: Vec<_> = arrivals.iter().filter(during_load).copied().collect();
        assert!(probes.len() > 100, "{}", probes.len());
        assert!(probes.windows(2).all(|at| at[1] - at[0] >= seconds(1)));
        assert_eq!(
            arrivals.iter().filter(|at| **at >= seconds(180)).count(),
            100
        );
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_leaves_the_whole_budget_for_later() {
    let policy = "
        retry.budget = { ratio = 0, per_second = 0, burst = 3 }
        warmup.max = '5m'
        limit.learn = false
    ";
    let upstream = Upstream::new(policy, |_, at| match at.as_secs() {
        0..60 => loading(),
        60..70 => ok(),
        _ => reply(429, &[], ""),
    });
    assert!(crowd(&upstream, 100).await.iter().all(succeeded));
    sleep(seconds(10)).await;
    let later = ask(&upstream).await;
    let later = account(&later);
    assert_eq!((later.attempts(), later.stop()), (4, Some(Stop::Budget)));
}

#[tokio::test(start_paused = true)]
async fn a_refused_connection_is_no_start_unless_the_policy_says_so() {
    let upstream = starting_until("warmup.max = '5m'", refused, 180);
    assert_eq!(
        ask(&upstream).await.unwrap_err().stop(),
        Some(Stop::Attempts)
    );
    assert_eq!(
        ask(&upstream).await.unwrap_err().kind(),
        ErrorKind::BreakerOpen
    );
}

#[tokio::test(start_paused = true)]
async fn at_max_callers_get_the_real_reply_and_later_ones_do_not_wait() {
    let upstream = starting_until("warmup.max = '1m'", loading, 100);
    let start = Instant::now();
    for result in crowd(&upstream, 20).await {
        assert_eq!(result.as_ref().unwrap().status(), 503);
        assert_eq!(account(&result).stop(), Some(Stop::Warmup));
        assert_eq!(account(&result).effect(), Effect::NotApplied);
    }
    assert!(!succeeded(&ask(&upstream).await));
    assert!((seconds(60)..seconds(63)).contains(&start.elapsed()));
    sleep(seconds(40)).await;
    assert!(succeeded(&ask(&upstream).await));
}

#[tokio::test(start_paused = true)]
async fn a_node_that_never_comes_up_opens_the_breaker_after_max() {
    let policy = "warmup = { max = '1m', refused = true }";
    let upstream = starting_until(policy, refused, 999);
    assert_eq!(ask(&upstream).await.unwrap_err().stop(), Some(Stop::Warmup));
    assert_eq!(
        ask(&upstream).await.unwrap_err().kind(),
        ErrorKind::BreakerOpen
    );
}

#[tokio::test(start_paused = true)]
async fn max_holds_while_the_node_answers_for_its_other_models() {
    let upstream = Upstream::by_request(&format!("{STRICT}\nwarmup.max = '1m'"), |request| {
        if request.target == "/other" {
            ok()
        } else {
            loading()
        }
    });
    let others = async {
        loop {
            sleep(seconds(1)).await;
            let _ = upstream.send(request("POST /other", &[])).await;
        }
    };
    let start = Instant::now();
    let result = tokio::select! { result = ask(&upstream) => result, never = others => never };
    assert!(!succeeded(&result));
    assert!(start.elapsed() < seconds(63), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_start_that_nobody_saw_end_does_not_shorten_the_next_wait() {
    let upstream = starting_until("warmup.max = '5m'", loading, 400);
    let impatient = request("POST /", &[("x-request-timeout-ms", "100")]);
    assert!(!succeeded(&upstream.send(impatient).await));
    sleep(seconds(290)).await;
    assert!(succeeded(&ask(&upstream).await));
}

#[tokio::test(start_paused = true)]
async fn a_hint_is_obeyed_while_loading_but_not_beyond_max() {
    let slow = || reply(503, &[("retry-after", "40")], "warmup_required");
    let upstream = starting_until("warmup.max = '100s'", slow, 999);
    assert_eq!(account(&ask(&upstream).await).stop(), Some(Stop::Warmup));
    let tens: Vec<_> = upstream
        .arrivals()
        .iter()
        .map(|at| at.as_secs() / 10)
        .collect();
    assert_eq!(tens, [0, 4, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_ends_only_its_own_wait() {
    let upstream = starting_until("warmup.max = '5m'", loading, 60);
    let start = Instant::now();
    let impatient = async {
        let hurried = || upstream.send(request("POST /", &[("x-request-timeout-ms", "10000")]));
        let results = join_all((0..20).map(|_| hurried())).await;
        assert!((seconds(9)..=seconds(10)).contains(&start.elapsed()));
        for result in &results {
            assert_eq!(account(result).effect(), Effect::NotApplied);
        }
    };
    let ((), patient) = tokio::join!(impatient, crowd(&upstream, 5));
    assert!(patient.iter().all(succeeded));
}

#[tokio::test(start_paused = true)]
async fn a_probe_that_hangs_does_not_hold_the_others() {
    let policy = "warmup.max = '5m'\ntimeout.attempt = '90s'";
    let upstream = Upstream::new(policy, |n, _| match n {
        0..10 => loading(),
        10 => ok().after(seconds(80)),
        _ => ok(),
    });
    assert!(crowd(&upstream, 10).await.iter().all(succeeded));
    assert!(upstream.arrivals().iter().all(|at| *at < seconds(6)));
}

#[tokio::test(start_paused = true)]
async fn a_start_that_may_not_be_waited_for_holds_nobody_back() {
    let policy = "warmup.max = '5m'\nretry.never_retry = ['model_loading']";
    let upstream = Upstream::new(policy, |_, _| loading());
    for _ in 0..3 {
        assert_eq!(account(&ask(&upstream).await).stop(), Some(Stop::Permanent));
    }
    assert!(upstream.arrivals().iter().all(|at| at.as_millis() < 100));
}

fn throttled_once(pause_on_throttle: bool) -> Upstream {
    let policy = format!("retry.pause_on_throttle = {pause_on_throttle}");
    Upstream::new(&policy, |n, _| match n {
        0 => reply(429, &[("retry-after", "30")], ""),
        _ => ok(),
    })
}

#[tokio::test(start_paused = true)]
async fn one_retry_after_holds_back_every_call_only_with_pause_on_throttle() {
    for (pause, held) in [(true, 51), (false, 1)] {
        let upstream = throttled_once(pause);
        let (first, others) = tokio::join!(ask(&upstream), async {
            sleep(seconds(1)).await;
            crowd(&upstream, 50).await
        });
        assert!(succeeded(&first) && others.iter().all(succeeded));
        let mut late = upstream.arrivals();
        late.retain(|at| *at >= seconds(30));
        assert_eq!(late.len(), held);
        late.dedup();
        assert!(late.len() > held / 2, "the callers came back together");
    }
}

#[tokio::test(start_paused = true)]
async fn a_pause_refuses_a_call_that_cannot_outlast_it_and_spares_other_nodes() {
    let upstream = throttled_once(true);
    let hurried = || request("POST /", &[("x-request-timeout-ms", "5000")]);
    assert_eq!(upstream.send(hurried()).await.unwrap().status(), 429);
    let error = upstream.send(hurried()).await.unwrap_err();
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::Paused, 0));
    assert_eq!(error.retry_after(), Some(seconds(30)));

    let mut elsewhere = hurried();
    *elsewhere.uri_mut() = "http://other.test/".parse().unwrap();
    assert!(succeeded(&upstream.send(elsewhere).await));
}

#[tokio::test(start_paused = true)]
async fn tokens_pass_as_they_come_for_longer_than_the_total_timeout() {
    let tokens = || vec![(20, Some("data: token\n\n")); 60];
    let upstream = Upstream::new("preset = 'model'", move |_, _| {
        reply(200, &[], stream(tokens()))
    });
    let start = Instant::now();
    let mut body = ask(&upstream).await.unwrap().into_body();
    for token in 1..=60 {
        body.frame().await.unwrap().unwrap();
        assert_eq!(start.elapsed().as_secs(), 20 * token);
    }
    assert!(body.frame().await.is_none());
}

#[tokio::test(start_paused = true)]
async fn a_token_stream_that_breaks_or_stalls_fails_and_is_not_retried() {
    for end in [(1, None), (31, Some("late"))] {
        let upstream = Upstream::new("preset = 'model'", move |_, _| {
            reply(200, &[], stream(vec![(1, Some("token")), end]))
        });
        let mut body = ask(&upstream).await.unwrap().into_body();
        body.frame().await.unwrap().unwrap();
        body.frame().await.unwrap().unwrap_err();
        assert_eq!(upstream.arrivals().len(), 1);
    }
}
