//! The policy's keys for traffic: their values, their mistakes and their secrets.

use serde_json::{Value, json};
use tower_ballast::Policies;
use tower_ballast::policy::{Environment, PolicySet};

use super::rig::*;

const SECRET: &str = "hunter2";

fn explained(toml: &str) -> Value {
    let set = PolicySet::parse("test", toml).unwrap();
    serde_json::to_value(set.get("test").unwrap().explain()).unwrap()["settings"].take()
}

#[test]
fn the_breaker_waits_unless_a_policy_chooses_the_timed_one() {
    for (toml, on_open, threshold, is_adaptive) in [
        ("", "wait", 20, true),
        ("preset = 'http-api'", "wait", 20, true),
        ("breaker.failure_threshold = 7", "wait", 7, true),
        (
            "adaptive = true
breaker.success_threshold = 1",
            "wait",
            20,
            true,
        ),
        ("breaker.on_open = 'refuse'", "refuse", 5, true),
        ("breaker.recovery_timeout = '1m'", "refuse", 5, true),
        ("breaker.recovery_jitter = 0.1", "refuse", 5, true),
        ("breaker.half_open_max_calls = 1", "refuse", 5, true),
        ("breaker.success_threshold = 1", "refuse", 5, true),
        (
            "preset = 'http-api'
adaptive = false",
            "refuse",
            5,
            false,
        ),
    ] {
        let settings = explained(toml);
        for (key, value) in [
            ("breaker.on_open", json!(on_open)),
            ("breaker.failure_threshold", json!(threshold)),
            ("limit.learn", json!(is_adaptive)),
            ("http.resume", json!(is_adaptive)),
        ] {
            assert_eq!(settings[key]["value"], value, "{toml}: {key}");
        }
    }
}

#[test]
fn a_rate_has_many_spellings() {
    for rate in [
        "15",
        "'15'",
        "'15/s'",
        "'900/min'",
        "'900 / MIN'",
        "'54000/h'",
        "'30/2s'",
    ] {
        let settings = explained(&format!("\u{feff}[limit]\r\nmax_rate = {rate}\r\n"));
        assert_eq!(settings["limit.max_rate"]["value"], 15.0, "{rate}");
    }
}

#[test]
fn a_bad_value_is_refused_with_its_line_and_cause() {
    let many = "[[fallback]]\nurls = ['http://a']\n".repeat(33);
    for (toml, cause) in [
        ("adaptive = 'maybe'", "neither true nor false"),
        ("priority = 'hihg'", "did you mean `high`"),
        ("breaker.on_open = 'queue'", "not a known value"),
        (
            "breakers.b = { kind = 'node', on_open = 'wait' }",
            "on_open",
        ),
        ("limit = 5", "table"),
        ("limit.learn = 2", "neither true nor false"),
        ("limit.max_concurency = 2", "max_concurrency"),
        ("limit.max_concurrency = 0", "out of range"),
        ("limit.max_concurrency = 1.5", "not a whole number"),
        ("limit.max_rate = 0", "out of range"),
        ("limit.max_rate = -1", "out of range"),
        ("limit.max_rate = nan", "out of range"),
        ("limit.max_rate = '5/0s'", "out of range"),
        ("limit.max_rate = '5/fortnight'", "not a rate"),
        ("limit.max_wait = 250", "unit"),
        ("limit.max_waiting = -1", "out of range"),
        (
            "limit.priority_header = 'x priority'",
            "not a valid header name",
        ),
        ("[endpoints]", "needs either `urls` or `dns`"),
        (
            "endpoints = { urls = ['http://a'], dns = 'http://b' }",
            "needs either",
        ),
        ("endpoints.urls = ['a:8080']", "scheme"),
        ("endpoints.urls = ['http://a:99999']", "port"),
        ("endpoints.urls = ['http://']", "not the URL of an endpoint"),
        ("endpoints.urls = ['http://[::1']", "host"),
        ("endpoints.urls = ['http://::1:80']", "host"),
        ("endpoints.urls = ['http://a/b c']", "escaped"),
        (
            "endpoints = { dns = 'http://a', refresh = '0s' }",
            "out of range",
        ),
        ("fallback = 'http://a'", "not a table"),
        ("[[fallback]]", "needs `urls`"),
        ("fallback = [{ url = 'http://a' }]", "did you mean `urls`"),
        (
            "fallback = [{ urls = ['http://a'] }, { urls = ['b'] }]",
            "group 2",
        ),
        (
            "fallback = [{ urls = ['http://a'], forward_credentials = 'x' }]",
            "neither true",
        ),
        (
            "fallback = [{ urls = ['http://a'], headers = { host = 'b' } }]",
            "HTTP itself needs",
        ),
        (
            "fallback = [{ urls = ['http://a'], headers = { a = { file = 'b' } } }]",
            "env",
        ),
        (&many, "more than 32 groups"),
        ("hedge.after = 'p99'", "p95"),
        ("hedge.after = 100", "unit"),
        ("inject.error_rate = 10", "out of range"),
        ("inject.latency = '-1s'", "inject.latency"),
        ("inject.code = ''", "inject.code"),
        ("operations.a.enabled = 'perhaps'", "neither true nor false"),
    ] {
        let Err(error) = PolicySet::parse("test", &format!("\n{toml}")) else {
            panic!("accepted: {toml}");
        };
        assert!(error.to_string().contains(cause), "{toml}: {error}");
        assert_eq!(error.problems()[0].line(), Some(2), "{toml}: {error}");
    }
}

