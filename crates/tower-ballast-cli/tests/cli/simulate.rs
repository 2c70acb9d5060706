use std::fs;

use serde_json::Value;

use crate::support::{ballast, folder};

const HTTP_API: &str = "preset = 'http-api'\n";
const SHORT: &str = "duration = '30s'\n[[faults]]\nfrom = '5s'\nuntil = '10s'\n";

/// The results without retries, with naive retries, and with the policy.
fn simulate(policy: &str, scenario: &str) -> [Value; 3] {
    let folder = folder(&[("api.toml", policy), ("own.scenario.toml", scenario)]);
    let scenario = if scenario.contains('\n') {
        "own.scenario.toml"
    } else {
        scenario
    };
    let report = ballast(
        &folder,
        &["simulate", "api.toml", "--json", "--scenario", scenario],
    )
    .json();
    [0, 1, 2].map(|index| report["results"][index].clone())
}

/// The sum of one figure over some seconds of the timeline.
fn sum(result: &Value, figure: &str, seconds: std::ops::Range<usize>) -> f64 {
    result["timeline"].as_array().unwrap()[seconds]
        .iter()
        .map(|second| second[figure].as_f64().unwrap())
        .sum()
}

#[test]
fn after_an_overload_naive_retries_keep_the_backend_down_and_ours_let_it_recover() {
    let [_, naive, ours] = simulate(HTTP_API, "overload");
    // The budget is enough, with no breaker to help it.
    let [_, _, budget_only] = simulate(&format!("{HTTP_API}breaker.enabled = false"), "overload");
    let last_minute = |result, figure| sum(result, figure, 180..240);

    assert_eq!(
        (last_minute(&naive, "succeeded"), &naive["recovery_ms"]),
        (0.0, &Value::Null)
    );
    assert!(last_minute(&naive, "requests") > 4.0 * last_minute(&naive, "calls"));
    for result in [&ours, &budget_only] {
        assert_eq!(
            last_minute(result, "succeeded"),
            last_minute(result, "calls")
        );
        assert!(result["recovery_ms"].is_u64());
    }
}

#[test]
fn in_a_ten_minute_outage_with_no_breaker_the_load_stays_within_the_budget() {
    let [_, naive, ours] = simulate(&format!("{HTTP_API}breaker.enabled = false"), "outage");
    for end in 31..=630 {
        let calls = sum(&ours, "calls", 30..end);
        let retries = sum(&ours, "requests", 30..end) - calls;
        assert!(
            retries <= 100.0 + 0.2 * calls + (end - 30) as f64,
            "{retries} retries by {end} s"
        );
    }
    let calls = sum(&ours, "calls", 30..630);
    assert!((59_000.0..61_000.0).contains(&calls));
    assert!(
        sum(&ours, "requests", 30..630) > 1.19 * calls,
        "the budget is there to be used"
    );
    assert!(sum(&naive, "requests", 30..630) > 4.9 * calls);
}

#[test]
fn each_other_built_in_scenario_does_what_it_says() {
    let policy = format!("{HTTP_API}breaker.recovery_timeout = '1s'");
    for (name, seconds, expected) in [
        ("blip", 30..31, 0.0),
        ("flaky", 30..210, 0.7),
        ("slow", 30..150, 0.33),
    ] {
        let [plain, ..] = simulate(&policy, name);
        let share = sum(&plain, "succeeded", seconds.clone()) / sum(&plain, "calls", seconds);
        assert!((share - expected).abs() < 0.05, "{name}: {share}");
    }
    let [plain, ..] = simulate(&policy, "throttled");
    assert!((800.0..=900.0).contains(&sum(&plain, "succeeded", 30..90)));
}

#[test]
fn the_scenarios_of_too_little_capacity_lose_what_they_should() {
    for (name, expected) in [("saturated", 0.52), ("rate-limited", 0.87)] {
        let results = columns(HTTP_API, name, &[]);
        assert_eq!(results[1]["strategy"], "this policy");
        let share = results[0]["success_rate"].as_f64().unwrap();
        assert!((share - expected).abs() < 0.02, "{name}: {share}");
    }
}

/// The results with no middleware, and with the adaptive preset and `more`.
fn adaptive(more: &str, scenario: &str) -> [Value; 2] {
    let results = columns(&format!("{HTTP_API}{more}"), scenario, &[]);
    results.try_into().unwrap()
}

fn success(result: &Value) -> f64 {
    result["success_rate"].as_f64().unwrap()
}

/// Requests for each call during a fault that ends at `until` seconds.
fn load(result: &Value, until: usize) -> f64 {
    sum(result, "requests", 30..until) / sum(result, "calls", 30..until)
}

