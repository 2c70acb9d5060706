use super::{folder, load, problems};
use crate::policy::{Environment, PolicySet, Severity};

/// The one problem of `toml`, as it is printed.
fn only_problem(toml: &str) -> String {
    let found = problems(toml);
    assert_eq!(found.len(), 1, "{toml}: {found:#?}");
    found[0].to_string()
}

#[track_caller]
fn assert_says(toml: &str, parts: &[&str]) {
    let text = only_problem(toml);
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

#[test]
fn a_key_at_the_wrong_depth_is_an_error_with_file_and_line() {
    assert_says(
        "\nmax_attempts = 3",
        &["my-api.toml:2: error: max_attempts", "under [retry]"],
    );
    assert_says(
        "[retry]\nburst = 3",
        &["my-api.toml:2:", "under [retry.budget]"],
    );
    assert_says(
        "[retry]\npreset = 'model'",
        &["my-api.toml:2:", "top of the file"],
    );
    assert_says(
        "[retry.timeout]\nattempt = '1s'",
        &["my-api.toml:1:", "[timeout]"],
    );
    assert_says(
        "timeout = '1s'",
        &["my-api.toml:1:", "write [timeout]", "attempt, total"],
    );
    assert_says(
        "[operations.x]\nattempt = '1s'",
        &[":2: error: operations.x.attempt", "under [timeout]"],
    );
}

#[test]
fn every_error_of_every_file_is_reported_at_once() {
    let first =
        "preset = 'htp-api'\n[retry]\nbase_delay = 5s\nmax_atempts = 3\n[timeout]\nattempt = '1h'";
    let files = [
        ("a.toml", first),
        ("b.toml", "\n[breakr]"),
        ("defaults.toml", "repeat = 'often'"),
    ];
    let error = load(&folder(&files)).unwrap_err();
    let found: Vec<_> = error
        .problems()
        .iter()
        .map(|p| {
            (
                p.file().unwrap().file_name().unwrap().to_str().unwrap(),
                p.line().unwrap(),
                p.key().unwrap(),
            )
        })
        .collect();
    let expected = [
        ("a.toml", 1, "preset"),
        ("a.toml", 3, "base_delay"),
        ("a.toml", 4, "retry.max_atempts"),
        ("a.toml", 6, "timeout.attempt"),
        ("b.toml", 2, "breakr"),
        ("defaults.toml", 1, "repeat"),
    ];
    assert_eq!(found, expected, "{error}");
    assert_eq!(
        error.problems()[0].suggestion(),
        Some("did you mean `http-api`?")
    );
    assert_eq!(format!("{error:?}"), error.to_string());
}

#[test]
fn fixed_sleeps_are_refused_with_the_reason() {
    for line in [
        "jitter = 'none'",
        "jitter = false",
        "jitter = 'equal'",
        "delay = '1s'",
    ] {
        assert_says(&format!("[retry]\n{line}"), &["error", "retry together"]);
    }
}

#[test]
fn unlimited_attempts_are_refused_with_the_reason() {
    for value in ["0", "-1", "inf", "'unlimited'", "4294967296"] {
        assert_says(
            &format!("retry.max_attempts = {value}"),
            &["error", "unlimited attempts", "1 to 1000"],
        );
    }
}

#[test]
fn an_attempt_longer_than_the_total_is_refused_naming_both_sources() {
    let inherited =
        "preset = 'model'\nwarmup.enabled = false\ntimeout.total = '1m'\n[operations.x]";
    assert_says(
        inherited,
        &[
            ":3: error: timeout.total",
            "90s, preset model",
            "1m, my-api.toml:3",
        ],
    );
    assert_says(
        "[operations.x]\ntimeout.attempt = '3m'",
        &[":2: error: operations.x.timeout.attempt"],
    );
}

#[test]
fn a_bad_value_causes_no_second_error() {
    assert_says(
        "[timeout]\nattempt = '5m'\ntotal = '1 huor'",
        &[":3:", "unknown unit `huor`"],
    );
}

#[test]
fn a_bare_number_is_asked_for_its_unit() {
    assert_says(
        "timeout.attempt = 5",
        &["needs a unit", "\"5s\" or \"5ms\""],
    );
    assert_says("http.replay_limit = '16'", &["needs a unit", "16MiB"]);
}

#[test]
fn values_that_could_overflow_or_never_work_are_refused() {
    for line in [
        "timeout.total = '99999999999999999999999d'",
        "timeout.attempt = '0s'",
        "retry.max_delay = '-1s'",
        "retry.budget.ratio = nan",
        "retry.max_attempts = 2.5",
        "breaker.failure_rate = 50",
        "http.replay_limit = '5GiB'",
        "timeout.headers = ['x deadline']",
        "timeout.headers = ['Content-Length']",
        "idempotency.scope = 'header:'",
        "operations.x.match.path = 'users/*'",
        "operations.x.match.path = '/users/{id}'",
        "operations.x.match.method = []",
        "operations.x.match = {}",
    ] {
        assert_says(line, &["my-api.toml:1: error", "allowed: "]);
    }
}

#[test]
fn a_bare_status_is_shown_its_code() {
    assert_says("retry.also_retry = [425]", &["write \"HTTP_425\""]);
    assert_says("retry.also_retry = ['5xx']", &["write \"HTTP_5*\""]);
}

#[test]
fn idempotency_needs_a_scope() {
    assert_says(
        "\n[idempotency]\nttl = '1h'",
        &[":2: error: idempotency: needs `scope`", "header:NAME"],
    );
    assert_eq!(problems("[idempotency]\nenabled = false"), []);
}

#[test]
fn an_operation_that_an_earlier_one_hides_is_a_warning() {
    let wide = "[operations.wide]\nmatch.path = '/a/**'\n";
    let narrow = "[operations.narrow]\nmatch = { method = 'GET', path = '/a/*/b' }\n";
    assert_says(
        &format!("{wide}{narrow}"),
        &[":3: warning: operations.narrow", "`wide`"],
    );
    assert_eq!(problems(&format!("{narrow}{wide}")), []);
}

#[test]
fn a_preset_that_shadows_a_default_is_a_warning() {
    let files = [
        ("defaults.toml", "timeout.attempt = '1s'"),
        ("a.toml", "preset = 'http-api'"),
        ("b.toml", "preset = 'http-api'\ntimeout.attempt = '2s'"),
    ];
    let set = load(&folder(&files)).unwrap();
    let [warning] = set.warnings() else {
        panic!("{:?}", set.warnings())
    };
    assert_eq!(
        (warning.severity(), warning.key()),
        (Severity::Warning, Some("timeout.attempt"))
    );
    assert!(
        warning
            .message()
            .contains("`a`, whose preset http-api sets 5s"),
        "{warning}"
    );
}

#[test]
fn a_file_over_the_limit_is_refused() {
    let comment = |length: usize| "#".repeat(length);
    assert!(load(&folder(&[("a.toml", &comment(1 << 20))])).is_ok());
    let error = load(&folder(&[("a.toml", &comment((1 << 20) + 1))])).unwrap_err();
    assert!(
        error
            .to_string()
            .contains("a.toml: error: is larger than 1 MiB"),
        "{error}"
    );
}

#[test]
fn deep_nesting_and_endless_errors_stay_bounded() {
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    let many: String = (0..20_000).map(|n| format!("key{n} = 1\n")).collect();
    let files = [
        ("a.json", format!("{{\"x\": {deep}}}")),
        ("a.toml", format!("x = {deep}")),
        ("b.toml", many),
    ];
    for (name, text) in &files {
        assert!(load(&folder(&[(name, text)])).unwrap_err().problems().len() <= 201);
    }
}

#[test]
fn an_unknown_service_is_told_the_known_ones() {
    let set = load(&folder(&[("weather-api.toml", ""), ("graph.toml", "")])).unwrap();
    let error = set.get("weather_api").unwrap_err().to_string();
    assert!(
        error.contains("did you mean `weather-api`?") && error.contains("graph, weather-api"),
        "{error}"
    );
}

#[test]
fn a_bad_variable_is_named() {
    let environment: Environment = [
        ("BALLAST_API__RETRY__MAX_ATEMPTS", "3"),
        ("BALLAST_CIRCUIT_HALF_OPEN_CALLS", "many"),
        ("BALLAST_APPI__RETRY__MAX_ATTEMPTS", "3"),
    ]
    .into_iter()
    .collect();
    let error = PolicySet::load_with(folder(&[("api.toml", "")]).path(), &environment)
        .unwrap_err()
        .to_string();
    for part in [
        "BALLAST_API__RETRY__MAX_ATEMPTS: error",
        "did you mean `max_attempts`?",
        "BALLAST_CIRCUIT_HALF_OPEN_CALLS: error",
        "BALLAST_APPI__RETRY__MAX_ATTEMPTS: warning",
    ] {
        assert!(error.contains(part), "{part:?} is not in:\n{error}");
    }
}

#[test]
fn a_variable_that_goes_on_past_a_key_does_not_set_that_key() {
    for name in ["BALLAST_API__REPEAT__SEARCH", "BALLAST_API__REPEAT__A__B"] {
        let environment = [(name, "safe")].into_iter().collect();
        let error = PolicySet::parse_with("api", "", &environment).unwrap_err();
        let error = error.to_string();
        assert!(
            error.contains(name) && error.contains("`repeat` has no keys"),
            "{error}"
        );
    }
}

#[test]
fn a_variable_with_single_underscores_is_shown_its_spelling() {
    let variables = [
        ("BALLAST_MY_API_RETRY_MAX_ATTEMPTS", "1"),
        ("BALLAST_ADMIN_TOKEN", "secret"),
    ];
    let set = PolicySet::parse_with("my-api", "", &variables.into_iter().collect()).unwrap();
    let suggestions: Vec<_> = set.warnings().iter().map(|w| w.suggestion()).collect();
    assert_eq!(
        suggestions,
        [Some("did you mean `BALLAST_MY_API__RETRY__MAX_ATTEMPTS`?")]
    );
}

#[test]
fn a_budget_that_can_hold_no_retry_is_a_warning() {
    assert_says(
        "retry.budget = { ratio = 0.5, burst = 0 }",
        &["warning: retry.budget.burst", "nothing is retried"],
    );
}

#[test]
fn json_errors_have_lines_and_a_key_given_twice_is_one() {
    let json = "{\n\"max_attempts\": 3,\n\"timeout_secs\": 1,\n\"retry\": {\"max_attempts\": 4}\n}";
    let error = load(&folder(&[("a.json", json)])).unwrap_err();
    let [unknown, twice] = error.problems() else {
        panic!("{error}")
    };
    assert_eq!(
        (unknown.line(), unknown.suggestion()),
        (Some(3), Some("did you mean `timeout_sec`?"))
    );
    assert_eq!(
        (twice.line(), twice.message()),
        (Some(4), "is already set on line 2")
    );
}

#[test]
fn an_empty_json_file_is_not_a_policy() {
    assert!(
        load(&folder(&[("a.json", "")]))
            .unwrap_err()
            .to_string()
            .contains("not valid JSON")
    );
}

#[test]
fn two_files_for_one_service_are_refused() {
    let error = load(&folder(&[("a.json", "{}"), ("a.toml", "")])).unwrap_err();
    assert!(error.to_string().contains("same name"), "{error}");
}

#[test]
fn a_control_character_is_never_printed_as_it_is() {
    let environment = [("BALLAST_A__RE\x1b[2JTRY__ENABLED", "true")]
        .into_iter()
        .collect();
    let error = PolicySet::parse_with("a", "", &environment).unwrap_err();
    let text = error.to_string();
    assert!(text.starts_with(r"BALLAST_A__RE\u{1b}[2JTRY"), "{text:?}");
}