#[test]
fn recovery_settings_of_a_waiting_breaker_are_warned_of() {
    let set = PolicySet::parse("test", "adaptive = true\nbreaker.recovery_timeout = '1m'");
    assert!(
        set.unwrap().warnings()[0]
            .message()
            .contains("no effect on a waiting breaker")
    );
}

#[test]
fn a_header_from_a_variable_that_is_not_set_is_found_at_the_start_and_at_a_reload() {
    let toml =
        "fallback = [{ urls = ['http://a'], headers = { a = { env = 'NOT_SET_ANYWHERE' } } }]";
    let error = Policies::parse("test", toml)
        .unwrap()
        .service("test")
        .unwrap_err();
    assert!(error.to_string().contains("NOT_SET_ANYWHERE"), "{error}");

    let running = Policies::parse("test", "").unwrap();
    running.service("test").unwrap();
    assert!(
        running
            .replace(PolicySet::parse("test", toml).unwrap())
            .is_err()
    );
}

#[test]
fn a_mistake_beside_a_secret_does_not_show_it() {
    let group = format!("[[fallback]]\nurls = ['http://a']\nheaders = {{ a = '{SECRET}' }}\n");
    for toml in [
        format!("endpoints.urls = ['http://me:{SECRET}@a']"),
        format!("endpoints.urls = 'http://me:{SECRET}@a'"),
        format!("endpoints.dns = 'http://a/?key={SECRET}'"),
        format!(
            "endpoints.urls = ['http://me:{SECRET}@a/{}']",
            "x".repeat(5_000)
        ),
        format!("fallback = [{{ urls = ['http://a'], headers = 'a: {SECRET}' }}]"),
        format!("fallback = [{{ urls = ['http://a'], headers = {{ a = ['{SECRET}'] }} }}]"),
        format!("fallback = [{{ urls = ['http://a'], headers = {{ a = \"{SECRET}\\n1\" }} }}]"),
        format!("fallback = [{{ urls = ['http://a'], header = {{ a = '{SECRET}' }} }}]"),
        format!("fallback = [{{ urls = ['http://a'], headers = {{ a = '{SECRET} }} }}]"),
        group.repeat(33),
    ] {
        let error = PolicySet::parse("test", &toml).unwrap_err();
        assert!(!format!("{error} {error:?}").contains(SECRET), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_header_is_never_shown() {
    let toml = format!("fallback = [{{ urls = ['http://far'], headers = {{ a = '{SECRET}' }} }}]");
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("test.toml"), &toml).unwrap();
    let set = PolicySet::load_with(folder.path(), &Environment::default()).unwrap();
    let explanation = set.get("test").unwrap().explain();
    let rig = Rig::new(&toml, |_| refused());
    let error = rig.send(request("GET", 0)).await.unwrap_err();
    let sent = &rig.backend.visits()[1];
    assert_eq!(sent.headers["a"], SECRET);

    let (json, layer) = (
        serde_json::to_string(&explanation).unwrap(),
        rig.policy.http_client(),
    );
    let shown = format!(
        "{explanation} {explanation:?} {json} {set:?} {:?} {:?} {layer:?} {error:#} {error:?} {sent:?}",
        rig.policies, rig.policy
    );
    assert!(shown.contains("http://far") && !shown.contains(SECRET));
}

#[tokio::test(start_paused = true)]
async fn every_table_can_be_turned_off() {
    let toml = "
        adaptive = true
        limit = { max_concurrency = 1, max_rate = 1, enabled = false }
        endpoints = { urls = ['http://a'], enabled = false }
        fallback = [{ urls = ['http://far'], enabled = false }]
        hedge = { after = '1ms', enabled = false }
        inject = { error_rate = 1, enabled = false }
        operations.once = { match = { path = '/*' }, repeat = 'never', enabled = false }
        retry.budget = { burst = 0, ratio = 0, per_second = 0, enabled = false }
        breaker.enabled = false
        breakers.other = { kind = 'node', enabled = false }
        timeout = { attempt = '1ms', enabled = false }
        warmup = { refused = true, enabled = false }
        http.enabled = false
        idempotency = { scope = 'none', required = true, enabled = false }
        governance = { require = ['consent'], enabled = false }
        proxy.enabled = false
    ";
    let rig = Rig::new(toml, |visit| {
        status([429, 500][visit.number % 2]).after(ms(10))
    });
    together(100, ms(0), |n| rig.get(n)).await;

    assert_eq!(
        (rig.backend.count_at("node"), rig.backend.count()),
        (500, 500)
    );
    assert_eq!(
        (rig.backend.most_at_work(), rig.policy.limits()),
        (100, vec![])
    );
}