#[test]
fn an_adaptive_policy_loses_no_more_than_no_middleware_and_rests_the_backend() {
    for (name, until, least_success, most_load) in [
        ("blip", 32, 0.998, 1.8),
        ("outage", 630, 0.0, 0.02),
        ("flaky", 210, 0.996, 1.55),
        ("slow", 150, 0.775, 1.35),
        ("throttled", 90, 0.995, 1.1),
        ("overload", 60, 0.87, 0.35),
        ("saturated", 150, 0.76, 0.56),
        ("rate-limited", 90, 0.995, 0.8),
    ] {
        let [plain, ours] = adaptive("", name);
        let (share, load) = (success(&ours), load(&ours, until));
        assert!(
            share >= success(&plain).max(least_success),
            "{name}: {share} succeed"
        );
        assert!(load <= most_load, "{name}: a load of {load}");
        let recovery = ours["recovery_ms"].as_u64();
        assert!(
            recovery.is_some_and(|ms| ms <= 1_000),
            "{name}: {recovery:?}"
        );
    }
}

#[test]
fn a_bad_replica_costs_next_to_nothing_and_hedging_cuts_the_tail() {
    for (name, least_success) in [("replica-dead", 0.9999), ("replica-failing", 0.998)] {
        let [plain, ours] = adaptive("", name).map(|result| success(&result));
        assert!(
            plain < 0.85 && ours >= least_success,
            "{name}: {plain}, {ours}"
        );
    }
    for (name, more, until, most_ms) in
        [("replica-slow", "", 90, 150), ("tail", "[hedge]", 150, 200)]
    {
        let [plain, ours] = adaptive(more, name);
        let p99 = |result: &Value| result["success_latency_ms"]["p99"].as_u64().unwrap();
        assert!(
            p99(&plain) > 1_500 && p99(&ours) <= most_ms,
            "{name}: {}",
            p99(&ours)
        );
        assert!(load(&ours, until) <= 1.1, "{name}");
    }
}

/// The results with no middleware, with any column that `flags` add, and with the policy.
fn columns(policy: &str, scenario: &str, flags: &[&str]) -> Vec<Value> {
    let folder = folder(&[("api.toml", policy), ("own.scenario.toml", scenario)]);
    let scenario = if scenario.contains('\n') {
        "own.scenario.toml"
    } else {
        scenario
    };
    let arguments = [
        "simulate",
        "api.toml",
        "--json",
        "--no-naive",
        "--scenario",
        scenario,
    ];
    let report = ballast(&folder, &[&arguments, flags].concat()).json();
    report["results"].as_array().unwrap().clone()
}

fn prompt(result: &Value) -> f64 {
    result["success_within_5s_rate"].as_f64().unwrap()
}

#[test]
fn layers_by_hand_do_as_well_as_an_empty_policy_in_every_built_in_scenario() {
    let refusal = ballast(
        folder(&[("api.toml", "")]),
        &["simulate", "api.toml", "--scenario", "?"],
    );
    let (_, names) = refusal.stderr.trim().split_once("one of: ").unwrap();
    for name in names.split(", ") {
        let [plain, by_hand, policy] = &columns("", name, &["--by-hand"])[..] else {
            panic!("three columns");
        };
        // Only a policy chooses among replicas, so there the layers need only do no harm.
        let has_replicas = name.starts_with("replica");
        let goal = if has_replicas { plain } else { policy };
        for figure in [success, prompt] {
            let (got, goal) = (figure(by_hand), figure(goal));
            assert!(got >= goal - 0.01, "{name}: {got} against {goal}");
        }
        let load = |result: &Value| result["load"].as_f64().unwrap();
        assert!(
            has_replicas || load(by_hand) <= load(policy) + 0.05,
            "{name}: {}",
            load(by_hand)
        );
    }
}

#[test]
fn no_kind_of_call_does_worse_than_with_no_middleware() {
    let bimodal = "duration = '3m'\n[[faults]]\nfrom = '5s'\nuntil = '3m'\nlatency = '3500ms'\nslow_share = 0.95";
    let random = "duration = '1m'\n[[faults]]\nfrom = '5s'\nuntil = '1m'\nerror_rate = 0.6\ncode = 'HTTP_429'";
    for scenario in [
        "throttled",
        "rate-limited",
        "noisy-tenant",
        "failing-route",
        bimodal,
        random,
    ] {
        let results = columns(HTTP_API, scenario, &[]);
        let [plain, ours] = [0, 1].map(|at| results[at]["kinds"].as_array().unwrap());
        for (plain, ours) in plain.iter().zip(ours) {
            assert!(success(ours) >= success(plain), "{scenario}: {ours}");
            assert!(prompt(ours) >= prompt(plain) - 0.02, "{scenario}: {ours}");
            if success(plain) == 1.0 {
                assert_eq!(ours["success_latency_ms"], plain["success_latency_ms"]);
            }
        }
    }
}

/// A fault of `length` seconds, followed by as long a calm, `times` over.
fn recurring(traffic: &str, fault: &str, length: u32, times: u32) -> String {
    let faults = (0..times).map(|n| 4 + 2 * length * n);
    let faults =
        faults.map(|at| format!("{{ from = '{at}s', until = '{}s', {fault} }},", at + length));
    let (faults, duration) = (String::from_iter(faults), 4 + 2 * length * times);
    format!("{traffic}\nduration = '{duration}s'\nfaults = [{faults}]")
}

#[test]
fn calls_that_have_waited_do_not_make_new_calls_late() {
    for (policy, traffic, fault, length, times) in [
        // Too few calls to give a rate.
        (
            HTTP_API,
            "rate = 0.5",
            "rate_limit = 0.2, retry_after = '5s'",
            450,
            5,
        ),
        // A backend with little room for the calls that catch up.
        (
            "preset = 'model'",
            "rate = 58\nbackend = { latency = '137ms', workers = 13, queue = 0 }",
            "error_rate = 1",
            20,
            1,
        ),
        // Replies so slow that a wait for a probe's, or for a rate, makes a call late.
        (
            HTTP_API,
            "rate = 20\nbackend.latency = '2900ms'",
            "latency = '1h'",
            14,
            6,
        ),
        (
            HTTP_API,
            "rate = 40\nbackend.latency = '2700ms'",
            "error_rate = 0.27, code = 'HTTP_429'",
            14,
            2,
        ),
    ] {
        let results = columns(policy, &recurring(traffic, fault, length, times), &[]);
        let (plain, ours) = (prompt(&results[0]), prompt(&results[1]));
        assert!(ours >= plain - 0.02, "{fault}: {ours} against {plain}");
    }
}

#[test]
fn random_errors_are_mended_at_any_rate() {
    for (rate, seconds) in [(5, 2_000), (40, 250), (1_000, 20)] {
        let faults = format!("[[faults]]\nfrom = '0s'\nuntil = '{seconds}s'\nerror_rate = 0.3");
        let scenario = format!("rate = {rate}\nduration = '{seconds}s'\n{faults}");
        let share = success(&columns("", &scenario, &[])[1]);
        assert!(share >= 0.995, "{share} at {rate} a second");
    }
}

#[test]
fn the_calls_that_waited_do_not_flood_a_backend_that_has_recovered() {
    let scenario =
        "rate = 100\nduration = '130s'\n[[faults]]\nfrom = '5s'\nuntil = '65s'\nerror_rate = 1";
    let results = columns("preset = 'model'", scenario, &[]);
    let [plain, ours] = [0, 1].map(|at| results[at]["peak_requests_per_second"].as_u64().unwrap());
    assert!(ours <= 4 * plain, "{ours} against {plain}");
    assert!(success(&results[1]) > 0.99);
}

#[test]
fn a_late_success_is_told_from_a_prompt_one() {
    let scenario = "duration = '60s'\n[[faults]]\nfrom = '0s'\nuntil = '60s'\nlatency = '5s'";
    let [plain, ..] = simulate("timeout.attempt = '10s'", scenario);
    assert_eq!(plain["success_rate"], 1.0);
    let prompt = plain["success_within_5s_rate"].as_f64().unwrap();
    assert!((prompt - 0.5).abs() < 0.05, "{prompt}");
    for (percentile, expected) in [("p50", 5_000), ("p90", 7_000), ("p99", 7_450)] {
        let took = plain["success_latency_ms"][percentile].as_u64().unwrap();
        assert!(took.abs_diff(expected) < 200, "{percentile}: {took}");
    }
}

#[test]
fn a_first_attempt_has_the_same_luck_whatever_else_is_sent() {
    let policy = "breaker.enabled = false\nretry = { max_attempts = 2, budget = { burst = 5 } }";
    let [plain, _, ours] = simulate(policy, &format!("{SHORT}error_rate = 0.5"));
    assert!(sum(&ours, "requests", 5..10) > sum(&plain, "requests", 5..10));
    for second in 0..30 {
        let succeeded = |result| sum(result, "succeeded", second..second + 1);
        assert!(succeeded(&ours) >= succeeded(&plain), "at {second} s");
    }
}

#[test]
fn a_fault_may_be_brief_take_workers_away_or_allow_a_fraction_of_a_request() {
    let plain = |scenario: &str| simulate("", scenario)[0].clone();
    let fault = "duration = '12s'\n[[faults]]\nfrom = '2s'\n";
    let brief = plain(&format!(
        "rate = 200\n{fault}until = '2250ms'\nerror_rate = 1"
    ));
    let lost = sum(&brief, "calls", 0..12) - sum(&brief, "succeeded", 0..12);
    assert!((30.0..70.0).contains(&lost), "{lost}");

    let limited = plain(&format!("{fault}until = '12s'\nrate_limit = 0.5"));
    assert_eq!(sum(&limited, "succeeded", 2..12), 5.0);

    let backend = "backend = { latency = '1s', workers = 100, queue = 0 }";
    let shrunk = plain(&format!("{backend}\n{fault}until = '8s'\nworkers = 2"));
    assert!((6.0..=14.0).contains(&sum(&shrunk, "succeeded", 2..8)));
    assert_eq!(
        sum(&shrunk, "succeeded", 8..12),
        sum(&shrunk, "calls", 8..12)
    );
}

#[test]
fn work_that_is_unsafe_to_repeat_is_repeated_only_by_naive_retries() {
    let policy =
        "timeout.attempt = '1s'\nbreaker.enabled = false\n[operations.lookup]\nrepeat = 'safe'";
    let scenario = format!("safe = false\n{SHORT}latency = '3s'");
    let repeated =
        |scenario: &str| simulate(policy, scenario).map(|result| result["repeated"] != 0);
    assert_eq!(repeated(&scenario), [false, true, false]);
    assert_eq!(
        repeated(&format!("operation = 'lookup'\n{scenario}")),
        [false, true, true]
    );
}

#[test]
fn a_policy_that_needs_a_store_can_be_simulated_without_one() {
    let [.., ours] = simulate(
        "[governance]\nrequire = ['consent']\n[idempotency]\nscope = 'none'",
        &format!("{SHORT}latency = '1s'"),
    );
    assert_eq!(ours["success_rate"], 1.0);
}

#[test]
fn the_same_seed_gives_the_same_output_and_picture() {
    let scenario =
        format!("\u{feff}description = '<a> & b'\n{SHORT}error_rate = 0.4").replace('\n', "\r\n");
    let folder = folder(&[("api.toml", HTTP_API), ("s.toml", &scenario)]);
    let run = |seed| {
        let run = ballast(
            &folder,
            &[
                "simulate",
                "api.toml",
                "--scenario",
                "s.toml",
                "--seed",
                seed,
                "--svg",
                "t.svg",
            ],
        );
        assert_eq!(run.code, 0, "{}", run.stderr);
        let table = run.stdout.split_once("\n\n").unwrap().1.to_owned();
        (
            table,
            fs::read_to_string(folder.path().join("t.svg")).unwrap(),
        )
    };
    let first = run("7");
    assert_eq!(first, run("7"));
    assert_ne!(first.0, run("8").0);
    assert!(first.1.contains("&lt;a&gt; &amp; b") && first.1.matches("<polyline").count() == 6);
}

#[test]
fn a_bad_scenario_is_refused_with_its_cause() {
    for (scenario, cause) in [
        (
            format!("{SHORT}eror_rate = 1"),
            "did you mean `error_rate`?",
        ),
        (
            format!("{SHORT}error_rate = 30"),
            "s.scenario.toml:5: error: faults.error_rate: 30 is out of range",
        ),
        (format!("{SHORT}latency = 3"), "needs a unit"),
        (
            format!("rate = nan\n{SHORT}error_rate = 1"),
            "s.scenario.toml:1: error: rate: ",
        ),
        (
            format!("rate = 100000\n{SHORT}error_rate = 1"),
            "over the limit",
        ),
        (format!("{SHORT}workers = 1"), "needs `backend.workers`"),
        (
            format!("{SHORT}rate_limit = -1"),
            "faults.rate_limit: -1 is out of range",
        ),
        (SHORT.to_owned(), "does nothing"),
        (
            format!(
                "{SHORT}error_rate = 1\n[[faults]]\nfrom = '9s'\nuntil = '11s'\nerror_rate = 1"
            ),
            "s.scenario.toml:7: error: faults: begins before the end of a fault above it",
        ),
        (String::new(), "[[faults]]"),
    ] {
        let folder = folder(&[("api.toml", ""), ("s.scenario.toml", &scenario)]);
        let run = ballast(
            &folder,
            &["simulate", "api.toml", "--scenario", "s.scenario.toml"],
        );
        assert!(
            run.code == 1 && run.stderr.contains(cause),
            "{}",
            run.stderr
        );
        assert!(ballast(&folder, &["check", "."]).stdout.contains(cause));
    }
    let run = ballast(
        folder(&[("api.toml", "")]),
        &["simulate", "api.toml", "--scenario", "blop"],
    );
    assert!(
        run.code == 2 && run.stderr.contains("blip, outage"),
        "{}",
        run.stderr
    );
}
